"""A NextMail installation, driven only through its commands, files and ports."""

import contextlib
import json
import os
import re
import shutil
import signal
import smtplib
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from harness.system import descendants, free_port, is_listening, wait_for

REPOSITORY = Path(__file__).resolve().parents[2]
PROGRAMS = Path(os.environ.get("NEXTMAIL_BIN", REPOSITORY / "target/release")).resolve()

DOMAIN = "example.test"
HOST = f"mail.{DOMAIN}"
SENDER = "sender@elsewhere.test"
MESSAGE = b"Subject: hello\r\n\r\nHello.\r\n"
PASSWORD_HASH = "$6$salt$" + "x" * 86

# Clients from the first address may relay. Every other loopback address is a stranger.
TRUSTED, STRANGER = "127.0.0.1", "127.0.0.9"


class Site:
    """It listens on loopback, and its only name server is a closed port there, so it cannot dial out."""

    def __init__(self, parent: Path | None = None) -> None:
        # The log is kept off `parent`, which may be a disk that is about to fail.
        self.scratch = Path(tempfile.mkdtemp(prefix="nextmail-"))
        self.scratch.chmod(0o755)
        self.root = Path(tempfile.mkdtemp(prefix="qmail-", dir=parent or self.scratch))
        self.log_path = self.scratch / "log"
        self.log_path.touch()
        self.port = free_port()
        self.supervisor: subprocess.Popen[bytes] | None = None
        self.admin("init", "--domain", DOMAIN)
        self.control("listen", f"smtp 127.0.0.1:{self.port}")
        self.control("resolver", f"127.0.0.1:{free_port()}")
        self.control("relayclients", TRUSTED)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self.root, ignore_errors=True)
        shutil.rmtree(self.scratch)

    def program(self, name: str) -> str:
        """The path of one of its own programs."""
        return str(self.root / "bin" / name)

    def command_line(self, *words: str) -> list[str]:
        return [str(PROGRAMS / "nextmail"), "--root", str(self.root), *words]

    def command(self, *words: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
        """Runs `nextmail`, which may fail."""
        command = self.command_line(*words)
        return subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)

    def admin(self, *words: str, stdin: str = "") -> str:
        """Runs `nextmail`, which must succeed, and returns its output."""
        done = self.command(*words, stdin=stdin)
        if done.returncode:
            raise RuntimeError(f"nextmail {' '.join(words)}: {done.stderr}")
        return done.stdout

    def control(self, name: str, *lines: str) -> None:
        path = self.root / "control" / name
        path.write_text("".join(f"{line}\n" for line in lines))
        path.chmod(0o644)

    def add_user(self, name: str, *options: str) -> Path:
        """Returns the Maildir. A bare name is at DOMAIN."""
        address = name if "@" in name else f"{name}@{DOMAIN}"
        self.admin("user", "add", address, "--password-hash", PASSWORD_HASH, *options)
        return Path(self.admin("user", "maildir", address).strip())

    def start(self) -> None:
        with self.log_path.open("ab") as log:
            command = self.command_line("run")
            supervisor = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        self.supervisor = supervisor
        wait_for(lambda: supervisor.poll() is not None or is_listening(self.port), "the SMTP port")
        if supervisor.poll() is not None:
            raise RuntimeError(f"NextMail did not start: {self.log()}")

    def wait_until_ready(self) -> None:
        """Until the programs have read their control files, which is later than the port opens."""
        with self.smtp() as client:
            client.mail("")
            client.rcpt("postmaster@elsewhere.test")
        self.wait_for_log("^status: ")

    def signal(self, number: signal.Signals) -> None:
        assert self.supervisor
        self.supervisor.send_signal(number)

    def stop(self) -> int:
        """Drains, and returns the supervisor's exit status."""
        assert self.supervisor
        self.supervisor.terminate()
        return self.supervisor.wait(70)

    def kill(self) -> None:
        if self.supervisor and self.supervisor.poll() is None:
            for pid in self.processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.supervisor.wait()
            wait_for(lambda: not is_listening(self.port), "the SMTP port to close")

    def processes(self) -> dict[int, str]:
        """The name of each, the supervisor first."""
        assert self.supervisor
        return {self.supervisor.pid: "supervisor", **descendants(self.supervisor.pid)}

    def pids(self, program: str) -> list[int]:
        """Waits until there is at least one."""
        return wait_for(lambda: [pid for pid, name in self.processes().items() if name == program], program)

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, pattern: str, count: int = 1, seconds: float = 30) -> list[re.Match[str]]:
        def matches() -> list[re.Match[str]]:
            found = list(re.finditer(pattern, self.log(), re.MULTILINE))
            return found if len(found) >= count else []

        return wait_for(matches, f"{count} of {pattern!r} in the log", seconds)

    def queue(self, *selection: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.admin("queue", "list", "--json", *selection).splitlines()]

    def wait_for_empty_queue(self, seconds: float = 30) -> None:
        # Twice, since a message can be listed before its bounce and be gone before it is read.
        wait_for(lambda: not self.queue() and not self.queue(), "an empty queue", seconds)

    def smtp(self, source: str = TRUSTED) -> smtplib.SMTP:
        return smtplib.SMTP("127.0.0.1", self.port, "client.test", timeout=60, source_address=(source, 0))

    def send(
        self,
        to: str | Sequence[str],
        message: bytes = MESSAGE,
        sender: str = SENDER,
        mail_options: Sequence[str] = (),
        rcpt_options: Sequence[str] = (),
    ) -> str:
        """Sends as a trusted client, to recipients that must all be accepted, and returns the id."""
        with self.smtp() as client:
            client.ehlo()
            client.command_encoding = "utf-8"
            replies = [client.mail(f"<{sender}>", mail_options)]
            replies += [
                client.rcpt(f"<{one}>", rcpt_options) for one in ([to] if isinstance(to, str) else to)
            ]
            if any(code != 250 for code, _ in replies):
                raise RuntimeError(f"refused: {replies}")
            code, text = client.data(message)
            if code != 250:
                raise RuntimeError(f"refused: {code} {text!r}")
            return text.split()[-1].decode()


def mail_in(maildir: Path) -> list[bytes]:
    """In the order of delivery."""
    return [path.read_bytes() for path in sorted((maildir / "new").iterdir())]


def wait_for_mail(maildir: Path, count: int = 1, seconds: float = 30) -> list[bytes]:
    wait_for(lambda: len(os.listdir(maildir / "new")) >= count, f"{count} messages in {maildir}", seconds)
    return mail_in(maildir)


def write_as_owner(path: Path, content: str | bytes, mode: int = 0o600) -> None:
    """Writes a file that belongs to the owner of its directory."""
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(mode)
    os.chown(path, path.parent.stat().st_uid, path.parent.stat().st_gid)
