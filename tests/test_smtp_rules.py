"""The daemon's use of tcprules files, and of the patched qmails' lists."""

import socket

import pytest

from harness.site import DOMAIN, STRANGER, TRUSTED, Site, wait_for_mail
from harness.tcpserver import Recorder, compile_rules
from harness.wire import ALICE, Wire, queued_envelope

FAR = "someone@elsewhere.test"


def is_dropped(site: Site, source: str) -> bool:
    with socket.create_connection(("127.0.0.1", site.port), 60, (source, 0)) as client:
        return client.recv(99) == b""


def test_the_first_rule_that_matches_holds(site: Site) -> None:
    site.add_user("alice")
    assert "queue-runner" not in site.processes().values()
    rules = ['127.0.1.1-2:allow,RELAYCLIENT=".fixup"', '127.0.1.:allow,DATABYTES="5"', "127.0.:deny"]
    rules += ['127.1.0.1:allow,RBLSMTPD="-go away"', '127.:allow,RBLSMTPD="not now"']
    site.control("tcprules", f"smtp {compile_rules(site, *rules)}")
    with Wire(site, "127.0.1.2") as wire:
        assert wire.mail(recipient=FAR) == 250
        assert queued_envelope(site, wire)[1] == [f"{FAR}.fixup"]
    with Wire(site, "127.0.1.3") as wire:
        assert (wire.verdict(FAR), wire.mail()) == (553, 552)
    with Wire(site, "127.1.0.1") as wire:
        assert (wire.verdict(ALICE), wire.text) == (553, "553 5.7.1 go away\r\n")
    with Wire(site, "127.1.0.2") as wire:
        assert wire.verdict(ALICE) == 451
    assert is_dropped(site, STRANGER) and is_dropped(site, TRUSTED)
    compile_rules(site, f"{STRANGER}:allow", ":deny")
    with Wire(site) as wire:
        assert (wire.verdict(FAR), wire.mail()) == (553, 250)


def test_missing_or_damaged_rules_drop_the_connection(site: Site) -> None:
    table = compile_rules(site, ":allow")
    site.control("tcprules", f"smtp {table}")
    whole = table.read_bytes()
    for damaged in (b"", b"\xff" * 4096, whole[:2050]):
        table.write_bytes(damaged)
        assert is_dropped(site, TRUSTED)
    table.unlink()
    assert is_dropped(site, TRUSTED)
    site.wait_for_log("cannot read its tcprules: .*rules.cdb", 4)
    compile_rules(site)
    assert not is_dropped(site, TRUSTED)


@pytest.mark.parametrize("has_usual_filter", [False, True])
def test_a_rule_names_its_own_filter(stopped_site: Site, has_usual_filter: bool) -> None:
    site = stopped_site
    maildir = site.add_user("alice")
    own = Recorder(site, "printf 'Dnot from you' >&4; exit 82")
    rules = [f'{STRANGER}:allow,QMAILQUEUE="{own.program}",LEVEL="5"', f'{TRUSTED}:allow,QMAILQUEUE=""']
    site.control("tcprules", f"smtp {compile_rules(site, *rules)}")
    if has_usual_filter:
        site.control("qmailqueue", Recorder(site, "exit 71", "usual").program)
    site.start()
    with Wire(site) as wire:
        assert (wire.mail(), wire.text) == (554, "554 5.3.0 not from you\r\n")
    assert {"LEVEL=5", f"TCPREMOTEIP={STRANGER}"} <= set(own.environment())
    with Wire(site, "127.0.0.10") as wire:
        assert wire.mail() == (451 if has_usual_filter else 250)
    site.send(ALICE)
    wait_for_mail(maildir, 1 if has_usual_filter else 2)
    assert site.stop() == 0


def test_lines_may_be_patterns(site: Site) -> None:
    site.add_user("alice")
    site.control(
        "badmailfrom", "a.b@c.test", r"^[0-9]{3}@", r"@(.*\.)?JUNK\.test$", "@[192.0.2.1]", r"x[\]y", "("
    )
    site.control("badmailfromnorelay", "!@")
    refused = ["a.b@c.test", "123@c.test", "x@sub.junk.test", "x@[192.0.2.1]", r"x\\y@c.test", "bare"]
    taken = ["axb@c.test", "za.b@c.test", "1234@c.test", "x@notjunk.test", "x@1.test"]
    with Wire(site) as wire:
        assert [wire.verdict(ALICE, sender) for sender in refused + taken] == [553] * 6 + [250] * 5
    with Wire(site, TRUSTED) as wire:
        assert [wire.verdict(ALICE, sender) for sender in ("bare", "123@c.test")] == [250, 553]
    site.wait_for_log("badmailfrom:6: .* is not a regular expression")


def test_bad_recipients_and_helo_names(site: Site) -> None:
    site.add_user("alice")
    site.control("badrcptto", f"alice-old@{DOMAIN}")
    site.control("badmailto", "[%!]")
    site.control("badrcpttonorelay", "^alice-staff@")
    site.control("badhelo", "friend")
    site.control("badhelonorelay", r"!\.")
    for source, spared in [(STRANGER, 553), (TRUSTED, 250)]:
        with Wire(site, source) as wire:
            names = ["alice-old", "alice-a%b", "alice-staff", "alice"]
            assert [wire.verdict(f"{name}@{DOMAIN}") for name in names] == [553, 553, spared, 250]
            for name, verdict in [("Friend", 553), ("nodot", spared), ("friend.test", 250)]:
                assert (wire.ask(f"HELO {name}"), wire.verdict(ALICE)) == (250, verdict)


def test_brtlimit_ends_a_search_for_addresses(site: Site) -> None:
    site.control("brtlimit", "3")
    with Wire(site) as wire:
        assert [wire.verdict(f"guess{number}@{DOMAIN}") for number in range(3)] == [550, 550, 421]
        assert wire.is_closed()
