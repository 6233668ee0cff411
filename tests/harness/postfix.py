"""A private copy of Debian's Postfix, on loopback. Needs root."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from harness.system import free_port, is_listening, wait_for

MAIL_OWNER = 5000

# Each is a name, which is also its program unless one follows, and its flags in master.cf.
SERVICES = {
    "cleanup": "unix n - n - 0",
    "qmgr": "unix n - n 300 1",
    "tlsmgr": "unix - - n 1000? 1",
    "rewrite trivial-rewrite": "unix - - n - -",
    "bounce": "unix - - n - 0",
    "defer bounce": "unix - - n - 0",
    "trace bounce": "unix - - n - 0",
    "flush": "unix n - n 1000? 0",
    "proxymap": "unix - - n - -",
    "smtp": "unix - - n - -",
    "error": "unix - - n - -",
    "retry error": "unix - - n - -",
    "virtual": "unix - n n - -",
    "anvil": "unix - - n - 1",
    "scache": "unix - - n - 1",
    "postlog postlogd": "unix-dgram n - n - 1",
}


class Postfix:
    """It keeps Maildirs for `users` at `domain`, and sends all other mail to `next_hop` on loopback."""

    def __init__(
        self, domain: str, users: Sequence[str], next_hop: int, parent: Path | None = None, **settings: str
    ) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="postfix-", dir=parent))
        self.root.chmod(0o755)
        self.port = free_port()
        self.config = self.root / "config"
        for name in ("config", "spool", "data", "mail"):
            (self.root / name).mkdir()
        shutil.chown(self.root / "data", "postfix")
        for user in users:
            for part in ("tmp", "new", "cur"):
                (self.maildir(user) / part).mkdir(parents=True)
        subprocess.run(["chown", "-R", f"{MAIL_OWNER}:{MAIL_OWNER}", self.root / "mail"], check=True)

        self.write("mailboxes", [f"{user}@{domain} {user}/" for user in users])
        main = self.usual_settings(domain, next_hop) | settings
        self.write("main.cf", [f"{name} = {value}" for name, value in main.items()])
        services = [f"{name.split()[0]} {flags} {name.split()[-1]}" for name, flags in SERVICES.items()]
        self.write("master.cf", [f"127.0.0.1:{self.port} inet n - n - - smtpd", *services])
        self.control("start")
        wait_for(lambda: is_listening(self.port), "Postfix")

    def usual_settings(self, domain: str, next_hop: int) -> dict[str, str]:
        return {
            "compatibility_level": "3.6",
            "queue_directory": f"{self.root}/spool",
            "data_directory": f"{self.root}/data",
            "maillog_file": f"{self.root}/log",
            "maillog_file_prefixes": str(self.root),
            "myhostname": f"postfix.{domain}",
            "inet_protocols": "ipv4",
            "mydestination": "",
            "alias_maps": "",
            "mynetworks": "127.0.0.1",
            "relayhost": f"[127.0.0.1]:{next_hop}",
            "smtp_dns_support_level": "disabled",
            "smtpd_peername_lookup": "no",
            "smtpd_forbid_bare_newline": "yes",
            "smtpd_forbid_bare_newline_exclusions": "",
            "local_header_rewrite_clients": "",
            "message_size_limit": "104857600",
            "virtual_mailbox_limit": "0",
            "virtual_mailbox_domains": domain,
            "virtual_mailbox_base": f"{self.root}/mail",
            "virtual_mailbox_maps": f"texthash:{self.config}/mailboxes",
            "virtual_uid_maps": f"static:{MAIL_OWNER}",
            "virtual_gid_maps": f"static:{MAIL_OWNER}",
            # As its tuning guide advises for speed. Syncs stay on.
            "in_flow_delay": "0",
            "initial_destination_concurrency": "20",
            "max_use": "100000",
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.control("stop")
        shutil.rmtree(self.root, ignore_errors=True)

    def write(self, name: str, lines: list[str]) -> None:
        (self.config / name).write_text("".join(f"{line}\n" for line in lines))
        # Postfix waits until a file has stopped changing.
        os.utime(self.config / name, (time.time() - 60,) * 2)

    def control(self, action: str) -> None:
        subprocess.run(["postfix", "-c", self.config, action], check=True, capture_output=True)

    def maildir(self, user: str) -> Path:
        return self.root / "mail" / user

    def log(self) -> str:
        return (self.root / "log").read_text(errors="replace")

    def is_queue_empty(self) -> bool:
        return not any(os.listdir(self.root / "spool" / part) for part in ("incoming", "active"))
