"""Classic qmail users: their homes, and the users/cdb that leads to them."""

import os
import struct
from collections.abc import Sequence
from pathlib import Path

from harness.site import HOST, Site, write_as_owner
from harness.system import IS_ROOT

# Without root, mail is delivered as the caller or not at all.
FIRST_UID = 61_000


class Home:
    """A home directory with a Maildir. As root, each belongs to a UID of its own."""

    def __init__(self, site: Site, name: str) -> None:
        homes = site.scratch / "homes"
        homes.mkdir(exist_ok=True)
        homes.chmod(0o755)
        number = FIRST_UID + len(os.listdir(homes))
        self.uid, self.gid = (number, number) if IS_ROOT else (os.geteuid(), os.getegid())
        self.name, self.address, self.path = name, f"{name}@{HOST}", homes / name
        self.path.mkdir(0o700)
        os.chown(self.path, self.uid, self.gid)
        self.maildir = make_maildir(self.path / "Maildir")

    def write(self, name: str, content: str | bytes, mode: int = 0o600) -> Path:
        write_as_owner(self.path / name, content, mode)
        return self.path / name

    def assignment(self, key: str, dash: str = "", extension: str = "") -> str:
        """A line of users/assign. `key` is `=address` or `+prefix`."""
        return f"{key}:{self.name}:{self.uid}:{self.gid}:{self.path}:{dash}:{extension}:"


def make_maildir(path: Path) -> Path:
    """It belongs to the owner of its parent."""
    owner = path.parent.stat()
    for directory in (path, path / "tmp", path / "new", path / "cur"):
        directory.mkdir(0o700)
        os.chown(directory, owner.st_uid, owner.st_gid)
    return path


def assign_homes(site: Site, *names: str) -> list[Home]:
    """Replaces users/cdb with one that gives each NAME@HOST and NAME-anything@HOST to a new home."""
    homes = [Home(site, name) for name in names]
    exact = [home.assignment(f"={home.name}") for home in homes]
    write_users(site, exact + [home.assignment(f"+{home.name}-", "-") for home in homes])
    return homes


def write_users(site: Site, assignments: Sequence[str]) -> Path:
    """Compiles lines of users/assign into users/cdb."""
    records, prefix_ends = [], set()
    for line in assignments:
        name, *fields = line[1:].encode().split(b":")[:7]
        is_exact = line.startswith("=")
        records.append((b"!" + name.lower() + (b"\0" if is_exact else b""), b"\0".join(fields)))
        if not is_exact:
            prefix_ends |= set(name.lower()[-1:])
    return write_cdb(site.root / "users/cdb", [*records, (b"", bytes(prefix_ends))])


def write_cdb(path: Path, records: Sequence[tuple[bytes, bytes]]) -> Path:
    header, body = b"", b""
    buckets: list[list[tuple[int, int]]] = [[] for _ in range(256)]
    for key, value in records:
        digest = 5381
        for byte in key:
            digest = (digest * 33 ^ byte) & 0xFFFFFFFF
        buckets[digest % 256].append((digest, 2048 + len(body)))
        body += struct.pack("<II", len(key), len(value)) + key + value
    for bucket in buckets:
        slots = [(0, 0)] * (2 * len(bucket))
        for digest, offset in bucket:
            slot = (digest >> 8) % len(slots)
            while slots[slot][1]:
                slot = (slot + 1) % len(slots)
            slots[slot] = (digest, offset)
        header += struct.pack("<II", 2048 + len(body), len(slots))
        body += b"".join(struct.pack("<II", *slot) for slot in slots)
    draft = path.with_suffix(".tmp")
    draft.write_bytes(header + body)
    draft.chmod(0o644)
    return draft.replace(path)
