"""The Maildir++ quota, at RCPT and at delivery."""

import os
import smtplib
import time
from pathlib import Path

import pytest

from harness.attempts import deliver, deliver_unchecked, rcpt
from harness.site import DOMAIN, MESSAGE, SENDER, Site, mail_in, write_as_owner
from harness.users import assign_homes, make_maildir

ALICE = f"alice@{DOMAIN}"
FULL = "552 5.2.2"


def message_of(kilobytes: int) -> bytes:
    return MESSAGE + (b"x" * 99 + b"\r\n") * (10 * kilobytes)


def recorded_usage(maildir: Path) -> tuple[int, int]:
    changes = [line.split() for line in (maildir / "maildirsize").read_text().splitlines()[1:]]
    return sum(int(size) for size, _ in changes), sum(int(count) for _, count in changes)


def test_a_message_too_large_is_refused_as_early_as_its_size_is_known(site: Site) -> None:
    inbox = site.add_user("alice", "--quota", "20K")
    assert rcpt(site, ALICE, "SIZE=30000") == FULL
    assert rcpt(site, ALICE, "SIZE=10000").startswith("250")
    with site.smtp() as client, pytest.raises(smtplib.SMTPDataError, match=r"552.*5\.2\.2"):
        client.helo()
        client.sendmail(SENDER, ALICE, message_of(30))
    assert deliver_unchecked(site, ALICE, message_of(30)).result == "failure 5.2.2"
    assert deliver(site, ALICE, message_of(10)).result == "success"
    assert rcpt(site, ALICE, "SIZE=12000") == FULL
    assert recorded_usage(inbox) == (len(mail_in(inbox)[0]), 1)
    assert not os.listdir(inbox / "tmp")


def test_a_new_quota_shows_at_once(site: Site) -> None:
    inbox = site.add_user("alice")
    deliver(site, ALICE)
    for quota, is_full in [("1C", True), ("2C", False), ("100B", True), ("none", False)]:
        site.admin("user", "quota", ALICE, quota)
        assert (rcpt(site, ALICE) == FULL) == is_full, quota
    assert not (inbox / "maildirsize").exists()


@pytest.mark.parametrize(("quota", "used", "wanted"), [("20K", 15, 10), ("300K", 200, 200)])
def test_mail_deleted_behind_the_ledgers_back_makes_room(
    site: Site, quota: str, used: int, wanted: int
) -> None:
    inbox = site.add_user("alice", "--quota", quota)
    deliver(site, ALICE, message_of(used))
    assert rcpt(site, ALICE, f"SIZE={wanted}000") == FULL
    # File times move in ticks.
    time.sleep(0.05)
    next((inbox / "new").iterdir()).unlink()
    assert rcpt(site, ALICE, f"SIZE={wanted}000").startswith("250")


def test_folders_count_and_trash_is_no_way_round(site: Site) -> None:
    inbox = site.add_user("alice", "--quota", "2C")
    lists, trash = make_maildir(inbox / ".Lists"), make_maildir(inbox / ".Trash")
    write_as_owner(trash / "cur/1.old:2,S", "old")
    for folder in ("lists", "trash"):
        assert deliver(site, f"alice+{folder}@{DOMAIN}").result == "success"
    assert [len(mail_in(folder)) for folder in (inbox, lists, trash)] == [1, 1, 0]
    assert {rcpt(site, f"alice{end}@{DOMAIN}") for end in ("", "+lists", "+trash")} == {FULL}


def test_a_domains_file_that_names_the_maildir_keeps_to_its_quota(site: Site) -> None:
    inbox = site.add_user("alice", "--quota", "1C")
    write_as_owner(inbox.parent.parent / ".qmail-sales", "./alice/Maildir/\n")
    assert deliver(site, f"sales@{DOMAIN}").result == "success"
    assert rcpt(site, f"sales@{DOMAIN}") == FULL


def test_a_classic_users_limit_is_in_maildirsize_which_is_mended(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    for changes in ("", "-500 -3\n", "nonsense\n", "0 0\n" * 2000, "900000 1\n900000 1\n"):
        write_as_owner(alice.maildir / "maildirsize", f"1000000S,5C\n{changes}")
        assert deliver(site, alice.address).result == "success"
        stored = mail_in(alice.maildir)
        assert recorded_usage(alice.maildir) == (sum(map(len, stored)), len(stored))
    assert rcpt(site, alice.address) == FULL


def test_parallel_deliveries_cannot_overfill_a_mailbox(site: Site) -> None:
    inbox = site.add_user("alice", "--quota", "25C")
    site.send([ALICE] * 60)
    site.wait_for_log(r"failure: The_mailbox_is_full", 35)
    site.wait_for_log(r"success: did_1\+0\+0", 25)
    assert len(mail_in(inbox)) == 25
