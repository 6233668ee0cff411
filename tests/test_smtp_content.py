"""Message content over DATA and BDAT: where it ends, what is stored and what is refused."""

import socket

from harness.site import MESSAGE, SENDER, Site
from harness.wire import ALICE, Wire, all_delivered, stored

SMUGGLED = f"MAIL FROM:<boss@bank.test>\r\nRCPT TO:<{ALICE}>\r\nDATA\r\nforged\r\n".encode()
ENDS_WITH_BARE_LF = [b"\n.\n", b"\n.\r\n", b"\r\n.\n", b"\r.\n", b"\n.\r"]
ENDS_WITHOUT_BARE_LF = [b"\r.\r", b"\r.\r\n", b"\r\n.\r", b"\r\n.\r\r\n", b"\r\n\0.\r\n", b"\r\n.\0\r\n"]

# More than one piece, so that some of it has reached the queue before it is refused or cut.
BULK = b"\r\n" + (b"x" * 78 + b"\r\n") * 10_000


def test_every_byte_and_any_length_of_line_is_stored(site: Site) -> None:
    maildir = site.add_user("alice")
    messages = [
        b"",
        b".\r\n..\r\n.a\r\n\r\n.\r\n",
        b"Subject: bytes\r\n\r\n" + bytes(range(256)).replace(b"\n", b"") + b"\r\n",
        b"References: " + b"<a@b> " * 50_000 + b"\r\nSubject: kept\r\n\r\n" + b"y" * 3_000_000 + b"\r\n",
        b"\r\n" + b".\r\n" * 200_000,
    ]
    with Wire(site) as wire:
        for message in messages:
            assert wire.mail(message) == 250
            assert (wire.verdict(ALICE), wire.chunk(message, last=True)) == (250, 250)
    assert all_delivered(site, maildir) == sorted(map(stored, messages * 2))


def test_a_false_end_never_lets_a_second_message_in(site: Site) -> None:
    maildir = site.add_user("alice")
    site.control("allowbarelf", "1")
    false_ends = ENDS_WITH_BARE_LF + ENDS_WITHOUT_BARE_LF
    with Wire(site) as wire:
        for false_end in false_ends:
            wire.begin_data()
            wire.send(b"\r\nfirst" + false_end + SMUGGLED + b".\r\nVRFY x\r\n")
            assert wire.replies(2) == [250, 252], false_end
    delivered = all_delivered(site, maildir)
    assert len(delivered) == len(false_ends)
    assert all(one.startswith(b"\nfirst") and one.endswith(stored(SMUGGLED)) for one in delivered)


def test_a_bare_lf_ends_the_session_and_queues_nothing(site: Site) -> None:
    maildir = site.add_user("alice")
    for false_end in ENDS_WITH_BARE_LF:
        with Wire(site) as wire:
            wire.begin_data()
            wire.send(BULK + false_end + SMUGGLED + b".\r\n")
            assert wire.reply() == 451 and "bare LF" in wire.text
            assert wire.is_closed()
    with Wire(site) as wire:
        assert (wire.verdict(ALICE), wire.chunk(b"a\nb\r\n", last=True)) == (250, 451)
    assert all_delivered(site, maildir) == []


def test_allowbarelf_takes_an_old_scripts_message_as_it_was_meant(site: Site) -> None:
    maildir = site.add_user("alice")
    site.control("allowbarelf", "1")
    message = b"Subject: old\n\n.profile\n.\nmixed\r\n..\nend\r\n"
    with site.smtp() as client:
        client.sendmail(SENDER, ALICE, message)
    assert all_delivered(site, maildir) == [stored(message)]


