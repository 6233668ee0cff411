"""An SMTP server on loopback that records what it is sent, and misbehaves when told to."""

import contextlib
import socket
import ssl
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from harness.system import wait_for

EXTENSIONS = ("PIPELINING", "SIZE", "8BITMIME", "SMTPUTF8", "DSN")

# The two occasions for a reply that are not commands.
GREETING, END_OF_DATA = "(greeting)", "(end of data)"

# Alone, or after a reply.
HANG_UP = "(hang up)"


@dataclass
class Mail:
    mail_command: str
    is_encrypted: bool
    # Only those that were accepted.
    rcpt_commands: list[str] = field(default_factory=list)
    # As sent, without the final dot's line.
    wire: bytes = b""

    @property
    def sender(self) -> str:
        return path_in(self.mail_command)

    @property
    def recipients(self) -> list[str]:
        return [path_in(command) for command in self.rcpt_commands]

    @property
    def content(self) -> bytes:
        return (b"\r\n" + self.wire).replace(b"\r\n.", b"\r\n")[2:]


@dataclass
class Session:
    connection: socket.socket
    commands: list[str] = field(default_factory=list)
    # What the client has sent beyond the command that is being answered.
    unread: bytearray = field(default_factory=bytearray)
    mail: Mail | None = None
    messages_taken: int = 0
    is_open: bool = True

    def read_through(self, ending: bytes) -> bytes:
        searched = 0
        while (place := self.unread.find(ending, searched)) < 0:
            searched = max(0, len(self.unread) - len(ending))
            if not (more := self.connection.recv(1 << 16)):
                raise ConnectionError("the client hung up")
            self.unread += more
        taken = bytes(self.unread[: place + len(ending)])
        del self.unread[: len(taken)]
        return taken


# A function may block, or give None for the usual reply.
Reply = str | Callable[[Session], str | None]


class NextHop:
    """`replies` maps the start of a command to its reply, and may be changed at any time."""

    def __init__(
        self,
        address: str = "127.0.0.1",
        port: int = 0,
        replies: dict[str, Reply] | None = None,
        extensions: Sequence[str] = EXTENSIONS,
        tls: ssl.SSLContext | None = None,
        name: str = "next-hop.test",
    ) -> None:
        self.replies, self.tls, self.name = replies or {}, tls, name
        self.extensions = [*extensions, *(["STARTTLS"] if tls else [])]
        self.sessions: list[Session] = []
        self.mail: list[Mail] = []
        self.resumed = threading.Event()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self.listener = socket.create_server((address, port), family=family)
        self.port: int = self.listener.getsockname()[1]
        # The value for a line of control/smtproutes.
        self.route = f"[{address}]:{self.port}" if ":" in address else f"{address}:{self.port}"
        threading.Thread(target=self.accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resume()
        for one in (self.listener, *(session.connection for session in self.sessions)):
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def stall_at(self, occasion: str) -> None:
        """Says nothing there until `resume`."""

        def stall(_: Session) -> None:
            self.resumed.wait()

        self.replies[occasion] = stall

    def resume(self) -> None:
        self.resumed.set()

    def wait_for_mail(self, count: int = 1, seconds: float = 30) -> list[Mail]:
        wait_for(lambda: len(self.mail) >= count, f"{count} messages at {self.route}", seconds)
        return list(self.mail)

    def wait_for_command(self, start: str, count: int = 1) -> None:
        wait_for(lambda: len(self.commands(start)) >= count, f"{count} of {start!r} at {self.route}")

    def commands(self, start: str = "") -> list[str]:
        return [line for session in self.sessions for line in session.commands if line.startswith(start)]

    def recipients(self) -> list[str]:
        """Of all the mail that was taken, sorted."""
        return sorted(recipient for mail in self.mail for recipient in mail.recipients)

    def accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                session = Session(self.listener.accept()[0])
                session.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.sessions.append(session)
                threading.Thread(target=self.serve, args=[session], daemon=True).start()

    def serve(self, session: Session) -> None:
        with contextlib.suppress(OSError):
            self.say(session, self.choose(session, GREETING, f"220 {self.name} ESMTP"))
            while True:
                self.obey(session, session.read_through(b"\r\n")[:-2].decode(errors="replace"))
        session.connection.close()
        session.is_open = False

    def obey(self, session: Session, command: str) -> None:
        session.commands.append(command)
        verb = command.split(" ")[0]
        reply = self.choose(session, command, self.usual_reply(session, verb))
        self.say(session, reply)
        match verb, reply[:1]:
            case "MAIL", "2":
                session.mail = Mail(command, isinstance(session.connection, ssl.SSLSocket))
            case "RCPT", "2" if session.mail:
                session.mail.rcpt_commands.append(command)
            case "DATA", "3":
                self.take_content(session)
            case "RSET", "2":
                session.mail = None
            case "STARTTLS", "2" if self.tls:
                session.connection = self.tls.wrap_socket(session.connection, server_side=True)

    def usual_reply(self, session: Session, verb: str) -> str:
        match verb:
            case "EHLO":
                *first, last = [self.name, *self.extensions]
                return "".join(f"250-{line}\r\n" for line in first) + f"250 {last}"
            case "HELO":
                return f"250 {self.name}"
            case "MAIL":
                return "503 5.5.1 nested MAIL" if session.mail else "250 ok"
            case "RCPT":
                return "250 ok" if session.mail else "503 5.5.1 MAIL first"
            case "DATA":
                return "354 go on" if session.mail and session.mail.rcpt_commands else "554 5.5.1 RCPT first"
            case "QUIT":
                return f"221 bye{HANG_UP}"
        return {"RSET": "250 ok", "STARTTLS": "220 go on"}.get(verb, "500 5.5.2 what?")

    def take_content(self, session: Session) -> None:
        session.unread[:0] = b"\r\n"
        wire = session.read_through(b"\r\n.\r\n")[2:-3]
        reply = self.choose(session, END_OF_DATA, "250 2.0.0 taken")
        mail, session.mail = session.mail, None
        if mail and reply.startswith("2"):
            mail.wire = wire
            session.messages_taken += 1
            self.mail.append(mail)
        self.say(session, reply)

    def choose(self, session: Session, occasion: str, usual: str) -> str:
        reply = next(
            (reply for start, reply in list(self.replies.items()) if occasion.startswith(start)), None
        )
        return (reply(session) if callable(reply) else reply) or usual

    def say(self, session: Session, reply: str) -> None:
        if words := reply.removesuffix(HANG_UP):
            session.connection.sendall(f"{words}\r\n".encode())
        if reply.endswith(HANG_UP):
            raise ConnectionError("hanging up")


def path_in(command: str) -> str:
    return command[command.index("<") + 1 : command.rindex(">")]


def self_signed_tls() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.TemporaryDirectory() as scratch:
        key, certificate = Path(scratch, "key"), Path(scratch, "certificate")
        request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=other.test"
        subprocess.run(
            [*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
        )
        context.load_cert_chain(certificate, key)
    return context
