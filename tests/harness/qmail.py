"""A site in the shape of qmail, made by hand. Its qmail-send only holds the lock."""

import contextlib
import itertools
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from harness.site import HOST, SENDER, Site
from harness.system import descendants, free_port, wait_for

ALIAS, QMAILD, QMAILL, QMAILP, QMAILQ, QMAILR, QMAILS = range(62_000, 62_007)
NOFILES, QMAIL = 62_100, 62_101
SPLIT = 7

STAND_INS = ["qmail-smtpd", "qmail-qmqpd", "qmail-local", "qmail-lspawn", "qmail-pop3d", "sendmail"]
SCRIPTS = {
    "qmail-start": f"cd {{root}}/queue && exec setpriv --reuid {QMAILS} --regid {QMAIL} --clear-groups "
    "{root}/bin/qmail-send",
    "qmail-send": "exec 9<lock/sendmutex; flock 9; trap exit TERM; while :; do sleep 0.1 9<&-; done",
    "qmail-showctl": f"""echo 'qmail home directory: {{root}}.'
echo 'user ids: {ALIAS}, {QMAILD}, {QMAILL}, 0, {QMAILP}, {QMAILQ}, {QMAILR}, {QMAILS}.'
echo 'group ids: {NOFILES}, {QMAIL}.'""",
}


def put(path: Path, content: bytes | None, uid: int, mode: int, time: int | None = None) -> Path:
    """With no content, a directory."""
    if content is None:
        path.mkdir()
    else:
        path.write_bytes(content)
    os.chown(path, uid, QMAIL)
    path.chmod(mode)
    if time:
        os.utime(path, (time, time))
    return path


def records(*items: str) -> bytes:
    return "".join(f"{item}\0" for item in items).encode()


class QmailSite(Site):
    def __init__(self, big_todo: bool = False) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="nextmail-"))
        self.scratch.chmod(0o755)
        self.root = put(self.scratch / "qmail", None, 0, 0o755)
        self.log_path = put(self.scratch / "log", b"", 0, 0o644)
        self.big_todo = big_todo
        self.started: list[subprocess.Popen[bytes]] = []
        self.numbers = itertools.count(1000)
        for name in ("bin", "control", "users", "supervise"):
            put(self.root / name, None, 0, 0o755)
        put(self.root / "alias", None, ALIAS, 0o2755)
        for name in ("me", "locals", "rcpthosts", "defaultdomain"):
            self.control(name, HOST)
        self.control("resolver", f"127.0.0.1:{free_port()}")
        self.make_programs()
        self.make_queue()

    def make_programs(self) -> None:
        for name in STAND_INS:
            put(self.root / "bin" / name, Path("/bin/true").read_bytes(), 0, 0o755)
        cat = Path("/bin/cat").read_bytes()
        put(self.root / "bin/qmail-queue", cat + b"Received: (qmail ", QMAILQ, 0o4711)
        put(self.root / "bin/qmail-remote", cat + b"control/smtproutes", 0, 0o711)
        for name, text in SCRIPTS.items():
            self.script(f"bin/{name}", text.format(root=self.root))
        self.script("rc", f'exec env - PATH="{self.root}/bin:$PATH" qmail-start ./Maildir/')

    def patch(self, program: str, words: str) -> None:
        """Makes a program look as if it knew of something."""
        with open(self.program(program), "ab") as file:
            file.write(words.encode())

    def make_queue(self) -> None:
        queue = put(self.root / "queue", None, QMAILQ, 0o750)
        split = ["mess", "info", "local", "remote", *(["todo", "intd"] if self.big_todo else [])]
        for names, uid, mode in [
            ("mess todo lock", QMAILQ, 0o750),
            ("intd pid", QMAILQ, 0o700),
            ("info local remote bounce", QMAILS, 0o700),
        ]:
            for name in names.split():
                put(queue / name, None, uid, mode)
                for number in range(SPLIT if name in split else 0):
                    put(queue / name / str(number), None, uid, mode)
        put(queue / "lock/sendmutex", b"", QMAILS, 0o600)
        put(queue / "lock/tcpto", bytes(1024), QMAILR, 0o644)

    def script(self, name: str, text: str) -> Path:
        (self.root / name).parent.mkdir(exist_ok=True)
        return put(self.root / name, f"#!/bin/sh\n{text}\n".encode(), 0, 0o755)

    def part(self, name: str, number: int) -> Path:
        directory = self.root / "queue" / name
        return directory / (str(number % SPLIT) if (directory / "0").is_dir() else "") / str(number)

    def content(self, number: int) -> bytes:
        return f"Received: (qmail {number} invoked by uid 7)\nSubject: old {number}\n\nText.\n".encode()

    def add_unrouted(self, *recipients: str) -> int:
        number = next(self.numbers)
        put(self.part("mess", number), self.content(number), QMAILQ, 0o644)
        envelope = records("u7", f"p{number}", f"F{SENDER}", *(f"T{one}" for one in recipients))
        os.link(put(self.part("intd", number), envelope, QMAILQ, 0o644), self.part("todo", number))
        return number

    def add_routed(
        self,
        local: Sequence[str] = (),
        remote: Sequence[str] = (),
        bounce: str = "",
        sender: str = SENDER,
        born: int | None = None,
        due: int | None = None,
        number: int | None = None,
    ) -> int:
        """Each recipient starts with T, or with D if it is finished."""
        number = number or next(self.numbers)
        put(self.part("mess", number), self.content(number), QMAILQ, 0o644)
        put(self.part("info", number), records(f"F{sender}"), QMAILS, 0o600, born)
        for name, content in [
            ("local", records(*local)),
            ("remote", records(*remote)),
            ("bounce", bounce.encode()),
        ]:
            if content:
                put(self.part(name, number), content, QMAILS, 0o600, due or int(time.time()))
        return number

    def old_files(self) -> list[Path]:
        """Every file of a message in qmail's queue."""
        names = ("mess", "todo", "intd", "info", "local", "remote", "bounce", "pid")
        return [path for name in names for path in (self.root / "queue" / name).rglob("*") if path.is_file()]

    def snapshot(self) -> dict[Path, tuple[int, ...]]:
        """Which file has each name, and its owner and mode."""
        found = {path: path.lstat() for path in self.root.rglob("*") if "supervise" not in path.parts}
        return {path: (one.st_ino, one.st_uid, one.st_gid, one.st_mode) for path, one in found.items()}

    def launch(self, *command: str | Path) -> subprocess.Popen[bytes]:
        with self.log_path.open("ab") as log:
            self.started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log))
        return self.started[-1]

    def supervise_sending(self) -> None:
        self.launch("supervise", self.script("supervise/qmail-send/run", f"exec {self.root}/rc").parent)
        self.sender()

    def residents(self) -> dict[int, str]:
        """The name of each process that works in this site, whoever its parent is."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if any((process / "cwd").samefile(self.root / place) for place in (".", "queue")):
                    found[int(process.name)] = (process / "comm").read_text().strip()
        return found

    def sender(self) -> int:
        """Waits for qmail-send."""
        return min(
            wait_for(
                lambda: [pid for pid, name in self.residents().items() if name == "qmail-send"], "qmail-send"
            )
        )

    def kill(self) -> None:
        running = [process.pid for process in self.started if process.poll() is None]
        below = [pid for parent in running for pid in descendants(parent)]
        for pid in [*running, *below, *self.residents()]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for process in self.started:
            process.communicate()
        self.started.clear()
        wait_for(lambda: not self.residents(), "the site to stop")
