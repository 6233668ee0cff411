"""The programs' own requests, spelt out, so that a test can make them as any user."""

import os
import socket
import struct
from pathlib import Path

VERSION = 1


def number(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + number(value >> 7)


def string(value: bytes) -> bytes:
    return number(len(value)) + value


def frame(request: bytes) -> bytes:
    return struct.pack("<BI", VERSION, len(request)) + request


def ask_as(uid: int, path: Path, request: bytes) -> bytes | None:
    """The answer, or None if the socket or its server turns the caller away."""
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(30)
        try:
            os.seteuid(uid)
            try:
                link.connect(str(path))
            finally:
                os.seteuid(0)
            link.sendall(frame(request))
            with link.makefile("rb") as answer:
                header = answer.read(5)
                return answer.read(struct.unpack("<BI", header)[1]) if header else None
        except (PermissionError, ConnectionError):
            return None
