"""`nextmail adopt` and `--revert`: the mail in the queue."""

import os
import random
import signal
import subprocess
import time
from collections.abc import Iterator

import pytest

from harness.qmail import QMAIL, QMAILQ, QMAILS, SPLIT, QmailSite, put, records
from harness.site import HOST, SENDER, mail_in, wait_for_mail
from harness.system import wait_for
from harness.users import assign_homes

pytestmark = pytest.mark.root

BORN, DUE = int(time.time()) - 5000, int(time.time()) + 5000
REFUSAL = "<gone@virtual.test>:\nNo such user. (#5.1.1)\n\n"


@pytest.fixture
def old() -> Iterator[QmailSite]:
    with QmailSite() as site:
        site.control("virtualdomains", "virtual.test:bob-v")
        yield site
        print(site.log())


def iso(when: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(when))


def add_half_done(site: QmailSite) -> int:
    local = [f"Dalice@{HOST}", "Dbob-v-gone@virtual.test", "Tbob-v-box@virtual.test"]
    return site.add_routed(local, ["Tfar@far.test"], REFUSAL, born=BORN, due=DUE)


def test_birth_retry_time_and_each_recipients_state_are_kept(old: QmailSite) -> None:
    number = add_half_done(old)
    old.admin("adopt")
    [message] = old.queue()
    assert int(message["id"]) // 1_000_000 == BORN and message["sender"] == SENDER
    assert (message["born"], message["next_attempt"]) == (iso(BORN), iso(DUE))
    assert [(one["address"], one["state"]) for one in message["recipients"]] == [
        (f"alice@{HOST}", "delivered"),
        ("gone@virtual.test", "failed"),
        ("box@virtual.test", "waiting"),
        ("far@far.test", "waiting"),
    ]
    assert old.admin("queue", "show", "--raw", str(message["id"])).encode() == old.content(number)
    assert not old.old_files()


def test_old_mail_is_delivered_and_bounced_once(old: QmailSite) -> None:
    alice, bob, carol = assign_homes(old, "alice", "bob", "carol")
    bob.write(".qmail-v-box", "./Maildir/\n")
    old.add_routed([f"D{alice.address}", "Tbob-v-box@virtual.test"])
    old.add_routed(bounce=REFUSAL, sender=carol.address)
    # qmail-send died while it routed this one, so only todo/ counts.
    unrouted = old.add_unrouted("box@virtual.test")
    put(old.part("info", unrouted), records("F"), QMAILS, 0o600)
    put(old.part("local", unrouted), records(f"T{alice.address}"), QMAILS, 0o600)
    old.supervise_sending()
    old.admin("adopt")
    assert all(b"Delivered-To: bob-v-box@virtual.test\n" in one for one in wait_for_mail(bob.maildir, 2))
    assert REFUSAL.encode() in wait_for_mail(carol.maildir)[0]
    old.wait_for_empty_queue()
    assert [len(mail_in(home.maildir)) for home in (alice, bob, carol)] == [0, 2, 1]


def test_a_split_todo_and_supplementary_channels_are_read() -> None:
    with QmailSite(big_todo=True) as site:
        site.add_unrouted("a@far.test")
        number = site.add_routed()
        put(site.root / "queue/suppl0", None, QMAILS, 0o700)
        directory = put(site.root / f"queue/suppl0/{number % SPLIT}", None, QMAILS, 0o700)
        put(directory / str(number), records("Tb@far.test"), QMAILS, 0o600)
        site.admin("adopt")
        assert sorted(one["recipients"][0]["address"] for one in site.queue()) == ["a@far.test", "b@far.test"]
        assert not site.old_files() and not os.listdir(directory)


def test_messages_that_lead_to_one_id_both_arrive(old: QmailSite) -> None:
    for number in (4242, 1_004_242):
        old.add_routed(remote=[f"T{number}@far.test"], born=BORN, number=number)
    old.admin("adopt")
    assert len(old.queue()) == 2 and not old.old_files()


def test_a_damaged_entry_is_named_and_left_until_it_is_mended(old: QmailSite) -> None:
    sound, cut, hollow = (old.add_routed(remote=["Ta@far.test"]) for _ in range(3))
    old.part("remote", cut).write_bytes(b"Ta@far.te")
    old.part("mess", hollow).unlink()
    before = {path for path in old.old_files() if path.name != str(sound)}
    done = old.command("adopt")
    assert done.returncode == 0 and len(old.queue()) == 1 and set(old.old_files()) == before
    assert f"{cut}: its last record is cut short" in done.stderr and f"{hollow} is damaged" in done.stderr
    for command in (["check"], ["adopt", "--commit"]):
        refused = old.command(*command)
        assert refused.returncode == 1 and f"queue/info/{cut % SPLIT}/{cut}" in refused.stderr

    old.part("remote", cut).write_bytes(records("Ta@far.test"))
    put(old.part("mess", hollow), old.content(hollow), QMAILQ, 0o644)
    old.admin("adopt")
    old.admin("check")
    assert len(old.queue()) == 3


