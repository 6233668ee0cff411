"""An SMTP client that sends exactly the bytes it is given, and what such tests look at afterwards."""

import re
import socket
import ssl
import subprocess
from pathlib import Path
from typing import Self

from harness.site import DOMAIN, MESSAGE, SENDER, STRANGER, Site

ALICE = f"alice@{DOMAIN}"


class Wire:
    def __init__(self, site: Site, source: str = STRANGER, server: str = "127.0.0.1") -> None:
        self.socket = socket.create_connection((server, site.port), 60, (source, 0))
        self.unread = b""
        self.text = ""
        self.greeting = self.reply()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def send(self, data: bytes) -> None:
        self.socket.sendall(data)

    def reply(self) -> int:
        """The code of the next reply. All its lines are left in `text`."""
        while not (last := re.search(rb"^(\d{3}) .*\r\n", self.unread, re.MULTILINE)):
            if not (more := self.socket.recv(65536)):
                raise EOFError(f"closed after {self.text!r}")
            self.unread += more
        self.text, self.unread = self.unread[: last.end()].decode(), self.unread[last.end() :]
        return int(last[1])

    def replies(self, count: int) -> list[int]:
        return [self.reply() for _ in range(count)]

    def ask(self, line: str) -> int:
        return self.pipeline(line)[0]

    def pipeline(self, *lines: str) -> list[int]:
        self.send("".join(f"{line}\r\n" for line in lines).encode())
        return self.replies(len(lines))

    def status(self, line: str) -> str:
        """The code and the enhanced code."""
        self.ask(line)
        return " ".join(self.text.split()[:2])

    def verdict(self, recipient: str, sender: str = SENDER) -> int:
        mail, rcpt = self.pipeline(f"MAIL FROM:<{sender}>", f"RCPT TO:<{recipient}>")
        assert mail == 250
        return rcpt

    def begin_data(self, recipient: str = ALICE) -> None:
        assert (self.verdict(recipient), self.ask("DATA")) == (250, 354), self.text

    def data(self, message: bytes = MESSAGE) -> int:
        assert self.ask("DATA") == 354, self.text
        self.send(re.sub(rb"(?m)^\.", b"..", message) + b".\r\n")
        return self.reply()

    def mail(self, message: bytes = MESSAGE, recipient: str = ALICE) -> int:
        assert self.verdict(recipient) == 250, self.text
        return self.data(message)

    def chunk(self, data: bytes, last: bool = False) -> int:
        self.send(b"BDAT %d%s\r\n%s" % (len(data), b" LAST" if last else b"", data))
        return self.reply()

    def handshake(
        self,
        context: ssl.SSLContext | None = None,
        name: str | None = None,
        session: ssl.SSLSession | None = None,
    ) -> ssl.SSLSocket:
        assert not self.unread
        secure = (context or trusting_context()).wrap_socket(
            self.socket, server_hostname=name, session=session
        )
        self.socket = secure
        return secure

    def is_closed(self) -> bool:
        """Whether the server hangs up with nothing more to say."""
        return not self.unread and self.socket.recv(1) == b""


def trusting_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def self_signed(name: str, key_type: str = "ec") -> tuple[str, str]:
    """A key and its certificate, in PEM form."""
    curve = ["-pkeyopt", "ec_paramgen_curve:P-256"] if key_type == "ec" else []
    command = ["openssl", "req", "-x509", "-nodes", "-newkey", key_type, *curve, "-subj", f"/CN={name}"]
    pem = subprocess.run([*command, "-keyout", "-"], capture_output=True, text=True, check=True).stdout
    start = pem.index("-----BEGIN CERTIFICATE")
    return pem[:start], pem[start:]


def stored(message: bytes) -> bytes:
    return message.replace(b"\r\n", b"\n")


def as_sent(delivered: bytes, hosts_before: int = 0) -> bytes:
    """Without the lines that NextMail puts on top, and the Received line of each host before it."""
    added = rb"Return-Path: .*\nDelivered-To: .*\n(Received: .*\n([ \t].*\n)*){%d}" % (2 + hosts_before)
    found = re.match(added, delivered)
    assert found, delivered[:1000]
    return delivered[found.end() :]


def queued_envelope(site: Site, wire: Wire) -> tuple[str, list[str]]:
    """Of the message that was just accepted, which must be unable to leave."""
    (entry,) = (entry for entry in site.queue() if str(entry["id"]) == wire.text.split()[-1])
    return entry["sender"], [recipient["address"] for recipient in entry["recipients"]]


def all_delivered(site: Site, maildir: Path) -> list[bytes]:
    """Everything that the Maildir will get, as it was sent, sorted."""
    site.wait_for_empty_queue()
    return sorted(as_sent(path.read_bytes()) for path in (maildir / "new").iterdir())
