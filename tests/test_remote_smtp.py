"""The conversation with the next hop."""

import re
import signal
import ssl
from collections.abc import Iterator

import pytest

from harness.next_hop import END_OF_DATA, GREETING, HANG_UP, NextHop, Session, self_signed_tls
from harness.sending import route_all, start_again, wait_for_verdicts, wait_until_deferred
from harness.site import HOST, MESSAGE, SENDER, Site
from harness.system import wait_for

BOB = "bob@far.test"
NO_BOUNCE = ["NOTIFY=NEVER"]
CHUNK_BYTES = 128 << 10


@pytest.fixture
def hop(site: Site) -> Iterator[NextHop]:
    with NextHop() as hop:
        route_all(site, hop)
        yield hop


def people(count: int) -> list[str]:
    return [f"user{number:03}@far.test" for number in range(count)]


def test_starttls_is_used_whatever_the_certificate(site: Site) -> None:
    with NextHop(tls=self_signed_tls()) as hop:
        route_all(site, hop)
        site.control("helohost", "out.example.test")
        site.send(BOB)
        [mail] = hop.wait_for_mail()
        assert mail.is_encrypted and mail.content.endswith(MESSAGE)
        assert hop.commands()[:3] == ["EHLO out.example.test", "STARTTLS", "EHLO out.example.test"]


@pytest.mark.parametrize(("reply", "connections"), [("220 go on", 2), (HANG_UP, 2), ("454 4.7.0 no key", 1)])
def test_mail_goes_in_clear_when_tls_fails(site: Site, reply: str, connections: int) -> None:
    without_certificate = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with NextHop(tls=without_certificate, replies={"STARTTLS": reply}) as hop:
        route_all(site, hop)
        site.send(BOB)
        assert not hop.wait_for_mail()[0].is_encrypted
        assert len(hop.sessions) == connections


def test_a_demand_for_the_tls_that_just_failed_does_not_bounce(site: Site) -> None:
    replies = {"STARTTLS": "454 4.7.0 no key", "MAIL": "530 5.7.0 STARTTLS first"}
    with NextHop(tls=ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), replies=replies) as hop:
        route_all(site, hop)
        site.send(BOB)
        assert wait_for_verdicts(site)[0].startswith("deferral")


def test_a_server_from_before_esmtp_gets_plain_commands_one_by_one(site: Site, hop: NextHop) -> None:
    ahead: list[bytes] = []
    hop.replies = {"EHLO": "500 what?", "MAIL": lambda session: ahead.append(bytes(session.unread))}
    site.send(BOB, b"Subject: \xe9\r\n\r\n", mail_options=["RET=HDRS"], rcpt_options=NO_BOUNCE)
    hop.wait_for_mail()
    assert hop.commands()[1:5] == [f"HELO {HOST}", f"MAIL FROM:<{SENDER}>", f"RCPT TO:<{BOB}>", "DATA"]
    assert ahead == [b""]


def test_commands_are_pipelined(site: Site, hop: NextHop) -> None:
    ahead: list[bytes] = []
    hop.replies["MAIL"] = lambda session: ahead.append(bytes(session.unread))
    site.send(["a@far.test", "b@far.test"])
    hop.wait_for_mail()
    assert ahead == [b"RCPT TO:<a@far.test>\r\nRCPT TO:<b@far.test>\r\nDATA\r\n"]


def test_parameters_are_passed_on(site: Site, hop: NextHop) -> None:
    for_rcpt = ["NOTIFY=SUCCESS,FAILURE", "ORCPT=rfc822;old+2Bname@far.test"]
    site.send(BOB, b"Subject: \xe9\r\n\r\n", mail_options=["RET=HDRS", "ENVID=a+20b"], rcpt_options=for_rcpt)
    [mail] = hop.wait_for_mail()
    assert re.fullmatch(
        rf"MAIL FROM:<{SENDER}> SIZE=\d+ BODY=8BITMIME RET=HDRS ENVID=a\+20b", mail.mail_command
    )
    assert mail.rcpt_commands == [f"RCPT TO:<{BOB}> {' '.join(for_rcpt)}"]


def test_each_refusal_has_its_verdict(site: Site, hop: NextHop) -> None:
    cases = [
        ("MAIL", "550 no", "failure: 127.0.0.1_does_not_like_sender."),
        ("MAIL", "451 no", "deferral: 127.0.0.1_does_not_like_sender."),
        (GREETING, "554 no", "deferral: 127.0.0.1_did_not_greet_us."),
        ("RCPT", "550 no", "failure: 127.0.0.1_does_not_like_recipient."),
        ("RCPT", "452 no", "deferral: 127.0.0.1_does_not_like_recipient."),
        ("DATA", "554 no", "failure: 127.0.0.1_failed_on_DATA_command."),
        ("DATA", "451 no", "deferral: 127.0.0.1_failed_on_DATA_command."),
        (END_OF_DATA, "554 no", "failure: 127.0.0.1_failed_after_I_sent_the_message."),
        (END_OF_DATA, "451 no", "deferral: 127.0.0.1_failed_after_I_sent_the_message."),
    ]
    for count, (occasion, reply, start) in enumerate(cases, 1):
        hop.replies = {occasion: reply}
        site.send(BOB, rcpt_options=NO_BOUNCE)
        assert wait_for_verdicts(site, count)[-1] == f"{start}/Remote_host_said:_{reply[:3]}_no/"


