"""The programs that .qmail lines call, procmail and maildrop among them, and the Maildir tools."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import tty
from pathlib import Path

import pytest

from harness.attempts import deliver
from harness.commands import run, with_mounts
from harness.site import DOMAIN, HOST, SENDER, Site, mail_in, wait_for_mail
from harness.system import wait_for
from harness.users import Home, assign_homes, make_maildir

LINES = {"UFLINE": "U\n", "RPLINE": "R\n", "DTLINE": "D\n"}
LUNCH, WORK = b"Subject: lunch\r\n\r\nNoon.\r\n", b"Subject: work\r\n\r\nNine.\r\n"

FILTERS = {
    "procmail": (
        "|preline procmail -m ./rules\n",
        "DEFAULT=./Maildir/\n:0\n* ^Subject: lunch\n./Maildir/.Food/\n",
    ),
    "maildrop": (
        "|preline -f maildrop ./rules\n",
        'if (/^Subject: lunch/)\n  to "./Maildir/.Food/"\nto "./Maildir/"\n',
    ),
}


@pytest.mark.parametrize("name", FILTERS)
def test_a_filter_sorts_mail_from_a_qmail_file(stopped_site: Site, name: str) -> None:
    site = stopped_site
    [alice] = assign_homes(site, "alice")
    food = make_maildir(alice.maildir / ".Food")
    line, rules = FILTERS[name]
    alice.write(".qmail", line)
    alice.write("rules", rules.replace("./", f"{alice.path}/"))
    if os.geteuid() == 0:
        # Both look up their own UID.
        passwd = site.scratch / "passwd"
        passwd.write_text(f"root:x:0:0::/:/bin/sh\nalice:x:{alice.uid}:{alice.gid}::{alice.path}:/bin/sh\n")
        passwd.chmod(0o644)
        command = with_mounts({"/etc/passwd": str(passwd)}, *site.command_line("run"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(site, "command_line", lambda *_: command)
            site.start()
    else:
        site.start()
    for message, folder in [(LUNCH, food), (WORK, alice.maildir)]:
        attempt = deliver(site, alice.address, message)
        assert attempt.result == "success", attempt
        [mail] = mail_in(folder)
        assert mail.startswith(f"Return-Path: <{SENDER}>\nDelivered-To: {alice.address}\n".encode())
        assert message.replace(b"\r", b"") in mail


def test_forward_and_condredirect(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    bob, carol = site.add_user("bob"), site.add_user("carol")
    alice.write(".qmail-list", f"|condredirect bob@{DOMAIN} grep -q lunch\n|forward carol@{DOMAIN}\n")
    alice.write(".qmail-list-owner", "#\n")
    address = f"alice-list@{HOST}"
    for message, inbox, sender in [(LUNCH, bob, SENDER), (WORK, carol, f"alice-list-owner@{HOST}")]:
        assert deliver(site, address, message).result == "success"
        [mail] = wait_for_mail(inbox)
        assert mail.startswith(f"Return-Path: <{sender}>\n".encode())
        assert f"Delivered-To: {address}\n".encode() in mail
        assert mail.endswith(message.replace(b"\r", b""))
    site.wait_for_empty_queue()
    assert [len(mail_in(inbox)) for inbox in (bob, carol)] == [1, 1]


def test_bouncesaying_and_except(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    alice.write(".qmail", "|bouncesaying 'Only lunch.' except grep -q lunch\n./Maildir/\n")
    assert deliver(site, alice.address, WORK)[2:] == ("failure", "Only_lunch./")
    assert deliver(site, alice.address, LUNCH).result == "success"
    assert len(mail_in(alice.maildir)) == 1


def test_qreceipt_answers_only_when_asked_about_its_address(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    bob, me = site.add_user("bob"), alice.address
    alice.write(".qmail", f"|qreceipt {me}\n")
    lists = [
        me,
        f"x@y,\r\n Al <{me}>",
        f'all: "alice" (a) @{HOST};',
        f"x{me}",
        f"({me}) x@y",
        f'"{me}" <x@y>',
    ]
    for number, addresses in enumerate(lists):
        header = f"Notice-Requested-Upon-Delivery-To: {addresses}\r\nMessage-ID: <{number}@x>\r\n\r\n"
        for sender in (f"bob@{DOMAIN}", ""):
            assert deliver(site, me, header.encode(), sender).result == "success"
    site.wait_for_empty_queue()
    assert sorted(mail.splitlines()[-1] for mail in mail_in(bob)) == [
        b"Your Message-ID: <%d@x>" % number for number in range(3)
    ]
    assert all(mail.startswith(b"Return-Path: <>\n") for mail in mail_in(bob))


def test_what_each_helper_makes_of_its_program(stopped_site: Site) -> None:
    bare = stopped_site.scratch / "script"
    bare.write_text("exit 0\n")
    bare.chmod(0o755)
    helpers = [["except"], ["bouncesaying", "No."], ["preline"]]
    for command, expected in [
        ([str(bare)], [100, 100, 0]),
        (["sh", "-c", "exit 75"], [0, 0, 75]),
        (["sh", "-c", "exit 111"], [111, 111, 111]),
        (["sh", "-c", "kill -9 $$"], [111, 111, 111]),
        (["/nonexistent"], [0, 0, 100]),
    ]:
        # More than a pipe holds, and none of these reads it.
        done = [run(stopped_site, *helper, *command, stdin=b"x" * 500_000, **LINES) for helper in helpers]
        assert [one.returncode for one in done] == expected, command


def test_preline_options_and_bad_usage(stopped_site: Site) -> None:
    for options, head in [("--", b"U\nR\nD\n"), ("-f", b"R\nD\n"), ("-rd", b"U\n"), ("-frF", b"U\nD\n")]:
        assert run(stopped_site, "preline", options, "cat", "-u", stdin=b"m", **LINES).stdout == head + b"m"
    for words in (["forward"], ["forward", "a@b"], ["condredirect", "a@b"], ["except"], ["preline", "cat"]):
        done = run(stopped_site, *words)
        assert done.returncode == 100 and done.stderr, words


def test_maildirmake(stopped_site: Site) -> None:
    path = stopped_site.scratch / "Maildir"
    assert [run(stopped_site, "maildirmake", "Maildir").returncode for _ in range(2)] == [0, 111]
    assert {(path / part).stat().st_mode & 0o777 for part in (".", "tmp", "new", "cur")} == {0o700}
    assert run(stopped_site, "maildirmake", "no/parent").returncode == 111


def test_maildir2mbox_moves_all_or_nothing(stopped_site: Site) -> None:
    home = Home(stopped_site, "alice")
    box = home.write("box", "old\n\n")
    files = {"cur/b": "Return-Path: <a b@c>\n\nFrom me\n", "new/a": "no end", "tmp/c": "", "new/.d": ""}
    for second, (name, content) in enumerate(files.items()):
        os.utime(home.write(f"Maildir/{name}", content), (second, second))
    paths = {"MAILDIR": str(home.maildir), "MAIL": str(box)}
    for draft in (box, home.path / "no/draft"):
        assert run(stopped_site, "maildir2mbox", **paths, MAILTMP=str(draft)).returncode == 111
        assert box.read_text() == "old\n\n"
    assert run(stopped_site, "maildir2mbox", **paths, MAILTMP=f"{box}.tmp").returncode == 0
    assert box.read_text() == (
        "old\n\nFrom a-b@c Thu Jan 01 00:00:00 1970\nReturn-Path: <a b@c>\n\n>From me\n\n"
        "From XXX Thu Jan 01 00:00:01 1970\nno end\n\n"
    )
    assert [path.name for path in home.maildir.glob("*/*")] == [".d"]


def test_a_delivery_that_waits_for_an_mbox_follows_its_replacement(stopped_site: Site) -> None:
    home = Home(stopped_site, "alice")
    box = home.write("box", "")
    command = [stopped_site.program("qmail-local"), "a", str(home.path), "a", "", "", HOST, SENDER, "./box"]
    with box.open() as held, home.write("message", "Subject: late\n").open() as message:
        fcntl.flock(held, fcntl.LOCK_EX)
        delivery = subprocess.Popen(command, stdin=message)
        descriptors = Path(f"/proc/{delivery.pid}/fd")
        wait_for(lambda: str(box) in map(os.path.realpath, descriptors.iterdir()), "the mbox to be opened")
        home.write("draft", "").replace(box)
    assert delivery.wait(60) == 0 and "Subject: late" in box.read_text()


@pytest.mark.root
@pytest.mark.parametrize(
    ("user", "mode", "is_told"), [("al", 0o700, True), ("al", 0o600, False), ("bo", 0o700, False)]
)
def test_qbiff_writes_only_to_its_users_willing_terminal(
    stopped_site: Site, user: str, mode: int, is_told: bool
) -> None:
    screen, terminal = pty.openpty()
    tty.setraw(terminal)
    os.fchmod(terminal, mode)
    devices, state = stopped_site.scratch / "dev", stopped_site.scratch / "run"
    devices.mkdir()
    state.mkdir()
    (devices / "tty7").touch()
    # A record of glibc's utmp, of type USER_PROCESS.
    (state / "utmp").write_bytes(
        struct.pack("hi32s4s32s", 7, 1, b"tty7", b"7", user.encode()).ljust(384, b"\0")
    )
    mounts = {str(devices / "tty7"): os.ttyname(terminal), "/dev": str(devices), "/var/run": str(state)}
    subprocess.run(
        with_mounts(mounts, stopped_site.program("qbiff")),
        input=b"To: x\nSubject: hi \x1b[2J\n\nNoon.\n",
        env={**os.environ, "USER": "al", "LOCAL": "al-x", "SENDER": "s\x07@y"},
        check=True,
    )
    os.write(terminal, b"END")
    shown = b""
    while not shown.endswith(b"END") and select.select([screen], [], [], 30)[0]:
        shown += os.read(screen, 1000)
    os.close(screen)
    os.close(terminal)
    assert shown == b"\r\n\x07*** TO <al-x> FROM <s_@y>\r\n    hi /[2J//Noon./\r\n" * is_told + b"END"
