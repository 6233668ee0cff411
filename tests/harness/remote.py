"""Calling qmail-remote."""

import os
import subprocess

from harness.site import Site

LETTER = b"Subject: hello\n\nHello.\n"


def qmail_remote(site: Site, *arguments: str, message: bytes = LETTER) -> list[bytes]:
    """Its reports. Standard error is mixed in, as qmail-rspawn does."""
    done = subprocess.run(
        [site.program("qmail-remote"), *arguments],
        input=message,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"QMAILREMOTE": "/bin/false"},
        check=True,
    )
    *reports, rest = done.stdout.split(b"\0")
    assert not rest
    return reports
