"""`|command` lines: what a program is given, what its exit means, and how it is contained."""

import os
import re
import signal
from pathlib import Path

from harness.attempts import deliver, first_attempt
from harness.site import HOST, SENDER, Site, mail_in, wait_for_mail
from harness.system import IS_ROOT, wait_for
from harness.users import assign_homes

# It also ends with the test, which removes the home.
AWAIT_RELEASE = "while [ -e .qmail ] && [ ! -e release ]; do sleep 0.05; done"


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    except OSError:
        return False


def test_exit_codes_decide_the_result(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    alice.write(".qmail-default", "|exit $DEFAULT\n./Maildir/\n")
    expected = {
        **dict.fromkeys((0, 99), "success"),
        **dict.fromkeys((100, 64, 65, 70, 76, 77, 78, 112), "failure"),
        **dict.fromkeys((111, 1, 67, 69, 71, 75, 127, 255), "deferral"),
    }
    assert {code: deliver(site, f"alice-{code}@{HOST}").result for code in expected} == expected
    [mail] = mail_in(alice.maildir)
    assert b"Delivered-To: alice-0@" in mail

    alice.write(".qmail", "|kill -9 $$\n")
    assert deliver(site, alice.address).result == "deferral 4.3.0"


def test_output_becomes_the_log_and_the_bounce(site: Site) -> None:
    alice, bob = assign_homes(site, "alice", "bob")
    alice.write(".qmail", "|echo go away\n|echo really >&2; exit 100\n")
    assert deliver(site, alice.address, sender=bob.address).text == "go_away/really/"
    assert b"go away\nreally\n" in wait_for_mail(bob.maildir)[0]


def test_a_program_gets_qmails_variables_and_none_of_the_admins(stopped_site: Site) -> None:
    site, host = stopped_site, "a.b.c.Example.org"
    site.control("locals", host, "short.test")
    site.start()
    [alice] = assign_homes(site, "alice")
    alice.write(".qmail-one-default", "|env -0 >seen\n")

    def variables(address: str) -> dict[str, str]:
        assert deliver(site, address).result == "success"
        return dict(line.split("=", 1) for line in (alice.path / "seen").read_text().split("\0")[:-1])

    local = "Alice-One-two-Three-four-five"
    seen = variables(f"{local}@{host}")
    assert re.fullmatch(rf"From {SENDER} \w{{3}} \w{{3}} \d\d [\d:]{{8}} \d{{4}}\n", seen.pop("UFLINE"))
    assert seen.pop("PATH").startswith(f"{site.root}/bin:")
    from_elsewhere = {"PWD", "SHLVL", "_", "TZ", "LANG", "NEXTMAIL_ROOT"}
    assert {name: value for name, value in seen.items() if name not in from_elsewhere} == {
        "USER": "alice",
        "HOME": str(alice.path),
        "SENDER": SENDER,
        "NEWSENDER": SENDER,
        "RECIPIENT": f"{local}@{host}",
        "LOCAL": local,
        "HOST": host,
        "HOST2": "a.b.c.Example",
        "HOST3": "a.b.c",
        "HOST4": "a.b",
        "EXT": "One-two-Three-four-five",
        "EXT2": "two-Three-four-five",
        "EXT3": "Three-four-five",
        "EXT4": "four-five",
        "DEFAULT": "two-Three-four-five",
        "DTLINE": f"Delivered-To: {local}@{host}\n",
        "RPLINE": f"Return-Path: <{SENDER}>\n",
    }
    seen = variables('"alice-one-$(touch ran)"@short.test')
    assert [seen[name] for name in ("HOST2", "HOST4", "EXT2", "EXT3")] == ["short"] * 2 + ["$(touch ran)", ""]
    assert not (alice.path / "ran").exists()


def test_a_program_runs_as_the_owner_with_nothing_inherited(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    alice.write(".qmail", "|exec cat /proc/self/status >status\n|exec ls /proc/self/fd\n|pwd >directory\n")
    # The fourth is the listing itself.
    assert deliver(site, alice.address).text == "0/1/2/3/did_0+0+3/"
    status = dict(re.findall(r"(\w+):\s*(.*)", (alice.path / "status").read_text()))
    assert set(status["Uid"].split()) == {str(alice.uid)}
    assert not IS_ROOT or set(status["Gid"].split() + status["Groups"].split()) == {str(alice.gid)}
    assert (status["Umask"], int(status["SigBlk"], 16)) == ("0077", 0)
    assert not int(status["SigIgn"], 16) & (1 << signal.SIGPIPE - 1)
    assert (alice.path / "directory").read_text() == f"{alice.path}\n"


def test_each_program_reads_a_seekable_copy_of_its_own(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    lines = [
        "|stat -L -c '%F %h %u %a' /dev/stdin >kind; cat >first; echo spoilt >/dev/stdin",
        f"|exec 3<&0; ({AWAIT_RELEASE}; cat <&3 >late; touch finished) &",
        "|touch release; until [ -e finished ]; do sleep 0.05; done; cat >second",
        "./Maildir/",
    ]
    alice.write(".qmail", "\n".join(lines))
    message = b"Subject: big\r\n\r\n" + b"0123456789\r\n" * 50_000
    assert deliver(site, alice.address, message).text == "did_1+0+3/"
    bare = mail_in(alice.maildir)[0].split(b"\n", 2)[2]
    assert bare.endswith(message.replace(b"\r", b""))
    assert [(alice.path / name).read_bytes() == bare for name in ("first", "late", "second")] == [True] * 3
    assert (alice.path / "kind").read_text() == f"regular file 0 {alice.uid} 600\n"


def test_a_program_out_of_time_is_killed_with_its_children(stopped_site: Site) -> None:
    site = stopped_site
    site.control("timeoutlocal", "2")
    site.start()
    alice, bob = assign_homes(site, "alice", "bob")
    alice.write(".qmail", "|trap '' TERM; sleep 100 & echo $$ $! >pids; wait\n./Maildir/\n")
    bob.write(".qmail", "|yes\n")
    for message_id in [site.send(alice.address), site.send(bob.address)]:
        attempt = first_attempt(site, message_id)
        assert attempt.result == "deferral 4.3.0" and "ran_out_of_time" in attempt.text
    pids = [int(pid) for pid in (alice.path / "pids").read_text().split()]
    wait_for(lambda: not any(map(is_running, pids)), "the program and its child to end")
    assert not mail_in(alice.maildir)


def test_a_flood_of_output_is_cut_in_the_middle(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    alice.write(".qmail", "|echo start; yes | head -c 5000000; echo end; exit 111\n")
    text = deliver(site, alice.address).text
    assert text.startswith("start/y/") and text.endswith("y/end/") and len(text) < 3100


def test_a_background_child_is_not_waited_for(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    alice.write(".qmail", "|sleep 100 & echo $! >pid\n")
    assert deliver(site, alice.address).text == "did_0+0+1/"
    child = int((alice.path / "pid").read_text())
    assert is_running(child)
    os.kill(child, signal.SIGKILL)


def test_hung_programs_delay_no_other_mailbox(stopped_site: Site) -> None:
    site = stopped_site
    site.control("concurrencylocal", "4")
    site.start()
    alice, bob = assign_homes(site, "alice", "bob")
    alice.write(".qmail", f"|touch began; {AWAIT_RELEASE}\n./Maildir/\n")
    bob.write(".qmail", "|true\n./Maildir/\n")
    for _ in range(10):
        site.send(alice.address)
    wait_for((alice.path / "began").exists, "the program")
    assert deliver(site, bob.address).result == "success"
    assert not mail_in(alice.maildir)
    alice.write("release", "")
    assert len(wait_for_mail(alice.maildir, 10)) == 10
