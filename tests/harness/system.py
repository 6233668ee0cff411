"""Ports, processes, namespaces and waiting."""

import contextlib
import ctypes
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

IS_ROOT = os.geteuid() == 0
CLONE_NEWNET = 0x40000000


def wait_for(look: Callable[[], T | None], what: str, seconds: float = 30, pause: float = 0.02) -> T:
    """The first true value that `look` gives."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(pause)
    return found


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    """Looks without connecting, so that no server sees a client."""
    rows = (
        row.split() for name in ("tcp", "tcp6") for row in Path("/proc/net", name).read_text().splitlines()
    )
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def enter_private_network() -> None:
    """Moves this thread, and all that it starts, to a new network that has only loopback."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def descendants(pid: int) -> dict[int, str]:
    """The name of each living process below `pid`."""
    children: dict[int, list[tuple[int, str]]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            name, rest = stat.read_text().split("(", 1)[1].rsplit(")", 1)
            state, parent = rest.split()[:2]
            if state != "Z":
                children.setdefault(int(parent), []).append((int(stat.parent.name), name))

    def below(parent: int) -> Iterator[tuple[int, str]]:
        for child in children.get(parent, []):
            yield child
            yield from below(child[0])

    return dict(below(pid))


def status_field(pid: int, name: str) -> str:
    """A line of /proc/PID/status."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(line.split(":", 1)[1].strip() for line in lines if line.startswith(f"{name}:"))
