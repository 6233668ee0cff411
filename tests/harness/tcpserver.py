"""The one-shot servers as sites run them: under tcpserver, with rules and a queue filter."""

import contextlib
import copy
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.site import Site
from harness.system import IS_ROOT, free_port, is_listening, wait_for


def account(site: Site, name: str) -> tuple[int, int]:
    if not IS_ROOT:
        return os.getuid(), os.getgid()
    found = re.search(rf"^{name}:(\d+):(\d+)$", (site.root / "control/ids").read_text(), re.MULTILINE)
    assert found
    return int(found[1]), int(found[2])


def script(site: Site, name: str, body: str) -> str:
    path = site.scratch / name
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def compile_rules(site: Site, *lines: str) -> Path:
    """Outside the installation, and replaced by renaming, as such files are."""
    table = site.scratch / "rules.cdb"
    text = "".join(f"{line}\n" for line in lines)
    subprocess.run(["tcprules", table, table.with_suffix(".tmp")], input=text, text=True, check=True)
    table.chmod(0o644)
    return table


class Recorder:
    """A queue program that keeps the last message, and then does `ending`."""

    def __init__(self, site: Site, ending: str = "exit 0", name: str = "recorder") -> None:
        self.kept = site.scratch / f"{name}.kept"
        self.kept.mkdir()
        self.kept.chmod(0o777)
        steps = f"cd {self.kept}; cat >message; cat <&1 >envelope; env >environment"
        self.program = script(site, name, f"{steps}\n{ending}")

    def message(self) -> bytes:
        return (self.kept / "message").read_bytes()

    def envelope(self) -> bytes:
        return (self.kept / "envelope").read_bytes()

    def environment(self) -> list[str]:
        return (self.kept / "environment").read_text().splitlines()


def run_once(site: Site, program: str, sent: bytes, **variables: str) -> subprocess.CompletedProcess[bytes]:
    """Over pipes."""
    environment = {"PATH": os.environ["PATH"], **variables}
    command = [site.program(program)]
    return subprocess.run(command, input=sent, env=environment, capture_output=True, timeout=60, check=False)


@contextlib.contextmanager
def tcpserver(
    site: Site,
    program: str,
    *arguments: str,
    options: Sequence[str] = (),
    user: str = "qmaild",
    variables: dict[str, str] | None = None,
) -> Iterator[Site]:
    """Gives the same site with this server's port. It logs to the site's log."""
    front = copy.copy(site)
    front.port = free_port()
    uid, gid = account(site, user)
    command = ["softlimit", "-m", "6000000", "tcpserver", "-HR", "-l", "front.test", *options]
    command += ["-u", str(uid), "-g", str(gid)] if IS_ROOT else []
    command += ["127.0.0.1", str(front.port), site.program(program), *arguments]
    with site.log_path.open("ab") as log:
        server = subprocess.Popen(command, env={"PATH": os.environ["PATH"], **(variables or {})}, stderr=log)
    try:
        wait_for(lambda: is_listening(front.port), "tcpserver")
        yield front
    finally:
        server.terminate()
        server.wait()
