"""The log lines that qmail's log readers parse."""

import re

import pytest

from harness.next_hop import END_OF_DATA, NextHop
from harness.sending import route_all
from harness.site import DOMAIN, MESSAGE, SENDER, Site, wait_for_mail

IDLE = "status: local 0/10 remote 0/20"
QMAIL_LINE = re.compile(r"^(?:status:|(?:new|info|end|bounce) msg|starting|delivery|triple) .*", re.MULTILINE)


@pytest.fixture
def site(stopped_site: Site) -> Site:
    stopped_site.control("concurrencylocal", "10")
    stopped_site.control("concurrencyremote", "20")
    stopped_site.start()
    return stopped_site


def qmail_lines(site: Site) -> list[str]:
    return QMAIL_LINE.findall(site.log())


def test_the_life_of_a_local_message(site: Site) -> None:
    maildir = site.add_user("ann")
    id = site.send(f"ann@{DOMAIN}")
    site.wait_for_log("^end msg")
    assert site.stop() == 0
    [delivered] = wait_for_mail(maildir)
    size = len(delivered[delivered.index(b"Received:") :])
    assert [re.sub(r"uid \d+$", "uid N", line) for line in qmail_lines(site)] == [
        IDLE,
        f"new msg {id}",
        f"info msg {id}: bytes {size} from <{SENDER}> qp {id} uid N",
        f"starting delivery 1: msg {id} to local ann@{DOMAIN}",
        "status: local 1/10 remote 0/20",
        "delivery 1: success: did_1+0+0/",
        IDLE,
        f"end msg {id}",
        f"{IDLE} exitasap",
        "status: exiting",
    ]


def test_each_remote_recipient_is_a_delivery(site: Site) -> None:
    replies = {"RCPT TO:<b@": "450 later", "RCPT TO:<c@": "550-100% gone\r\n550 нет"}
    with NextHop(replies=replies) as hop:
        route_all(site, hop)
        id = site.send(["a@far.test", "b@far.test", "c@far.test"], MESSAGE, '"odd name"@one.test')
        site.wait_for_log("remote 0/20", 2)
    lines = qmail_lines(site)
    assert " from <odd_name@one.test> " in lines[2]
    refused = "127.0.0.1_does_not_like_recipient./Remote_host_said:"
    assert lines[3:] == [
        *(f"starting delivery {n}: msg {id} to remote {name}@far.test" for n, name in enumerate("abc", 1)),
        "status: local 0/10 remote 1/20",
        "delivery 1: success: 127.0.0.1_accepted_message./Remote_host_said:_250_2.0.0_taken/",
        f"delivery 2: deferral: {refused}_450_later/",
        f"delivery 3: failure: {refused}_550-100__gone/550_______/",
        IDLE,
    ]


def test_a_bounce_can_be_traced_from_its_cause(site: Site) -> None:
    with NextHop(replies={"RCPT TO:<bob": "550 no"}) as hop:
        route_all(site, hop)
        id = site.send("bob@far.test")
        site.wait_for_log("^end msg", 2)
    [bounced] = site.wait_for_log(rf"^bounce msg {id} qp (\d+)$")
    assert re.search(rf"^info msg {bounced[1]}: bytes \d+ from <> qp {bounced[1]} ", site.log(), re.MULTILINE)
    assert bounced.start() < site.log().index(f"end msg {id}\n")


def test_sigterm_finishes_what_is_running_and_starts_nothing(stopped_site: Site) -> None:
    site = stopped_site
    site.control("concurrencylocal", "10")
    site.control("concurrencyremote", "1")
    site.start()
    with NextHop() as hop:
        route_all(site, hop)
        hop.stall_at(END_OF_DATA)
        running, waiting = site.send("a@far.test"), site.send("b@far.test")
        hop.wait_for_command("DATA")
        assert site.supervisor
        site.supervisor.terminate()
        site.wait_for_log("^status: local 0/10 remote 1/1 exitasap$")
        hop.resume()
        assert site.supervisor.wait(30) == 0
        assert hop.recipients() == ["a@far.test"]
    assert qmail_lines(site)[-2:] == [f"end msg {running}", "status: exiting"]
    assert [str(message["id"]) for message in site.queue()] == [waiting]
