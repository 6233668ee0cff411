"""One slow host, home or address delays no other, and a backlog waits on disk."""

import os
import subprocess

import pytest

from harness.next_hop import END_OF_DATA, NextHop
from harness.sending import route_all, wait_for_verdicts, wait_until_deferred
from harness.site import DOMAIN, Site, wait_for_mail, write_as_owner
from harness.system import wait_for


def test_many_domains_behind_one_hung_host_leave_slots_for_others(stopped_site: Site) -> None:
    site = stopped_site
    with NextHop() as hung, NextHop() as sound:
        hung.stall_at("MAIL")
        site.control("smtproutes", f":{hung.route}", f"sound.test:{sound.route}")
        site.control("concurrencyremote", "12")
        site.control("concurrencyhost", "3")
        site.start()
        crowd = [f"a@{number}.test" for number in range(30)]
        site.send(crowd)
        hung.wait_for_command("MAIL", 3)
        site.send("b@sound.test")
        sound.wait_for_mail(seconds=20)
        assert len(hung.sessions) == 3
        hung.resume()
        site.wait_for_empty_queue()
        assert hung.recipients() == sorted(crowd)


def test_a_hung_alias_delays_no_other_in_its_domain(site: Site) -> None:
    maildir = site.add_user("alice")
    domain = maildir.parents[1]
    os.mkfifo(domain / "gate")
    os.chmod(domain / "gate", 0o666)
    write_as_owner(domain / ".qmail-tickets", "|cat gate\n")
    write_as_owner(domain / ".qmail-sales", f"&alice@{DOMAIN}\n")
    for name in ["tickets"] * 5 + ["sales"]:
        site.send(f"{name}@{DOMAIN}")
    wait_for_mail(maildir)
    assert site.log().count("to local tickets@") == 2
    (domain / "gate").write_text("")


def test_each_program_has_the_whole_time_limit(stopped_site: Site) -> None:
    site, maildir = stopped_site, stopped_site.add_user("alice")
    write_as_owner(maildir.parent / ".qmail-slow", "|sleep 1\n")
    site.control("timeoutlocal", "5")
    site.start()
    with site.smtp() as client:
        for name in ["alice"] * 3 + ["alice-slow"] * 12:
            client.sendmail("", [f"{name}@{DOMAIN}"], b"\r\n")
    assert set(wait_for_verdicts(site, 15)) == {"success: did_1+0+0/", "success: did_0+0+1/"}


def test_a_retry_does_not_wait_for_another_recipient(stopped_site: Site) -> None:
    site = stopped_site
    with NextHop() as hung, NextHop(replies={"RCPT": "450 later"}) as other:
        hung.stall_at("MAIL")
        site.control("smtproutes", f"hung.test:{hung.route}", f"other.test:{other.route}")
        site.start()
        site.send(["a@hung.test", "b@other.test"])
        wait_for(lambda: "deferred" in str(site.queue()[0]["recipients"]), "the deferral")
        other.replies.clear()
        site.admin("queue", "retry", "--domain", "other.test")
        other.wait_for_mail()
        hung.resume()
        site.wait_for_empty_queue()
        assert (hung.recipients(), other.recipients()) == (["a@hung.test"], ["b@other.test"])


@pytest.mark.parametrize(
    ("occasion", "reply"), [(END_OF_DATA, "421 4.7.28 slow down"), ("MAIL", "451 4.7.650 slow down")]
)
def test_a_throttling_destination_is_left_to_rest(stopped_site: Site, occasion: str, reply: str) -> None:
    site = stopped_site
    with NextHop(replies={occasion: reply}) as hop:
        route_all(site, hop)
        site.start()
        for count in range(1, 9):
            site.send("a@throttling.test")
            wait_until_deferred(site, count)
        assert len(hop.sessions) == 3


def test_a_long_lane_waits_on_disk_and_is_routed_once(stopped_site: Site) -> None:
    site, maildir = stopped_site, stopped_site.add_user("alice")
    site.control("concurrencylocal", "0")
    site.start()
    load = ["smtp-source", "-m5200", "-s20", "-l100", f"-talice@{DOMAIN}", f"127.0.0.1:{site.port}"]
    subprocess.run(load, check=True)
    wait_for(lambda: len(os.listdir(site.root / "queue/progress")) == 200, "the overflow to be saved")
    site.stop()
    site.control("concurrencylocal", "10")
    site.start()
    assert len(wait_for_mail(maildir, 5200, seconds=120)) == 5200
    assert site.log().count("new msg") == 5200
