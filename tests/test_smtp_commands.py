"""The SMTP dialogue: its order, its syntax, its parameters and the Received line."""

import re
import signal

import pytest

from harness.site import DOMAIN, HOST, MESSAGE, SENDER, STRANGER, TRUSTED, Site, wait_for_mail
from harness.wire import ALICE, Wire, all_delivered, as_sent, queued_envelope, stored

MAIL, RCPT = f"MAIL FROM:<{SENDER}>", f"RCPT TO:<{ALICE}>"


def test_ehlo_lists_the_extensions_and_helo_does_not(site: Site) -> None:
    with Wire(site) as wire:
        assert wire.text == f"220 {HOST} ESMTP\r\n"
        assert wire.pipeline("EHLO client.test", "ehlo [IPv6:2001:db8::1]") == [250, 250]
        assert {line[4:] for line in wire.text.splitlines()} == {
            *(HOST, "PIPELINING", "SIZE 104857600", "8BITMIME", "SMTPUTF8"),
            *("ENHANCEDSTATUSCODES", "CHUNKING", "DSN", "STARTTLS"),
        }
        wire.ask("HELO")
        assert wire.text == f"250 {HOST}\r\n"


def test_each_command_gets_its_code_and_enhanced_code(site: Site) -> None:
    site.add_user("alice")
    dialogue = [
        ("NOOP", "250 2.0.0"),
        ("VRFY alice", "252 2.5.2"),
        ("HELP", "214 2.0.0"),
        ("EXPN staff", "502 5.5.1"),
        ("", "502 5.5.1"),
        (RCPT, "503 5.5.1"),
        ("DATA", "503 5.5.1"),
        ("MAIL", "501 5.5.2"),
        (MAIL, "250 2.1.0"),
        ("DATA", "503 5.5.1"),
        ("RCPT TO:<>", "501 5.1.3"),
        ('RCPT TO:<"open@x.test>', "501 5.5.2"),
        ("RCPT TO:<a\0b@x.test>", "501 5.5.2"),
        ("RCPT TO:<a\rb@x.test>", "501 5.5.2"),
        (f"RCPT TO:<{'a' * 900}@{DOMAIN}>", "555 5.5.4"),
        (f"RCPT TO:<nobody@{DOMAIN}>", "550 5.1.1"),
        ("RCPT TO:<a@elsewhere.test>", "553 5.7.1"),
        (RCPT, "250 2.1.5"),
        ("QUIT", "221 2.0.0"),
    ]
    with Wire(site) as wire:
        assert [(line, wire.status(line)) for line, _ in dialogue] == dialogue
        assert wire.is_closed()


def test_a_new_start_forgets_the_recipients(site: Site) -> None:
    site.add_user("alice")
    with Wire(site) as wire:
        for start in ("RSET", "HELO again", "EHLO again", MAIL):
            assert wire.pipeline(MAIL, RCPT, start, "DATA") == [250, 250, 250, 503], start


def test_addresses_are_read_as_leniently_as_qmail_reads_them(site: Site) -> None:
    with Wire(site, TRUSTED) as wire:
        for mail, rcpt, sender, recipient in [
            ("mail from:<Carol@A.Test>", "rcpt to:<Bob@B.Test>", "Carol@A.Test", "Bob@B.Test"),
            ("MAIL FROM: c@a.test BODY=7BIT", "RCPT TO: <b@b.test>  ", "c@a.test", "b@b.test"),
            ("MAIL FROM <c@a.test>", "RCPT TO:Bob <b@b.test>", "c@a.test", "b@b.test"),
            ("MAIL FROM:<> AUTH=<> NOVEL", "RCPT TO:<b@b.test> NOVEL=1", "", "b@b.test"),
            ('MAIL FROM:<"a >b"@a.test>', r"RCPT TO:<b\ c@b.test>", "a >b@a.test", "b c@b.test"),
            ("MAIL FROM:<@x,@y:c@a.test>", "RCPT TO:<@[IPv6:::1]:b@b.test>", "c@a.test", "b@b.test"),
            ("MAIL FROM:<c@[IPv6:2001:db8::1]>", "RCPT TO:b@b.test", "c@[IPv6:2001:db8::1]", "b@b.test"),
        ]:
            assert (wire.ask(mail), wire.ask(rcpt), wire.data()) == (250, 250, 250), mail
            assert queued_envelope(site, wire) == (sender, [recipient])


def test_pipelined_messages_get_their_replies_in_order(site: Site) -> None:
    maildir = site.add_user("alice")
    envelope = f"{MAIL}\r\nRCPT TO:<a@elsewhere.test>\r\n{RCPT}\r\nRCPT TO:<nobody@{DOMAIN}>\r\nDATA\r\n"
    with Wire(site) as wire:
        wire.send(b"".join(f"{envelope}Subject: {n}\r\n.\r\n".encode() for n in range(10)) + b"QUIT\r\n")
        assert wire.replies(61) == [250, 553, 250, 550, 354, 250] * 10 + [221]
    assert all_delivered(site, maildir) == [b"Subject: %d\n" % n for n in range(10)]


