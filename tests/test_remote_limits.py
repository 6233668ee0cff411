"""Limits and back-off for each destination."""

from harness.next_hop import END_OF_DATA, GREETING, NextHop
from harness.sending import route_all, wait_for_verdicts, wait_until_deferred
from harness.site import DOMAIN, Site, wait_for_mail


def test_domains_at_one_host_share_its_limit(stopped_site: Site) -> None:
    site = stopped_site
    with NextHop() as hop:
        route_all(site, hop)
        site.control("concurrencyhost", "3")
        site.start()
        hop.stall_at(END_OF_DATA)
        site.send([f"bob@far{number}.test" for number in range(10)])
        site.wait_for_log("^starting delivery", 10)
        hop.wait_for_command("DATA", 3)
        hop.resume()
        hop.wait_for_mail(10)
        assert len(hop.sessions) == 3


def test_a_slow_domain_delays_no_other_mail(site: Site) -> None:
    maildir = site.add_user("ann")
    with NextHop() as slow, NextHop() as quick:
        site.control("smtproutes", f"slow.test:{slow.route}", f":{quick.route}")
        slow.stall_at(GREETING)
        for _ in range(40):
            site.send("bob@slow.test")
        site.send(["bob@slow.test", "bob@quick.test", f"ann@{DOMAIN}"])
        quick.wait_for_mail()
        wait_for_mail(maildir)
        assert len(slow.sessions) <= 2
        slow.resume()
        site.wait_for_empty_queue()
        assert len(slow.mail) == 41


def test_a_failing_destination_rests_until_the_admin_retries(site: Site) -> None:
    with NextHop(replies={GREETING: "421 4.7.0 slow down"}) as hop, NextHop() as other:
        site.control("smtproutes", f"far.test:{hop.route}", f":{other.route}")
        for count in range(1, 6):
            site.send("bob@far.test")
            last = wait_for_verdicts(site, count)[-1]
        assert last.startswith("deferral: Not_tried") and "421_4.7.0_slow_down" in last
        assert len(hop.sessions) == 3
        site.send("bob@other.test")
        other.wait_for_mail()
        wait_until_deferred(site, 5)
        hop.replies.clear()
        site.admin("queue", "retry", "--all")
        site.wait_for_empty_queue()
        assert len(hop.mail) == 5


def test_greylisting_does_not_rest_a_destination(site: Site) -> None:
    with NextHop(replies={"RCPT TO:<grey": "450 4.2.0 later"}) as hop:
        route_all(site, hop)
        for count, name in enumerate(["grey"] * 4 + ["bob"], 1):
            site.send(f"{name}@far.test")
            wait_for_verdicts(site, count)
        assert hop.recipients() == ["bob@far.test"]
