"""When a waiting message is tried again, and when it is given up."""

import signal
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import pytest

from harness.next_hop import NextHop
from harness.sending import route_all, status_blocks, wait_for_verdicts, wait_until_deferred
from harness.site import DOMAIN, Site, mail_in, wait_for_mail, write_as_owner
from harness.system import wait_for

ANN, BOB = f"ann@{DOMAIN}", "bob@far.test"


@pytest.fixture
def hop(stopped_site: Site) -> Iterator[NextHop]:
    with NextHop(replies={"RCPT": "450 4.2.1 later"}) as hop:
        route_all(stopped_site, hop)
        yield hop


def seconds(message: dict[str, Any], field: str) -> float:
    return datetime.fromisoformat(message[field]).timestamp()


def test_retry_times_are_those_of_qmail_and_survive_a_restart(site: Site, hop: NextHop) -> None:
    write_as_owner(site.add_user("ann").parent / ".qmail", "|exit 111\n")
    site.send(ANN)
    site.send(BOB)
    queue = wait_until_deferred(site, 2)
    for message, step in zip(queue, (10, 20), strict=True):
        oldest = int((time.time() - seconds(message, "born")) ** 0.5)
        waits = [(root + step) ** 2 for root in range(oldest + 1)]
        assert seconds(message, "next_attempt") - seconds(message, "born") in waits
    site.stop()
    site.start()
    site.send(f"postmaster@{DOMAIN}")
    assert wait_until_deferred(site, 2) == queue
    assert len(wait_for_verdicts(site, 3)) == 3


def test_sigalrm_makes_everything_due(site: Site, hop: NextHop) -> None:
    for _ in range(3):
        site.send(BOB)
    wait_until_deferred(site, 3)
    hop.replies.clear()
    site.signal(signal.SIGALRM)
    site.wait_for_empty_queue()
    assert hop.recipients() == [BOB] * 3


def test_a_deferral_after_the_lifetime_bounces(stopped_site: Site, hop: NextHop) -> None:
    site = stopped_site
    maildir = site.add_user("ann")
    site.start()
    site.send(BOB, sender=ANN)
    born = seconds(wait_until_deferred(site)[0], "born")
    site.stop()
    site.control("queuelifetime", "0")
    wait_for(lambda: time.time() > born + 1, "the message to age")
    site.admin("queue", "retry", "--all")
    site.start()
    [bounce] = wait_for_mail(maildir)
    _, report = status_blocks(bounce)
    assert (report["Action"], report["Status"]) == ("failed", "4.2.1")
    assert b"450 4.2.1 later" in bounce and b"in the queue too long" in bounce
    site.wait_for_empty_queue()


@pytest.mark.parametrize("channel", ["local", "remote"])
def test_a_concurrency_of_zero_holds_only_that_channel(
    stopped_site: Site, hop: NextHop, channel: str
) -> None:
    site = stopped_site
    maildir = site.add_user("ann")
    hop.replies.clear()
    site.control(f"concurrency{channel}", "0")
    site.start()
    site.send([ANN, BOB])
    wait_for_verdicts(site)
    assert site.stop() == 0
    assert (len(mail_in(maildir)), len(hop.mail)) == ((0, 1) if channel == "local" else (1, 0))
    site.control(f"concurrency{channel}", "1")
    site.start()
    site.wait_for_empty_queue()
    assert (len(mail_in(maildir)), len(hop.mail)) == (1, 1)
