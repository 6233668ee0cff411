"""Which .qmail file is chosen, and what its file lines do."""

import contextlib
import fcntl
import mailbox
import os
import re

from harness.attempts import deliver, deliver_unchecked, first_attempt, rcpt
from harness.site import DOMAIN, HOST, SENDER, Site, mail_in, wait_for_mail, write_as_owner
from harness.users import assign_homes, make_maildir


def test_no_file_or_an_empty_one_means_the_default_delivery(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    assert deliver(site, alice.address).text == "did_1+0+0/"
    for content in (b"", b"\xef\xbb\xbf"):
        alice.write(".qmail", content, 0o700)
        assert deliver(site, alice.address).text == "did_1+0+0/"

    files = list((alice.maildir / "new").iterdir())
    assert len(files) == 3 and not os.listdir(alice.maildir / "tmp")
    for file in files:
        stored, status = file.read_text(), file.stat()
        assert stored.startswith(f"Return-Path: <{SENDER}>\nDelivered-To: {alice.address}\nReceived: ")
        assert stored.endswith("Subject: hello\n\nHello.\n")
        assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (alice.uid, alice.gid, 0o600)
        assert file.name.endswith(f",S={status.st_size}")


def test_the_search_goes_from_the_exact_file_to_ever_shorter_defaults(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    for name in ("", "-a", "-a-b", "-a-b-default", "-a-default", "-john:doe", "-x-default", "-default"):
        alice.write(f".qmail{name}", f'|echo ".qmail{name}=${{DEFAULT-unset}}"\n')
    (alice.path / ".qmail-directory").mkdir(0o755)
    os.mkfifo(alice.path / ".qmail-fifo", 0o644)
    (alice.path / ".qmail-link").symlink_to(".qmail-a")
    (alice.path / ".qmail-dangling").symlink_to("nowhere")
    expected = {
        "": ".qmail=unset",
        "-a-b": ".qmail-a-b=unset",
        "-A-b-C-d": ".qmail-a-b-default=C-d",
        "-a-c": ".qmail-a-default=c",
        "-a-": ".qmail-a-default=",
        "-a-default": ".qmail-a-default=default",
        "-John.Doe": ".qmail-john:doe=unset",
        "-x": ".qmail-default=x",
        "-": ".qmail-default=",
        "-link": ".qmail-a=unset",
        **{f"-{name}": f".qmail-default={name}" for name in ("directory", "fifo", "dangling", "n" * 300)},
    }
    found = {end: deliver(site, f"alice{end}@{HOST}").text.split("/")[0] for end in expected}
    assert found == expected


def test_rcpt_and_delivery_agree_on_which_extensions_exist(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    for name in (".qmail", ".qmail-a", ".qmail-list-default"):
        alice.write(name, "./Maildir/\n")
    for extension in ("nope", "a-b", "list"):
        address = f"alice-{extension}@{HOST}"
        assert rcpt(site, address) == "550 5.1.1"
        assert deliver_unchecked(site, address).result == "failure 5.1.1"
    alice.write(".qmail-nope", "")
    for extension in ("nope", "a", "list-any"):
        assert deliver(site, f"alice-{extension}@{HOST}").result == "success"
    assert len(mail_in(alice.maildir)) == 3


def test_slashes_and_dots_in_an_address_never_reach_a_path(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    make_maildir(alice.path / ".qmail-sub")
    for name in (".qmail-sub/file", ".qmail-sub/default", "outside"):
        alice.write(name, "|echo reached\n")
    addresses = [f'"alice-{end}"@{HOST}' for end in ("sub/file", "sub/-x", "sub/../outside", "/../outside")]
    assert {rcpt(site, address) for address in addresses} == {"550 5.1.1"}
    alice.write(".qmail-default", "./Maildir/\n")
    assert {deliver(site, address).text for address in addresses} == {"did_1+0+0/"}


def test_unsafe_modes_defer_at_rcpt_and_at_delivery(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    for home_mode, file_mode, status in [
        (0o702, 0o600, "4.7.0"),
        (0o1700, 0o600, "4.2.1"),
        (0o000, 0o600, "4.3.0"),
        (0o700, 0o602, "4.7.0"),
        (0o700, 0o000, "4.3.0"),
    ]:
        alice.write(".qmail", "./Maildir/\n", file_mode)
        alice.path.chmod(home_mode)
        assert rcpt(site, alice.address) == "451 4.3.0"
        assert deliver_unchecked(site, alice.address).result == f"deferral {status}"
        alice.path.chmod(0o700)
    assert not mail_in(alice.maildir)

    (alice.path / ".qmail").chmod(0o660)
    alice.path.chmod(0o770)
    assert deliver(site, alice.address).result == "success"


def test_lines_run_in_order_until_one_fails(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    for number, (content, result, copies) in enumerate(
        [
            ("# away\n", "success", 0),
            ("\n./Maildir/\n", "deferral 4.2.1", 0),
            (f"./Maildir/ \t\n\n# note\n+other\n{alice.maildir}/", "success", 2),
            ("./Maildir/\n./Gone/\n./Maildir/\n", "deferral 4.2.1", 1),
            ("./Maildir/\n+list\n./Maildir/\n", "deferral 4.7.0", 1),
            ("./Maildir\n", "deferral 4.2.1", 0),
            ("/dev/null\n", "success", 0),
        ]
    ):
        alice.write(f".qmail-{number}", content)
        address = f"alice-{number}@{HOST}"
        assert deliver_unchecked(site, address).result == result, content
        assert sum(address.encode() in mail for mail in mail_in(alice.maildir)) == copies, content
    assert not (alice.path / "Gone").exists()


def test_a_file_means_the_same_however_it_was_saved(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    for content in (
        b"./Maildir/\r\n|exit 0\r\n",
        b"\xef\xbb\xbf./Maildir/\n|exit 0\n",
        b"./Maildir/\r|exit 0\r",
        b"|exit 0\r\n./Maildir/\r",
        "./Maildir/\N{NO-BREAK SPACE}\n|exit 0\n".encode(),
        b"# \xf0\xd2\xc9\n./Maildir/\n|test '\r' != ''\n",
    ):
        alice.write(".qmail", content)
        assert deliver(site, alice.address).text == "did_1+0+1/", content
    assert len(mail_in(alice.maildir)) == 6

    alice.write(".qmail", "./Maildir/\n".encode("utf-16"))
    assert "save_it_as_UTF-8" in deliver_unchecked(site, alice.address).text


def test_an_mbox_gets_from_lines_and_quoting(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    alice.write(".qmail", "./box\n")
    message = b"Subject: q\r\n\r\nFrom here\r\n>From there\r\nFromage\r\n"
    for sender in ('"odd name"@elsewhere.test', ""):
        assert deliver(site, alice.address, message, sender).text == "did_1+0+0/"

    def entry(word: str, path: str) -> str:
        return (
            rf"From {word} \w{{3}} \w{{3}} \d\d \d\d:\d\d:\d\d \d{{4}}\nReturn-Path: <{path}>\n"
            rf"Delivered-To: {alice.address}\n(.+\n)+\n>From here\n>>From there\nFromage\n\n"
        )

    box = alice.path / "box"
    expected = entry("odd-name@elsewhere.test", '"odd name"@elsewhere.test') + entry("MAILER-DAEMON", "")
    assert re.fullmatch(expected, box.read_text())
    assert box.stat().st_mode & 0o777 == 0o600


def test_a_locked_mbox_is_waited_for_and_holds_up_nobody_else(site: Site) -> None:
    alice, bob = assign_homes(site, "alice", "bob")
    alice.write(".qmail", "./Maildir/\n./box\n")
    box = alice.write("box", "")
    with box.open() as reader:
        fcntl.flock(reader, fcntl.LOCK_EX)
        waiting = site.send(alice.address)
        wait_for_mail(alice.maildir)
        assert deliver(site, bob.address).result == "success"
        assert box.read_text() == ""
    assert first_attempt(site, waiting).result == "success"
    assert box.read_text().endswith("Hello.\n\n")


def test_an_mbox_that_stays_locked_defers(stopped_site: Site) -> None:
    site = stopped_site
    site.control("timeoutlocal", "1")
    site.start()
    [alice] = assign_homes(site, "alice")
    alice.write(".qmail", "./box\n")
    with alice.write("box", "").open() as reader:
        fcntl.flock(reader, fcntl.LOCK_EX)
        attempt = deliver(site, alice.address)
        assert attempt.verdict == "deferral" and "locked" in attempt.text
        assert reader.read() == ""


def test_a_message_does_not_join_one_that_a_crash_cut_short(site: Site) -> None:
    home = site.add_user("alice").parent
    write_as_owner(home / ".qmail", "./Mailbox\n")
    write_as_owner(home / "Mailbox", "From a@b Sat Jan 02 07:21:45 2027\nSubject: cut\n\nin mid-li")
    deliver(site, f"alice@{DOMAIN}")
    with contextlib.closing(mailbox.mbox(home / "Mailbox")) as mbox:
        assert [message["Subject"] for message in mbox] == ["cut", "hello"]


def test_rcpt_defers_for_a_maildir_that_is_missing(site: Site) -> None:
    home = site.add_user("alice").parent
    write_as_owner(home / ".qmail-gone", "./Gone/\n")
    write_as_owner(home / ".qmail-made", "|maildirmake Made\n./Made/\n")
    assert [rcpt(site, f"alice-{name}@{DOMAIN}")[:3] for name in ("gone", "made")] == ["451", "250"]