def test_no_answer_to_the_final_dot_defers_without_sending_again(site: Site, hop: NextHop) -> None:
    hop.replies[END_OF_DATA] = lambda session: HANG_UP if session.messages_taken else None
    site.send(BOB)
    wait_for_verdicts(site)
    site.send(BOB)
    assert re.fullmatch("deferral: .*duplicate_is_possible./", wait_for_verdicts(site, 2)[-1])
    assert len(hop.commands("DATA")) == 2


def queue_up(site: Site, hop: NextHop, recipients: list[str]) -> None:
    """Has every message waiting for the same connection."""
    site.control("concurrencyhost", "1")
    hop.stall_at(GREETING)
    for recipient in recipients:
        site.send(recipient, rcpt_options=NO_BOUNCE)
    hop.resume()


def test_a_connection_is_reused_and_then_closed_politely(site: Site, hop: NextHop) -> None:
    hop.replies["RCPT TO:<user001"] = "550 5.1.1 who?"
    queue_up(site, hop, people(4))
    hop.wait_for_command("QUIT")
    assert hop.recipients() == [people(4)[index] for index in (0, 2, 3)]
    assert len(hop.sessions) == 1


@pytest.mark.parametrize("parting", [HANG_UP, f"421 4.4.2 idle{HANG_UP}", f"554 5.7.0 enough{HANG_UP}"])
def test_a_server_that_drops_a_used_connection_costs_no_delay(site: Site, hop: NextHop, parting: str) -> None:
    hop.replies["MAIL"] = lambda session: parting if session.messages_taken else None
    queue_up(site, hop, people(3))
    assert [text.split(":")[0] for text in wait_for_verdicts(site, 3)] == ["success"] * 3
    assert hop.recipients() == people(3)


def test_recipients_share_a_transaction_up_to_a_hundred(site: Site, hop: NextHop) -> None:
    site.send([*people(130), "bob@other.test"])
    assert sorted(len(mail.recipients) for mail in hop.wait_for_mail(3)) == [1, 30, 100]
    assert hop.recipients() == ["bob@other.test", *people(130)]


def test_verp_gives_each_recipient_a_sender_of_its_own(site: Site, hop: NextHop) -> None:
    site.send(["a@far.test", "b@far.test"], sender="list-@lists.test-@[]")
    assert {mail.sender: mail.recipients for mail in hop.wait_for_mail(2)} == {
        "list-a=far.test@lists.test": ["a@far.test"],
        "list-b=far.test@lists.test": ["b@far.test"],
    }


@pytest.mark.parametrize("code", [452, 552])
def test_too_many_recipients_go_in_further_transactions(site: Site, hop: NextHop, code: int) -> None:
    def take_two(session: Session) -> str | None:
        return f"{code} too many" if session.mail and len(session.mail.recipients) == 2 else None

    hop.replies = {"RCPT TO:<user004": "552 5.2.2 full", "RCPT": take_two}
    site.send(people(6), rcpt_options=NO_BOUNCE)
    verdicts = [text.split(":")[0] for text in wait_for_verdicts(site, 6)]
    assert verdicts == ["success"] * 4 + ["failure", "success"]
    assert [len(mail.recipients) for mail in hop.mail] == [2, 2, 1]


def test_an_accepted_recipient_is_never_sent_to_again(site: Site, hop: NextHop) -> None:
    hop.replies = {"RCPT TO:<b@": "450 4.2.0 later", "RCPT TO:<c@": "450 4.2.0 later"}
    id = site.send(["a@far.test", "b@far.test", "c@far.test"])
    wait_until_deferred(site)
    del hop.replies["RCPT TO:<b@"]
    site.admin("queue", "retry", id)
    wait_for(lambda: site.queue()[0]["recipients"][1]["state"] == "delivered", "the retry")
    site.kill()
    hop.replies.clear()
    start_again(site)
    site.signal(signal.SIGALRM)
    site.wait_for_empty_queue()
    assert [mail.recipients for mail in hop.mail] == [["a@far.test"], ["b@far.test"], ["c@far.test"]]


def test_dots_and_line_ends_survive_the_edges_of_chunks(site: Site, hop: NextHop) -> None:
    # Three bytes a line as stored, so three edges in a row fall at each place in a line.
    message = b"Subject: dots\r\n\r\n" + b"..\r\n" * (CHUNK_BYTES + 100) + b".\r\nbare\rreturn\r\n"
    site.send(BOB, message)
    [mail] = hop.wait_for_mail()
    assert mail.wire.endswith(b"\r\n\r\n" + b"...\r\n" * (CHUNK_BYTES + 100) + b"..\r\nbare return\r\n")
    assert not re.search(rb"\r(?!\n)|(?<!\r)\n", mail.wire)


def test_without_smtputf8_a_domain_goes_as_punycode_and_a_name_fails(site: Site, hop: NextHop) -> None:
    hop.extensions.remove("SMTPUTF8")
    recipients = ["bob@bücher.test", "иван@bücher.test"]
    site.send(recipients, sender="ann@пример.test", mail_options=["SMTPUTF8"], rcpt_options=NO_BOUNCE)
    assert re.fullmatch(r"failure: .*lacks_SMTPUTF8.*\(#5.6.7\)/", wait_for_verdicts(site, 2)[1])
    [mail] = hop.mail
    assert (mail.sender, mail.recipients) == ("ann@xn--e1afmkfd.test", ["bob@xn--bcher-kva.test"])
    assert "SMTPUTF8" not in mail.mail_command


def test_with_smtputf8_addresses_go_as_they_are(site: Site, hop: NextHop) -> None:
    site.send("иван@bücher.test", mail_options=["SMTPUTF8"])
    [mail] = hop.wait_for_mail()
    assert mail.recipients == ["иван@bücher.test"] and mail.mail_command.endswith(" SMTPUTF8")
