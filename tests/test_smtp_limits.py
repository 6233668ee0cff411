"""Clients that send too much, too little or too often are turned away, in fixed memory."""

import contextlib
import select

from harness.site import DOMAIN, MESSAGE, TRUSTED, Site
from harness.system import status_field, wait_for
from harness.wire import ALICE, Wire, all_delivered, queued_envelope, stored

MEGABYTE = 1 << 20


def peak_memory(site: Site) -> int:
    return int(status_field(site.pids("smtpd")[0], "VmHWM").split()[0]) * 1024


def is_greeted(site: Site) -> bool:
    with Wire(site) as wire:
        return wire.greeting == 220


def trickle_until_answered(wire: Wire) -> int:
    for _ in range(200):
        if select.select([wire.socket], [], [], 0.2)[0]:
            return wire.reply()
        wire.send(b"x")
    raise TimeoutError("the server is still waiting")


def test_extra_recipients_are_put_off_and_the_rest_get_the_message(site: Site) -> None:
    recipients = [f"user{number}@elsewhere.test" for number in range(1005)]
    with Wire(site, TRUSTED) as wire:
        assert wire.ask("MAIL FROM:<>") == 250
        assert wire.pipeline(*(f"RCPT TO:<{one}>" for one in recipients)) == [250] * 1000 + [452] * 5
        assert wire.data() == 250
        assert queued_envelope(site, wire) == ("", recipients[:1000])
    site.control("maxrcpt", "2")
    with Wire(site, TRUSTED) as wire:
        assert wire.pipeline("MAIL FROM:<>", *["RCPT TO:<a@elsewhere.test>"] * 3) == [250, 250, 250, 452]


def test_huge_recipients_fill_an_envelope_sooner_but_a_hundred_fit(site: Site) -> None:
    site.control("maxrcpt", "150")
    rcpt = f"RCPT TO:<{'a' * 800}@elsewhere.test> ORCPT=rfc822;{'b' * 400}"
    with Wire(site, TRUSTED) as wire:
        assert wire.pipeline("MAIL FROM:<>", *[rcpt] * 101) == [250] * 101 + [452]
        assert wire.data() == 250


def test_endless_lines_and_large_messages_take_fixed_memory(site: Site) -> None:
    site.add_user("alice")
    site.control("databytes", str(30 * MEGABYTE))
    site.send(ALICE)
    before = peak_memory(site)
    with Wire(site) as wire:
        wire.send(b"NOOP " + b"x" * 100_000)
        assert wire.reply() == 500 and wire.is_closed()
    with Wire(site) as wire:
        wire.begin_data()
        wire.send(b"x" * 20 * MEGABYTE + b"\r\n.\r\n")
        assert wire.reply() == 250
        assert (wire.verdict(ALICE), wire.chunk(b"x" * 40 * MEGABYTE)) == (250, 552)
        assert wire.ask(f"BDAT {2**63}") == 552 and wire.is_closed()
    site.control("databytes", "1000")
    with Wire(site) as wire:
        wire.begin_data()
        with contextlib.suppress(ConnectionError):
            for _ in range(400):
                wire.send(b"x" * MEGABYTE)
        site.wait_for_log("dropped: 552", 2)
    assert peak_memory(site) - before < 5 * MEGABYTE


def test_a_session_that_gets_nowhere_is_ended(site: Site) -> None:
    site.control("maxrcpt", "100")
    for line, code, count in [("WHAT", 502, 20), ("NOOP", 250, 200), (f"RCPT TO:<x@{DOMAIN}>", 503, 1000)]:
        with Wire(site) as wire:
            wire.send(f"{line}\r\n".encode() * (count + 50))
            assert wire.replies(count + 1) == [code] * count + [421]
            assert wire.is_closed()
    with Wire(site) as wire:
        wire.send(b"POST / HTTP/1.1\r\n\r\nMAIL FROM:<>\r\n")
        assert wire.reply() == 421 and wire.is_closed()


def test_silent_and_trickling_clients_time_out(site: Site) -> None:
    maildir = site.add_user("alice")
    site.send(ALICE)
    site.control("timeoutsmtpd", "2")
    with Wire(site) as silent, Wire(site) as trickling:
        trickling.begin_data()
        assert trickle_until_answered(trickling) == 451
        assert silent.reply() == 451 and silent.is_closed()
    assert all_delivered(site, maildir) == [stored(MESSAGE)]


def test_one_strangers_flood_costs_little_and_keeps_nobody_out(site: Site) -> None:
    site.add_user("alice")
    site.send(ALICE)
    before = peak_memory(site)
    with contextlib.ExitStack() as held:
        assert {held.enter_context(Wire(site)).greeting for _ in range(50)} == {220}
        for _ in range(1000):
            with Wire(site) as extra:
                assert extra.greeting == 421 and extra.is_closed()
        assert {held.enter_context(Wire(site, TRUSTED)).greeting for _ in range(60)} == {220}
        assert {held.enter_context(Wire(site, f"127.0.1.{n % 10 + 1}")).greeting for n in range(400)} == {220}
        with Wire(site, "127.0.0.10") as other:
            assert other.mail() == 250
        assert peak_memory(site) - before < 10 * MEGABYTE
    assert 1 <= site.log().count("control/concurrencyperaddress is reached") < 10
    wait_for(lambda: is_greeted(site), "a place")


def test_slow_strangers_make_way_when_the_server_is_full(site: Site) -> None:
    site.add_user("alice")
    site.control("concurrencyincoming", "10")
    with contextlib.ExitStack() as held:
        trusted = [held.enter_context(Wire(site, TRUSTED)) for _ in range(8)]
        silent, trickling = held.enter_context(Wire(site)), held.enter_context(Wire(site))
        assert not is_greeted(site)
        trickling.begin_data()
        assert (trickle_until_answered(trickling), silent.reply()) == (451, 451)
        assert {wire.ask("NOOP") for wire in trusted} == {250}
        wait_for(lambda: is_greeted(site), "a place")
