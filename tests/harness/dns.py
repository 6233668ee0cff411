"""Debian's dnsmasq on loopback. It knows only the records that it is given, and asks nobody else."""

import shutil
import socket
import subprocess
import threading
from typing import Self

from harness.system import free_port, is_listening, wait_for

# Every question about a name in this domain gets SERVFAIL.
BROKEN_DOMAIN = "servfail.test"


def mx(domain: str, preference: int, host: str) -> str:
    return f"--mx-host={domain},{host},{preference}"


def null_mx(domain: str) -> str:
    return f"--dns-rr={domain},15,000000"


def host(name: str, *addresses: str) -> str:
    """At most one address of each family."""
    return f"--host-record={name},{','.join(addresses)}"


def alias(name: str, target: str) -> str:
    return f"--cname={name},{target}"


class NameServer:
    def __init__(self, *records: str) -> None:
        self.broken = socket.socket(type=socket.SOCK_DGRAM)
        self.broken.bind(("127.0.0.1", 0))
        self.failing = threading.Thread(target=self.fail_every_question, daemon=True)
        self.failing.start()
        port = free_port()
        # The line for control/resolver.
        self.address = f"127.0.0.1:{port}"
        options = [
            *("--keep-in-foreground", "--pid-file=", "--log-facility=-"),
            *("--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/#/"),
            *("--bind-interfaces", "--listen-address=127.0.0.1", f"--port={port}"),
            f"--server=/{BROKEN_DOMAIN}/127.0.0.1#{self.broken.getsockname()[1]}",
        ]
        self.process = subprocess.Popen([shutil.which("dnsmasq") or "/usr/sbin/dnsmasq", *options, *records])
        wait_for(lambda: is_listening(port), "dnsmasq")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self.broken.sendto(b"", self.broken.getsockname())
        self.failing.join()
        self.broken.close()

    def fail_every_question(self) -> None:
        """Until an empty one comes."""
        while True:
            question, client = self.broken.recvfrom(4096)
            if not question:
                return
            self.broken.sendto(question[:2] + b"\x81\x82" + question[4:], client)
