"""Finding the next hop: by MX, by address record and by control/smtproutes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import pytest

from harness.dns import BROKEN_DOMAIN, NameServer, alias, host, mx, null_mx
from harness.next_hop import GREETING, HANG_UP, NextHop, Reply
from harness.sending import wait_for_verdicts
from harness.site import DOMAIN, HOST, Site

pytestmark = pytest.mark.root

Publish = Callable[..., None]

FIRST, SECOND, THIS_HOST = "127.0.0.2", "127.0.0.3", "127.0.0.1"
UNROUTABLE_IPV6 = "2001:db8::1"
HOSTS = [host("first.test", FIRST), host("second.test", SECOND), host("self.test", THIS_HOST)]
TWO_MX = [mx("far.test", 10, "first.test"), mx("far.test", 20, "second.test")]
ACCEPTED = "success: {}_accepted_message./Remote_host_said:_250_2.0.0_taken/"


@pytest.fixture
def publish(site: Site) -> Iterator[Publish]:
    with ExitStack() as servers:
        yield lambda *records: site.control(
            "resolver", servers.enter_context(NameServer(*HOSTS, *records)).address
        )


@pytest.fixture
def first() -> Iterator[NextHop]:
    with NextHop(FIRST, 25) as hop:
        yield hop


@pytest.fixture
def second() -> Iterator[NextHop]:
    with NextHop(SECOND, 25) as hop:
        yield hop


def verdict(site: Site, recipient: str = "bob@far.test") -> str:
    """Sends a message that cannot bounce, so that it has the only delivery in the log."""
    earlier = site.log().count("\ndelivery ")
    site.send(recipient, mail_options=["SMTPUTF8"] * (not recipient.isascii()), rcpt_options=["NOTIFY=NEVER"])
    return wait_for_verdicts(site, earlier + 1)[-1]


def test_the_best_mx_gets_the_mail(site: Site, publish: Publish, first: NextHop, second: NextHop) -> None:
    publish(*TWO_MX, mx("other.test", 20, "first.test"), mx("other.test", 10, "second.test"))
    assert verdict(site) == ACCEPTED.format(FIRST)
    assert verdict(site, "bob@other.test") == ACCEPTED.format(SECOND)
    assert (first.recipients(), second.recipients()) == (["bob@far.test"], ["bob@other.test"])


def test_addresses_are_not_rewritten_on_any_path(site: Site, publish: Publish, first: NextHop) -> None:
    publish(alias("alias.test", "first.test"))
    recipients = ["Bob@First.Test", f"bob@[{FIRST}]", "bob@alias.test"]
    assert [verdict(site, one) for one in recipients] == [ACCEPTED.format(FIRST)] * 3
    assert first.recipients() == recipients


def test_a_domain_that_can_take_no_mail_fails_at_once(site: Site, publish: Publish, first: NextHop) -> None:
    publish(
        *(null_mx("null.test"), host("null.test", FIRST)),
        *(mx("dangling.test", 10, "missing.test"), host("dangling.test", FIRST)),
        *(mx("loop.test", 10, "self.test"), mx("loop.test", 20, "first.test")),
        *(mx("named.test", 10, HOST), mx("named.test", 10, "first.test")),
    )
    statuses = {"missing": "5.1.2", "null": "5.1.10", "dangling": "5.4.4", "loop": "5.4.6", "named": "5.4.6"}
    for name, status in statuses.items():
        text = verdict(site, f"bob@{name}.test")
        assert text.startswith("failure: ") and text.endswith(f"(#{status})/"), name
    assert not first.sessions


def test_doubt_in_the_dns_defers(site: Site, publish: Publish) -> None:
    publish(mx("far.test", 10, f"mx.{BROKEN_DOMAIN}"), mx("far.test", 20, "self.test"))
    for recipient in (f"bob@{BROKEN_DOMAIN}", "bob@far.test"):
        text = verdict(site, recipient)
        assert text.startswith("deferral: ") and text.endswith("(#4.4.3)/")


def test_a_truncated_answer_is_asked_for_again_over_tcp(site: Site, publish: Publish, first: NextHop) -> None:
    filler = [mx("far.test", 50, f"{'x' * 55}{number}.test") for number in range(120)]
    publish(*filler[:60], mx("far.test", 10, "first.test"), *filler[60:])
    assert verdict(site) == ACCEPTED.format(FIRST)


def test_a_backup_mx_tries_only_better_hosts(site: Site, publish: Publish, second: NextHop) -> None:
    publish(*TWO_MX, mx("far.test", 15, "self.test"))
    assert verdict(site).startswith("deferral: Cannot_connect_to_first.test")
    assert not second.sessions


def test_a_host_that_greets_with_our_name_is_a_loop(site: Site, publish: Publish) -> None:
    publish(*TWO_MX)
    with NextHop(FIRST, 25, name=HOST) as mirror:
        assert verdict(site).endswith("(#5.4.6)/")
        assert not mirror.commands("MAIL")


def test_the_second_mx_stands_in_for_one_that_is_down(site: Site, publish: Publish, second: NextHop) -> None:
    publish(*TWO_MX, mx("far.test", 5, f"mx.{BROKEN_DOMAIN}"))
    assert verdict(site) == ACCEPTED.format(SECOND)


@pytest.mark.parametrize(
    "replies",
    [
        {GREETING: "421 4.3.2 busy"},
        {GREETING: "554 5.3.2 no service"},
        {GREETING: "HTTP/1.1 400 Bad Request"},
        {"MAIL": "451 4.3.0 later"},
        {"RCPT": HANG_UP},
    ],
    ids=str,
)
def test_the_second_mx_stands_in_for_one_that_is_unwell(
    site: Site, publish: Publish, first: NextHop, second: NextHop, replies: dict[str, Reply]
) -> None:
    publish(*TWO_MX)
    first.replies = replies
    assert verdict(site) == ACCEPTED.format(SECOND)
    assert len(first.sessions) == 1


def test_the_second_mx_stands_in_for_a_silent_one(
    site: Site, publish: Publish, first: NextHop, second: NextHop
) -> None:
    publish(*TWO_MX)
    site.control("timeoutremote", "2")
    first.stall_at(GREETING)
    assert verdict(site) == ACCEPTED.format(SECOND)


def test_a_refusal_is_final(site: Site, publish: Publish, first: NextHop, second: NextHop) -> None:
    publish(*TWO_MX)
    first.replies["RCPT"] = "550 5.1.1 who?"
    assert verdict(site).startswith(f"failure: {FIRST}_does_not_like_recipient.")
    assert not second.sessions


def test_broken_ipv6_is_passed_over(site: Site, publish: Publish, first: NextHop) -> None:
    publish(
        *(mx("far.test", 10, "six.test"), host("six.test", UNROUTABLE_IPV6)),
        *(mx("far.test", 20, "both.test"), host("both.test", FIRST, UNROUTABLE_IPV6)),
    )
    assert verdict(site) == ACCEPTED.format(FIRST)


def test_a_host_with_only_ipv6_is_reached(site: Site, publish: Publish) -> None:
    publish(mx("far.test", 10, "six.test"), host("six.test", "::1"))
    site.control("notipme", "::1")
    with NextHop("::1", 25):
        assert verdict(site) == ACCEPTED.format("::1")


def test_an_international_domain_is_looked_up_as_punycode(
    site: Site, publish: Publish, first: NextHop
) -> None:
    publish(mx("xn--bcher-kva.test", 10, "xn--e1afmkfd.test"), host("xn--e1afmkfd.test", FIRST))
    assert verdict(site, "bob@bücher.test") == ACCEPTED.format(FIRST)
    assert first.recipients() == ["bob@bücher.test"]


def test_the_most_exact_route_wins(site: Site, publish: Publish, first: NextHop, second: NextHop) -> None:
    publish(mx("direct.far.test", 10, "first.test"))
    with NextHop() as exact, NextHop("::1") as deep, NextHop() as rest:
        routes = [f":{rest.route}", f".far.test:{SECOND}", f".deep.far.test:{deep.route}", "direct.far.test:"]
        site.control("smtproutes", "far.test:127.0.0.1:1", *routes, f"FAR.test:{exact.route}")
        hops = {"far.test": exact, "a.far.test": second, "a.b.deep.far.test": deep, "direct.far.test": first}
        hops["notfar.test"] = rest
        site.send([f"bob@{domain}" for domain in hops] + [f"postmaster@{DOMAIN}"])
        site.wait_for_empty_queue()
        assert [hop.recipients() for hop in hops.values()] == [[f"bob@{domain}"] for domain in hops]


def test_a_relay_is_found_by_address_never_by_mx(site: Site, publish: Publish, first: NextHop) -> None:
    publish(mx("first.test", 10, "second.test"))
    site.control("smtproutes", "far.test:first.test", "other.test:missing.test")
    assert verdict(site) == ACCEPTED.format(FIRST)
    assert verdict(site, "bob@other.test").startswith("deferral: The_relay_missing.test")
