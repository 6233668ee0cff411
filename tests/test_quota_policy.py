"""Whose word sets a quota: maildirsize, the directory, or nobody's."""

import signal

from harness.attempts import deliver, rcpt
from harness.site import DOMAIN, Site, write_as_owner
from harness.system import wait_for
from harness.users import assign_homes

BOB = f"bob@{DOMAIN}"
FULL = "552 5.2.2"


def test_maildirquota_frees_classic_users_but_not_accounts(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    site.add_user("bob", "--quota", "1C")
    alice.write("Maildir/maildirsize", "1C\n0 0\n")
    for address in (alice.address, BOB):
        assert deliver(site, address).result == "success"
    wait_for(lambda: rcpt(site, alice.address) == FULL, "a full mailbox")
    ledger = (alice.maildir / "maildirsize").read_text()

    site.control("maildirquota", "0")
    site.signal(signal.SIGHUP)
    wait_for(lambda: rcpt(site, alice.address).startswith("250"), "the new policy")
    assert deliver(site, alice.address).result == "success"
    assert (alice.maildir / "maildirsize").read_text() == ledger
    wait_for(lambda: rcpt(site, BOB) == FULL, "a full account")


def test_a_lifted_limit_that_is_written_back_has_no_force(site: Site) -> None:
    inbox = site.add_user("bob", "--quota", "1C")
    deliver(site, BOB)
    stale = (inbox / "maildirsize").read_text()
    site.admin("user", "quota", BOB, "none")
    for _ in ("by the account's own rules", "by the domain's file for it"):
        write_as_owner(inbox / "maildirsize", stale)
        assert deliver(site, BOB).result == "success"
        assert not (inbox / "maildirsize").exists()
        write_as_owner(inbox.parent.parent / ".qmail-bob", "./bob/Maildir/\n")
