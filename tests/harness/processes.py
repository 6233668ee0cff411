"""What /proc tells of a process."""

import contextlib
import os
from pathlib import Path

from harness.system import status_field


def is_alive(pid: int) -> bool:
    try:
        return status_field(pid, "State")[0] not in "ZX"
    except OSError:
        return False


def open_files(pid: int) -> dict[int, str]:
    files = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            files[int(link.name)] = os.readlink(link)
    return files


def inherited_descriptor(pid: int, name: str) -> int:
    """The number of a socket that the supervisor passed to it."""
    variables = dict(
        entry.partition("=")[::2] for entry in Path(f"/proc/{pid}/environ").read_text().split("\0")
    )
    return int(dict(entry.split("=") for entry in variables["NEXTMAIL_FDS"].split(","))[name])


def peak_kilobytes(pid: int) -> int:
    return int(status_field(pid, "VmHWM").split()[0])