def test_the_received_line_has_qmails_form_and_only_safe_bytes(site: Site) -> None:
    maildir = site.add_user("alice")
    with Wire(site) as wire:
        assert (wire.ask("HELO a(b)\rX: y"), wire.mail()) == (250, 250)
        queue_id = wire.text.split()[-1]
        assert re.fullmatch(r"250 2\.0\.0 ok \d+ qp \d+\r\n", wire.text)
    delivered = wait_for_mail(maildir)[0].decode()
    assert f"Received: (qmail {queue_id} invoked from network); " in delivered
    assert f"Received: from unknown (HELO a?b??X:?y) ({STRANGER})\n  by {HOST} with SMTP; " in delivered
    site.wait_for_log(f"{STRANGER} queued msg {queue_id} from <{SENDER}>")


def test_smtputf8_carries_international_addresses(site: Site) -> None:
    site.admin("domain", "add", "пример.test")
    maildir = site.add_user("иван@пример.test")
    message = "Subject: Привет\r\n\r\n你好\r\n".encode()
    with Wire(site) as wire:
        for domain in ("пример.test", "xn--e1afmkfd.test"):
            assert wire.pipeline("MAIL FROM:<李@例子.test> SMTPUTF8", f"RCPT TO:<Иван@{domain}>") == [
                250,
                250,
            ]
            assert wire.data(message) == 250
    for delivered in wait_for_mail(maildir, 2):
        assert delivered.startswith("Return-Path: <李@例子.test>\n".encode())
        assert b" with UTF8SMTP; " in delivered
        assert as_sent(delivered) == stored(message)


def test_bad_parameters_are_refused(site: Site) -> None:
    site.add_user("alice")
    with Wire(site) as wire:
        for bad in ("SIZE=", "SIZE=-1", "BODY=BINARYMIME", "RET=SOME", "RET=FULL RET=HDRS", "ENVID=a+0Ab"):
            assert wire.pipeline(f"{MAIL} {bad}", RCPT) == [501, 503], bad
        assert wire.ask(f"{MAIL} ret=hdrs body=8bitmime size=10") == 250
        for bad in ("NOTIFY=", "NOTIFY=NEVER,DELAY", "ORCPT=untyped", "ORCPT=rfc822;a+0D+0Ab", "ORCPT=a;+Z"):
            assert wire.ask(f"{RCPT} {bad}") == 501, bad
        assert wire.ask("DATA") == 503


def test_dsn_parameters_shape_the_report(site: Site) -> None:
    sender = site.add_user("alice")
    site.add_user("bob")
    with Wire(site) as wire:
        assert wire.ask(f"MAIL FROM:<{ALICE}> RET=HDRS ENVID=order+2B7") == 250
        assert wire.ask(f"RCPT TO:<bob@{DOMAIN}> NOTIFY=SUCCESS,FAILURE ORCPT=rfc822;robert@old.test") == 250
        assert wire.data(MESSAGE) == 250
    (report,) = wait_for_mail(sender)
    assert b"Original-Envelope-Id: order+7\n" in report
    assert re.search(rb"Original-Recipient: rfc822; ?robert@old.test\n", report)
    assert b"Action: delivered\n" in report
    assert b"Subject: hello\n" in report and b"Hello." not in report


def test_a_shutdown_dismisses_idle_clients_and_lets_a_message_finish(site: Site) -> None:
    site.add_user("alice")
    with Wire(site) as idle, Wire(site) as sending:
        sending.begin_data()
        site.signal(signal.SIGTERM)
        assert idle.reply() == 421
        sending.send(MESSAGE + b".\r\n")
        assert sending.replies(2) == [250, 421]


@pytest.mark.root
@pytest.mark.parametrize("listeners", [["[::]"], ["0.0.0.0", "[::]"]], ids=["dual-stack", "apart"])
def test_clients_of_both_families_are_known_by_their_own_address(
    stopped_site: Site, listeners: list[str]
) -> None:
    site = stopped_site
    site.control("listen", *(f"smtp {address}:{site.port}" for address in listeners))
    maildir = site.add_user("alice")
    site.start()
    clients = [(TRUSTED, "127.0.0.1", 250), (STRANGER, "127.0.0.1", 553), ("::1", "::1", 553)]
    for source, server, relaying in clients:
        with Wire(site, source, server) as wire:
            assert (wire.verdict("a@elsewhere.test"), wire.mail()) == (relaying, 250)
    seen = re.findall(r"from unknown \((.*)\)", b"".join(wait_for_mail(maildir, 3)).decode())
    assert sorted(seen) == [TRUSTED, STRANGER, "::1"]

    site.control("relayclients", "::/127")
    with Wire(site, "::1", "::1") as wire:
        assert wire.verdict("a@elsewhere.test") == 250
