"""Running an installation's one-shot programs."""

import os
import subprocess
import tempfile

from harness.site import Site


def run(
    site: Site, name: str, *arguments: str, stdin: bytes = b"", user: int | None = None, **variables: str
) -> subprocess.CompletedProcess[bytes]:
    """Its input is a file, and its environment has only PATH and `variables`."""
    with tempfile.TemporaryFile() as file:
        file.write(stdin)
        file.seek(0)
        return subprocess.run(
            [site.program(name), *arguments],
            stdin=file,
            capture_output=True,
            env={"PATH": os.defpath, **variables},
            cwd=site.scratch,
            user=user,
            group=user,
            extra_groups=None if user is None else [],
            timeout=60,
            check=False,
        )


def with_mounts(mounts: dict[str, str], *command: str) -> list[str]:
    """A command line that runs `command` with each of these paths replaced, for it alone. Needs root."""
    pairs = [path for target, source in mounts.items() for path in (source, target)]
    script = 'while [ "$1" != -- ]; do mount --rbind "$1" "$2"; shift 2; done; shift; exec "$@"'
    return ["unshare", "--mount", "sh", "-ec", script, "sh", *pairs, "--", *command]