def test_it_waits_for_a_qmail_queue_that_is_still_running(old: QmailSite) -> None:
    writer = old.launch(old.program("qmail-queue"))
    adopt = old.launch(*old.command_line("adopt"))
    old.wait_for_log(rf"^Waiting for .* qmail-queue \(pid {writer.pid}\)")
    assert "changing hands" in old.command("check").stderr
    old.add_unrouted("late@far.test")
    writer.terminate()
    assert adopt.wait(60) == 0 and len(old.queue()) == 1


def test_revert_writes_real_entries(old: QmailSite) -> None:
    first = add_half_done(old)
    old.admin("adopt")
    old.admin("adopt", "--revert")
    [number] = {int(path.name) for path in old.old_files()}
    assert old.part("mess", number).stat().st_ino == number and len(old.old_files()) == 5
    for name, content, uid, mode, when in [
        ("mess", old.content(first), QMAILQ, 0o644, None),
        ("info", records(f"F{SENDER}"), QMAILS, 0o600, BORN),
        (
            "local",
            records(f"Dalice@{HOST}", "Dbob-v-gone@virtual.test", "Tbob-v-box@virtual.test"),
            QMAILS,
            0o600,
            DUE,
        ),
        ("remote", records("Tfar@far.test"), QMAILS, 0o600, DUE),
        ("bounce", REFUSAL.encode(), QMAILS, 0o600, None),
    ]:
        path = old.part(name, number)
        found = path.stat()
        assert (path.read_bytes(), found.st_uid, found.st_gid, found.st_mode & 0o7777) == (
            content,
            uid,
            QMAIL,
            mode,
        )
        assert when in (None, found.st_mtime)


def test_revert_routes_new_mail_keeps_holds_and_drops_what_was_deleted(old: QmailSite) -> None:
    old.add_unrouted("box@virtual.test")
    old.add_unrouted("x@deleted.test")
    old.admin("adopt")
    old.admin("queue", "hold", "--domain", "virtual.test")
    old.admin("queue", "delete", "--domain", "deleted.test")
    assert "1 were held" in old.admin("adopt", "--revert")
    [number] = {int(path.name) for path in old.old_files()}
    assert old.part("local", number).read_bytes() == records("Tbob-v-box@virtual.test")
    assert old.part("local", number).stat().st_mtime > time.time() + 9 * 365 * 86_400
    old.admin("adopt")
    assert [message["state"] for message in old.queue()] == ["held"]


def test_revert_after_a_crash_takes_mail_from_the_journal(old: QmailSite) -> None:
    old.control("concurrencyremote", "0")
    old.supervise_sending()
    old.admin("adopt")
    old.wait_for_log("^status: ")
    subprocess.run([old.program("sendmail"), "a@far.test"], input=b"Subject: safe\n\n", check=True)
    old.kill()
    # A power cut can take the file, unless the journal has been wiped since.
    if b"Subject: safe" in (old.root / "queue/journal").read_bytes():
        next(old.root.glob("queue/new/*")).unlink()
    old.admin("adopt", "--revert")
    [message] = old.root.glob("queue/mess/*/*")
    assert b"Subject: safe" in message.read_bytes() and not (old.root / "queue/journal").exists()


def test_killed_again_and_again_it_loses_and_doubles_nothing(old: QmailSite) -> None:
    numbers = [add_half_done(old) for _ in range(130)] + [old.add_unrouted("a@far.test") for _ in range(20)]

    def wait_for_handover(process: subprocess.Popen[bytes]) -> None:
        wait_for(lambda: (old.root / "run/changing-hands").exists() or process.poll() is not None, "the mark")

    def struggle(*option: str) -> None:
        for _ in range(12):
            process = subprocess.Popen(old.command_line("adopt", *option), process_group=0)
            wait_for_handover(process)
            time.sleep(random.uniform(0, 0.4))
            if process.poll() is not None:
                assert process.returncode == 0
                return
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            if not (old.root / "adoption.json").exists():
                return
        old.admin("adopt", *option)

    struggle()
    assert sorted(len(message["recipients"]) for message in old.queue()) == [1] * 20 + [4] * 130
    struggle("--revert")
    waiting = [int(path.name) for path in old.root.glob("queue/info/*/*")]
    assert sorted(old.part("mess", one).read_bytes() for one in waiting) == sorted(map(old.content, numbers))
    assert [path.read_text() for path in old.root.glob("queue/bounce/*")] == [REFUSAL] * 130


def test_an_entry_that_has_lost_its_recipients_or_its_sender_is_damaged(old: QmailSite) -> None:
    emptied, orphan = (old.add_routed(remote=["Ta@far.test"]) for _ in range(2))
    finished = old.add_routed(remote=["Da@far.test"])
    old.part("remote", emptied).write_bytes(b"")
    for number in (orphan, finished):
        old.part("info", number).unlink()
    before, done = set(old.old_files()), old.command("adopt")
    assert "queue: 0." in done.stdout and f"{finished} is damaged" not in done.stderr
    assert f"{emptied}: it is empty" in done.stderr and f"{orphan} is missing" in done.stderr
    assert f"queue/remote/{orphan % SPLIT}/{orphan}" in old.command("check").stderr
    assert "still has messages (2," in old.command("adopt", "--commit").stderr
    assert set(old.old_files()) == before
