"""The README's first command."""

import os
import shutil
import subprocess
import tempfile

from harness.site import PROGRAMS
from harness.system import IS_ROOT

NOBODY = 65534


def test_the_demo_delivers_without_root_and_leaves_nothing() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.chmod(scratch, 0o1777)
        programs = [path for path in PROGRAMS.iterdir() if path.is_file() and os.access(path, os.X_OK)]
        copies = {os.path.basename(shutil.copy(path, scratch)) for path in programs}
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if IS_ROOT else {}
        output = subprocess.check_output(
            [f"{scratch}/nextmail", "demo"], env={"TMPDIR": scratch}, cwd="/", text=True, **user
        )
        assert output.count("started without root") == 1
        assert "Delivered-To: demo@example.test\n" in output
        assert "Hello! Привет! 你好!" in output
        assert set(os.listdir(scratch)) == copies