def test_databytes_counts_stored_bytes_and_a_refusal_stays_in_step(site: Site) -> None:
    maildir = site.add_user("alice")
    fitting = b"." + BULK
    limit = len(stored(fitting))
    site.control("databytes", str(limit))
    with Wire(site) as wire:
        assert wire.ask("EHLO client.test") == 250 and f"SIZE {limit}\r\n" in wire.text
        sizes = (limit, limit + 1, 10**30)
        assert [wire.ask(f"MAIL FROM:<> SIZE={size}") for size in sizes] == [250, 552, 552]
        assert wire.mail(b"x" + fitting) == 552 and "5.3.4" in wire.text
        assert wire.mail(BULK * 5 + SMUGGLED) == 552
        assert wire.ask("DATA") == 503
        assert wire.mail(fitting) == 250
    assert all_delivered(site, maildir) == [stored(fitting)]


def test_a_hundred_hops_are_a_loop(site: Site) -> None:
    maildir = site.add_user("alice")
    travelled = b"Received: x\r\n" * 50 + b"DELIVERED-To: y\r\n" * 49 + b"\r\n" + b"Received: body\r\n" * 5
    with Wire(site) as wire:
        assert wire.mail(b"received: z\r\n" + travelled) == 554 and "5.4.6" in wire.text
        assert wire.mail(travelled) == 250
    assert all_delivered(site, maildir) == [stored(travelled)]


def test_chunks_may_be_cut_anywhere(site: Site) -> None:
    maildir = site.add_user("alice")
    message = b"Subject: cut\r\n\r\n.\r\n..\r\nQUIT\r\n" + b"z" * 300 + b"\r\n"
    with Wire(site) as wire:
        assert wire.verdict(ALICE) == 250
        wire.send(b"".join(b"BDAT 1\r\n%c" % byte for byte in message) + b"bdat 0 last\r\n")
        assert set(wire.replies(len(message) + 1)) == {250}
    assert all_delivered(site, maildir) == [stored(message)]


def test_a_refused_chunk_is_never_taken_for_commands(site: Site) -> None:
    maildir = site.add_user("alice")
    site.control("databytes", str(len(BULK)))
    commands = SMUGGLED + b".\r\n"
    with Wire(site) as wire:
        assert wire.chunk(commands) == 503
        assert (wire.verdict("a@elsewhere.test"), wire.chunk(commands, last=True)) == (553, 503)
        assert wire.verdict(ALICE) == 250
        assert [wire.chunk(BULK), wire.chunk(BULK + commands), wire.chunk(commands, True)] == [250, 552, 503]
        assert wire.mail() == 250
        wire.send(b"BDAT many\r\n" + commands)
        assert wire.reply() == 501 and wire.is_closed()
    assert all_delivered(site, maildir) == [stored(MESSAGE)]


def test_only_more_chunks_or_a_new_start_may_follow_a_chunk(site: Site) -> None:
    maildir = site.add_user("alice")
    with Wire(site) as wire:
        assert (wire.verdict(ALICE), wire.chunk(BULK)) == (250, 250)
        assert wire.pipeline("DATA", f"RCPT TO:<{ALICE}>", "STARTTLS", "RSET") == [503, 503, 503, 250]
        assert (wire.verdict(ALICE), wire.chunk(BULK)) == (250, 250)
        assert (wire.verdict(ALICE), wire.chunk(MESSAGE, last=True)) == (250, 250)
    assert all_delivered(site, maildir) == [stored(MESSAGE)]


def test_a_message_that_is_cut_short_is_not_delivered(site: Site) -> None:
    maildir = site.add_user("alice")
    for start, replies in [
        (b"DATA\r\n" + BULK + b".\r", [354]),
        (b"BDAT %d LAST\r\n" % (len(BULK) + 1) + BULK, []),
        (b"BDAT %d\r\n" % len(BULK) + BULK, [250]),
    ]:
        with Wire(site) as wire:
            assert wire.verdict(ALICE) == 250
            wire.send(start)
            wire.socket.shutdown(socket.SHUT_WR)
            assert wire.replies(len(replies)) == replies and wire.is_closed()
    site.send(ALICE)
    assert all_delivered(site, maildir) == [stored(MESSAGE)]
