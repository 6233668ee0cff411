"""Notices of failure and of success, as mail programs and ezmlm read them."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness.next_hop import NextHop
from harness.sending import parse, route_all, status_blocks, wait_until_deferred
from harness.site import DOMAIN, HOST, MESSAGE, Site, mail_in, wait_for_mail

ANN, GONE = f"ann@{DOMAIN}", "gone@far.test"
REFUSAL = "550 5.1.1 no such user"


@pytest.fixture
def hop(stopped_site: Site) -> Iterator[NextHop]:
    with NextHop(replies={"RCPT TO:<gone": REFUSAL}) as hop:
        route_all(stopped_site, hop)
        yield hop


@pytest.fixture
def inbox(site: Site, hop: NextHop) -> Path:
    return site.add_user("ann")


def only_notice(site: Site, inbox: Path) -> bytes:
    wait_for_mail(inbox)
    site.wait_for_empty_queue()
    [notice] = mail_in(inbox)
    return notice


def part_types(notice: bytes) -> list[str]:
    return [part.get_content_type() for part in parse(notice).iter_parts()]


def failures_as_ezmlm_reads_them(notice: bytes) -> list[str]:
    header, *paragraphs = notice.decode().split("\n\n")
    # ezmlm-weed stands before ezmlm-return, and matches this name with its case.
    assert "\nAuto-Submitted:" not in header
    greeting, *rest = itertools.dropwhile(lambda paragraph: paragraph.startswith("--"), paragraphs)
    assert greeting.startswith("Hi. This is the")
    before_break = itertools.takewhile(lambda paragraph: not paragraph.startswith("-"), rest)
    return [paragraph.split("\n")[0][1:-2] for paragraph in before_break if paragraph.startswith("<")]


def test_one_report_tells_of_every_failure(site: Site, hop: NextHop, inbox: Path) -> None:
    hop.replies["RCPT TO:<late"] = "450 4.2.0 later"
    site.send([GONE, "bob@far.test", "late@other.test"], sender=ANN, mail_options=["ENVID=a+20b"])
    wait_until_deferred(site)
    site.stop()
    assert not mail_in(inbox)
    hop.replies["RCPT TO:<late"] = "554-5.7.1 go\r\n554 5.7.1 away"
    site.admin("queue", "retry", "--all")
    site.start()

    notice = only_notice(site, inbox)
    report = parse(notice)
    assert not any(part.defects for part in report.walk())
    assert [report[name] for name in ("Return-Path", "From", "To", "Subject", "Auto-Submitted")] == [
        *("<>", f"MAILER-DAEMON@{DOMAIN}", ANN, "failure notice", "auto-replied")
    ]
    assert report["Date"].datetime and report["Message-ID"].endswith(f"@{HOST}>")
    assert (report.get_content_type(), report.get_param("report-type")) == (
        "multipart/report",
        "delivery-status",
    )
    assert part_types(notice) == ["text/plain", "message/delivery-status", "message/rfc822"]
    about, gone, late = status_blocks(notice)
    assert (about["Reporting-MTA"], about["Original-Envelope-Id"]) == (f"dns; {HOST}", "a b")
    assert gone == {
        "Final-Recipient": f"rfc822; {GONE}",
        "Action": "failed",
        "Status": "5.1.1",
        "Remote-MTA": "dns; 127.0.0.1",
        "Diagnostic-Code": f"smtp; {REFUSAL}",
    }
    assert (late["Status"], late["Diagnostic-Code"]) == ("5.7.1", "smtp; 554-5.7.1 go 554 5.7.1 away")
    words, _, copy = report.iter_parts()
    assert (
        f"<{GONE}>:\n127.0.0.1 does not like recipient.\nRemote host said: {REFUSAL}\n" in words.get_content()
    )
    original = copy.get_content()
    assert (original["Return-Path"], original.get_content()) == (f"<{ANN}>", "Hello.\n")


def test_ezmlm_finds_exactly_the_failed_subscribers(site: Site, hop: NextHop, inbox: Path) -> None:
    hop.replies["RCPT TO:<sly"] = "550-\r\n550-\r\r<innocent@far.test>:\r\n550 --- no"
    hop.extensions.remove("DSN")
    post = MESSAGE + b"\r\n<quoted@far.test>:\r\n\r\n"
    subscribers = ["sly@far.test", "bob@far.test", GONE]
    site.send(subscribers, post, f"ann-return-7-@{DOMAIN}-@[]", rcpt_options=["NOTIFY=SUCCESS,FAILURE"])
    notice = only_notice(site, inbox)
    assert parse(notice)["To"] == f"ann-return-7-@{DOMAIN}"
    assert failures_as_ezmlm_reads_them(notice) == ["sly@far.test", GONE]
    # ezmlm-weed goes by the first action alone.
    assert [block["Action"] for block in status_blocks(notice)[1:]] == ["failed", "failed", "relayed"]


@pytest.mark.parametrize(
    ("body", "options"),
    [(b"secret\r\n" * 20_000, []), (b"secret" * 200 + b"\r\n", []), (b"secret\r\n", ["RET=HDRS"])],
    ids=["large", "long line", "as asked"],
)
def test_only_the_header_is_returned(site: Site, inbox: Path, body: bytes, options: list[str]) -> None:
    site.send(GONE, MESSAGE + body, ANN, mail_options=options)
    notice = only_notice(site, inbox)
    assert part_types(notice)[2] == "text/rfc822-headers"
    assert b"\nSubject: hello\n" in notice and b"secret" not in notice


def test_a_bounce_is_small_and_well_formed_whatever_went_into_it(site: Site, hop: NextHop) -> None:
    hop.replies["RCPT TO:<gone"] = f"550-{'я' * 2000}\x00\r\n" * 5 + "550 no"
    header = b"X-Long: " + b"x" * 5000 + b"\r\n" + b"X-Filler: \xff\r\n" * 6000
    site.send(GONE, header + MESSAGE, rcpt_options=["ORCPT=rfc822;old@far.test"])
    [bounce] = hop.wait_for_mail()
    assert bounce.sender == "" and "BODY=8BITMIME" in bounce.mail_command
    assert max(len(line) for line in bounce.content.split(b"\r\n")) <= 998
    assert len(bounce.content) < 65_000 and b"\0" not in bounce.content
    assert status_blocks(bounce.content)[1]["Original-Recipient"] == "rfc822; old@far.test"


def test_an_international_sender_hears_of_an_international_recipient(site: Site, hop: NextHop) -> None:
    site.send("goneя@far.test", sender="иван@one.test", mail_options=["SMTPUTF8"])
    [bounce] = hop.wait_for_mail()
    assert bounce.recipients == ["иван@one.test"] and "SMTPUTF8" in bounce.mail_command
    assert status_blocks(bounce.content)[1]["Final-Recipient"] == r"utf-8; gone\x{44F}@far.test"


@pytest.mark.parametrize(
    ("recipient", "notify"), [(GONE, "NEVER"), (GONE, "SUCCESS"), ("bob@far.test", "SUCCESS")]
)
def test_no_notice_is_sent_if_unwanted_or_left_to_the_next_hop(
    site: Site, inbox: Path, recipient: str, notify: str
) -> None:
    id = site.send(recipient, sender=ANN, rcpt_options=[f"NOTIFY={notify}"])
    site.wait_for_log(f"^end msg {id}$")
    assert "bounce msg" not in site.log()


def test_success_is_reported_where_the_trail_ends(site: Site, hop: NextHop, inbox: Path) -> None:
    hop.extensions.remove("DSN")
    recipients = [f"postmaster@{DOMAIN}", "bob@far.test"]
    site.send(recipients, sender=ANN, mail_options=["RET=FULL"], rcpt_options=["NOTIFY=SUCCESS"])
    notice = only_notice(site, inbox)
    # The subject by which every ezmlm-weed knows that this is no bounce.
    assert parse(notice)["Subject"] == "success notice"
    actions = [(block["Action"], block["Status"]) for block in status_blocks(notice)[1:]]
    assert actions == [("delivered", "2.0.0"), ("relayed", "2.0.0")]
    assert part_types(notice)[2] == "text/rfc822-headers"


def test_a_failed_bounce_goes_to_the_postmaster(site: Site, hop: NextHop) -> None:
    postmaster = Path(site.admin("user", "maildir", f"postmaster@{DOMAIN}").strip())
    site.send(GONE, sender="gone@one.test")
    notice = only_notice(site, postmaster)
    assert notice.startswith(b"Return-Path: <#@[]>\n")
    assert re.findall(rb"Final-Recipient: rfc822; (.*)", notice) == [b"gone@one.test", GONE.encode()]


@pytest.mark.parametrize(("postmaster", "messages"), [("gone", 3), ("", 2)])
def test_a_bounce_with_nobody_left_to_tell_is_dropped(
    stopped_site: Site, hop: NextHop, postmaster: str, messages: int
) -> None:
    site = stopped_site
    site.control("doublebounceto", postmaster)
    site.control("doublebouncehost", "admin.test")
    site.start()
    site.send(GONE, sender="gone@one.test")
    site.wait_for_log("^end msg", messages)
    last = site.wait_for_log(r"^new msg (\d+)$")[-1][1]
    assert f"\ntriple bounce: discarding bounce/{last}\n" in site.log()
    assert len(hop.commands("RCPT")) == messages and not site.queue()


def test_the_sender_and_size_of_bounces_can_be_set(stopped_site: Site, hop: NextHop) -> None:
    site = stopped_site
    for name, value in {"bouncefrom": "robot", "bouncehost": "b.test", "bouncemaxbytes": "1000"}.items():
        site.control(name, value)
    site.start()
    site.send(GONE, MESSAGE + b"filler\r\n" * 200)
    [bounce] = hop.wait_for_mail()
    assert parse(bounce.content)["From"] == "robot@b.test" and b"filler" not in bounce.content
