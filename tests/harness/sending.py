"""Following a message out of a site: its route, its attempts and its bounce."""

import email
import email.policy
from email.message import EmailMessage
from typing import Any

from harness.next_hop import NextHop
from harness.site import Site
from harness.system import wait_for


def route_all(site: Site, hop: NextHop) -> None:
    site.control("smtproutes", f":{hop.route}")


def start_again(site: Site) -> None:
    """Returns once the new queue-manager can take a signal."""
    earlier = site.log().count("status: local ")
    site.start()
    site.wait_for_log("status: local ", earlier + 1)


def wait_for_verdicts(site: Site, count: int = 1) -> list[str]:
    """Such as `success: TEXT`, in the order of the log."""
    return [found[1] for found in site.wait_for_log(r"^delivery \d+: (.*)$", count)]


def wait_until_deferred(site: Site, count: int = 1) -> list[dict[str, Any]]:
    """The queue, once it has `count` messages and each has a retry time on disk."""

    def deferred() -> list[dict[str, Any]]:
        queue = site.queue()
        return queue if [message["state"] for message in queue] == ["deferred"] * count else []

    return wait_for(deferred, f"{count} deferred messages")


def parse(message: bytes) -> EmailMessage:
    return email.message_from_bytes(message, policy=email.policy.default)


def status_blocks(notice: bytes) -> list[dict[str, str]]:
    """The fields of an RFC 3464 report: those for the message, then those for each recipient."""
    _, status, _ = parse(notice).iter_parts()
    blocks: Any = status.get_payload()
    return [{name: str(value) for name, value in block.items()} for block in blocks]
