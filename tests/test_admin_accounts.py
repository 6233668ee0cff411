"""`nextmail user` and `nextmail domain`."""

import contextlib
import json
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.attempts import deliver
from harness.site import DOMAIN, HOST, PASSWORD_HASH, Site, write_as_owner

ALICE = f"alice@{DOMAIN}"
WITH_HASH = ("--password-hash", PASSWORD_HASH)


def stored_hash(site: Site, name: str) -> str:
    with contextlib.closing(sqlite3.connect(site.root / "directory/directory.sqlite")) as database:
        return database.execute("SELECT password_hash FROM accounts WHERE name = ?", [name]).fetchone()[0]


def test_accounts_are_listed_with_their_facts(stopped_site: Site) -> None:
    site = stopped_site
    site.admin("domain", "add", "例子.test")
    maildir = site.add_user("Alice@例子.TEST", "--quota", "2G,500C")
    assert sorted(set(os.listdir(maildir)) - {"maildirsize"}) == ["cur", "new", "tmp"]
    assert site.admin("domain", "list").split() == [DOMAIN, "例子.test"]
    assert site.admin("user", "list").split() == [
        f"postmaster@{DOMAIN}",
        "alice@例子.test",
        "postmaster@例子.test",
    ]
    assert json.loads(site.admin("user", "list", "例子.test", "--json").splitlines()[0]) == {
        "address": "alice@例子.test",
        "maildir": str(maildir),
        "quota_bytes": 2 << 30,
        "quota_messages": 500,
        "has_password": True,
    }


def test_passwords_are_stored_only_as_hashes(stopped_site: Site) -> None:
    site = stopped_site
    site.admin("user", "add", ALICE, "--password-stdin", stdin="correct horse\n")
    assert stored_hash(site, "alice").startswith("$argon2id$")
    assert not any(b"correct horse" in path.read_bytes() for path in (site.root / "directory").iterdir())
    site.admin("user", "passwd", ALICE, *WITH_HASH)
    assert stored_hash(site, "alice") == PASSWORD_HASH
    assert stored_hash(site, "postmaster") is None
    site.add_user("postmaster")
    assert stored_hash(site, "postmaster") == PASSWORD_HASH


def test_bad_input_is_explained_and_changes_nothing(stopped_site: Site) -> None:
    site = stopped_site
    site.add_user("alice")
    before = sorted((site.root / "domains").rglob("*")), site.admin("user", "list", "--json")
    bad_names = ("", "..", "../x", "a/b", ".qmail", "a b", "a\nb", "a..b")
    for words, cause in [
        *((("user", "add", f"{name}@{DOMAIN}", *WITH_HASH), "cannot be a user's name") for name in bad_names),
        (("user", "add", f"{'x' * 65}@{DOMAIN}", *WITH_HASH), "may have 64 bytes"),
        (("user", "add", "bob", *WITH_HASH), "is not USER@DOMAIN"),
        (("user", "add", "bob@new.test", *WITH_HASH), "nextmail domain add new.test"),
        (("user", "add", ALICE.upper(), *WITH_HASH, "--quota", "1C"), "exists already"),
        (("user", "add", f"bob@{DOMAIN}"), "--password-stdin"),
        (("user", "add", f"bob@{DOMAIN}", "--password-stdin"), "password is empty"),
        (("user", "add", f"bob@{DOMAIN}", "--password-hash", "secret"), "not a password hash"),
        (("user", "quota", ALICE, "1.5G"), "whole number"),
        (("user", "quota", ALICE, "500"), "whole number with K"),
        (("user", "maildir", f"bob@{DOMAIN}"), "there is no account"),
        (("user", "delete", f"postmaster@{DOMAIN}"), "needs a postmaster"),
        (("user", "list", "new.test"), "there is no domain"),
        *((("domain", "add", name), "not a domain name") for name in ("", "..", "../x", "a b", "a@b.test")),
        (("domain", "add", DOMAIN.upper()), "exists already"),
        (("domain", "add", "new.test", "--owner", "root"), "cannot own mail"),
        (("domain", "add", "new.test", "--owner", "x:y"), "nor UID:GID"),
        (("domain", "delete", DOMAIN), "--force"),
        (("domain", "delete", "new.test"), "there is no domain"),
        (("check", "--root", str(site.scratch)), "no installation at"),
    ]:
        done = site.command(*words)
        assert done.returncode and cause in done.stderr and not done.stdout, words
    assert (sorted((site.root / "domains").rglob("*")), site.admin("user", "list", "--json")) == before


def test_deleting_moves_mail_aside(stopped_site: Site) -> None:
    site = stopped_site
    for words, inside in [
        (("user", "delete", ALICE), ""),
        (("domain", "delete", DOMAIN, "--force"), "alice"),
    ]:
        maildir = site.add_user("alice")
        write_as_owner(maildir / "new/1", "kept")
        aside = Path(site.admin(*words).split()[-1])
        assert (aside / inside / "Maildir/new/1").read_text() == "kept" and not maildir.exists()
    assert site.admin("user", "list") == ""


def test_accounts_can_be_added_in_parallel(stopped_site: Site) -> None:
    def add(number: int) -> int:
        return stopped_site.command("user", "add", f"u{number // 2}@{DOMAIN}", *WITH_HASH).returncode

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(add, range(16))) == [0] * 8 + [1] * 8
    assert len(stopped_site.admin("user", "list").split()) == 9


def test_a_domain_that_control_files_claim_gets_a_warning(stopped_site: Site) -> None:
    done = stopped_site.command("domain", "add", HOST)
    assert done.returncode == 0 and "its accounts get no mail" in done.stderr


@pytest.mark.root
def test_a_domain_can_have_an_owner_of_its_own(site: Site) -> None:
    site.admin("domain", "add", "own.test", "--owner", "62000:62001")
    maildir = site.add_user("alice@own.test")
    assert deliver(site, "alice@own.test").result == "success"
    home = maildir.parent.parent
    assert {(path.stat().st_uid, path.stat().st_gid) for path in [home, *home.rglob("*")]} == {(62000, 62001)}


def test_a_name_may_have_combining_marks(stopped_site: Site) -> None:
    assert stopped_site.add_user("हिन्दी").parent.name == "हिन्दी"
