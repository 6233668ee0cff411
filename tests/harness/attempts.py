"""What a running site does with one address: its answer at RCPT, and the first attempt in its log."""

import re
import uuid
from typing import NamedTuple

from harness.site import DOMAIN, MESSAGE, SENDER, TRUSTED, Site, write_as_owner


class Attempt(NamedTuple):
    channel: str
    address: str
    verdict: str
    # As the log has it: `_` for a blank and `/` for a line end.
    text: str

    @property
    def result(self) -> str:
        """Such as `success`, or `failure 5.1.1` if the text has a status."""
        return " ".join([self.verdict, *re.findall(r"\(#([\d.]+)\)", self.text)])

    @property
    def forwarded_id(self) -> str:
        return self.text.rsplit("qp_", 1)[1].rstrip("/")


def rcpt(site: Site, address: str, *mail_options: str, source: str = TRUSTED) -> str:
    """The reply's two codes, such as `550 5.1.1`."""
    with site.smtp(source) as client:
        client.ehlo()
        client.command_encoding = "utf-8"
        client.docmd("MAIL", " ".join([f"FROM:<{SENDER}>", "SMTPUTF8", *mail_options]))
        code, text = client.docmd("RCPT", f"TO:<{address}>")
        return f"{code} {text.split()[0].decode()}"


def first_attempt(site: Site, message_id: str) -> Attempt:
    started = site.wait_for_log(rf"starting delivery (\d+): msg {message_id} to (\w+) (\S*)$")[0]
    ended = site.wait_for_log(rf"(?<!starting )delivery {started[1]}: (\w+): (\S*)\n")[0]
    return Attempt(started[2], started[3], ended[1], ended[2])


def deliver(site: Site, address: str, message: bytes = MESSAGE, sender: str = SENDER) -> Attempt:
    options = [] if address.isascii() else ["SMTPUTF8"]
    return first_attempt(site, site.send(address, message, sender, options))


def deliver_unchecked(site: Site, address: str, message: bytes = MESSAGE) -> Attempt:
    """Sends by way of a forward, so that RCPT has no say."""
    name = f"via{uuid.uuid4().hex}"
    write_as_owner(site.root / "domains" / DOMAIN / f".qmail-{name}", f"&{address}\n")
    return first_attempt(site, deliver(site, f"{name}@{DOMAIN}", message).forwarded_id)
