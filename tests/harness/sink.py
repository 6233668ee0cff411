"""Postfix's smtp-sink as the next hop. It keeps each message in a file."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Self

from harness.system import IS_ROOT, free_port, is_listening, wait_for

FAR_DOMAIN = "far.test"


class Sink:
    def __init__(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="sink-"))
        if IS_ROOT:
            shutil.chown(self.directory, "nobody")
        port = free_port()
        self.route = f"{FAR_DOMAIN}:127.0.0.1:{port}"
        program = shutil.which("smtp-sink") or "/usr/sbin/smtp-sink"
        user = ["-u", "nobody"] if IS_ROOT else []
        self.process = subprocess.Popen(
            [program, *user, "-d", f"{self.directory}/mail.", f"127.0.0.1:{port}", "256"]
        )
        wait_for(lambda: is_listening(port), "smtp-sink")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.directory)

    def take(self) -> list[bytes]:
        """Removes the messages that it has, and returns them. None may be on its way."""
        messages = []
        for path in self.directory.iterdir():
            # It adds an empty line to each.
            messages.append(path.read_bytes()[:-1])
            path.unlink()
        return messages
