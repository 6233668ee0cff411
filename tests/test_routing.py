"""From a recipient to a user: control files, users/cdb, system accounts and alias."""

import ctypes
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness.attempts import deliver, deliver_unchecked, rcpt
from harness.site import DOMAIN, HOST, STRANGER, Site, mail_in, wait_for_mail, write_as_owner
from harness.system import free_port, wait_for
from harness.users import Home, assign_homes, write_cdb, write_users

CLONE_NEWNS = 0x20000
SAY_WHO = '|echo "$USER,$EXT"\n'


def routes(site: Site, addresses: dict[str, str]) -> dict[str, str]:
    """For each key, its channel and routed address."""
    return {address: " ".join(deliver_unchecked(site, address)[:2]) for address in addresses}


def takers(site: Site, local_parts: dict[str, str]) -> dict[str, str]:
    """For each key, what SAY_WHO printed."""
    return {local: deliver(site, f"{local}@{HOST}").text.split("/")[0] for local in local_parts}


@pytest.fixture(autouse=True)
def closed_next_hop(stopped_site: Site) -> None:
    """Remote mail is deferred at once, with no wait for DNS."""
    stopped_site.control("smtproutes", f":127.0.0.1:{free_port()}")


@pytest.fixture
def passwd(tmp_path: Path) -> Iterator[Path]:
    """A file that stands in for /etc/passwd, in a mount namespace that only this thread enters."""
    libc, file = ctypes.CDLL(None), tmp_path / "passwd"
    file.write_text("root:x:0:0::/root:/bin/sh\n")
    file.chmod(0o644)
    with open("/proc/thread-self/ns/mnt") as original, pytest.MonkeyPatch.context() as patch:
        # Going back to a namespace changes the working directory, and this restores it.
        patch.chdir(".")
        assert libc.unshare(CLONE_NEWNS) == 0
        try:
            subprocess.run(["mount", "--make-rprivate", "/"], check=True)
            subprocess.run(["mount", "--bind", file, "/etc/passwd"], check=True)
            yield file
        finally:
            assert libc.setns(original.fileno(), CLONE_NEWNS) == 0


def test_locals_come_first_and_then_the_best_virtualdomains_key(stopped_site: Site) -> None:
    site = stopped_site
    site.control("locals", "Both.test", "пример.test")
    site.control(
        "virtualdomains",
        *("both.test:hidden", "shop.test:old", "SHOP.test:shop", "Boss@shop.test:boss", "away@shop.test:"),
        *(".shop.test:sub", ".eu.shop.test:eu", "out.shop.test:", "no colon here"),
    )
    site.start()
    expected = {
        "Joe@BOTH.test": "local Joe@BOTH.test",
        "joe@xn--e1afmkfd.test": "local joe@xn--e1afmkfd.test",
        "joe@sub.both.test": "remote joe@sub.both.test",
        "Joe@Shop.test": "local shop-Joe@Shop.test",
        "bOSS@shop.test": "local boss-bOSS@shop.test",
        "away@shop.test": "remote away@shop.test",
        "joe@a.b.shop.test": "local sub-joe@a.b.shop.test",
        "joe@eu.shop.test": "local sub-joe@eu.shop.test",
        "joe@fr.eu.shop.test": "local eu-joe@fr.eu.shop.test",
        "joe@out.shop.test": "remote joe@out.shop.test",
        "joe@myshop.test": "remote joe@myshop.test",
    }
    assert routes(site, expected) == expected


def test_the_empty_key_takes_the_rest(stopped_site: Site) -> None:
    site = stopped_site
    site.control("virtualdomains", ":alice", f"{DOMAIN}:")
    site.start()
    [alice] = assign_homes(site, "alice")
    alice.write(".qmail-default", '|echo "$LOCAL,$EXT,$HOST,$DTLINE"\n')
    text = deliver(site, "Info@any.test").text
    assert text.startswith("alice-Info,Info,any.test,Delivered-To:_alice-Info@any.test/")
    assert deliver(site, f"postmaster@{DOMAIN}").text == "did_1+0+0/"
    assert rcpt(site, "info@any.test", source=STRANGER) == "553 5.7.1"


def test_envnoathost_and_percenthack_rewrite_first(stopped_site: Site) -> None:
    site = stopped_site
    site.control("envnoathost", "hack.test")
    site.control("percenthack", "hack.test", "second.test")
    site.control("rcpthosts", "hack.test")
    site.start()
    expected = {
        "joe": "remote joe@hack.test",
        f"joe%{HOST}": f"local joe@{HOST}",
        "joe%far.test%second.test@HACK.test": "remote joe@far.test",
        # The log shows a percent sign as an underscore.
        "joe%a.test%far.test@hack.test": "remote joe_a.test@far.test",
        f"joe%far.test@{HOST}": f"local joe_far.test@{HOST}",
    }
    assert routes(site, expected) == expected
    assert rcpt(site, "joe%far.test@hack.test", source=STRANGER) == "553 5.7.1"


def test_sighup_rereads_routing_and_a_broken_file_keeps_its_last_good_value(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    alice.write(".qmail-default", "./Maildir/\n")
    # The port opens before the daemons have read their files.
    assert deliver(site, alice.address).result == "success"
    site.control("virtualdomains", "shop.test:alice")
    assert deliver(site, "info@shop.test").channel == "remote"
    site.signal(signal.SIGHUP)
    wait_for(lambda: deliver(site, "info@shop.test").channel == "local", "the new domain")

    site.control("virtualdomains", "# new", "other.test:alice and bob")
    site.control("locals", "new.test")
    site.signal(signal.SIGHUP)
    site.wait_for_log("control/virtualdomains:2: .*keeping the last good value")
    wait_for(lambda: deliver(site, "alice@new.test").channel == "local", "the good file beside it")
    assert deliver(site, "info@shop.test").result == "success"


def test_duplicates_stay_and_an_empty_local_part_is_discarded(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    site.send([alice.address] * 2)
    assert len(wait_for_mail(alice.maildir, 2)) == 2
    assert deliver_unchecked(site, f"@{HOST}").result == "success"


def test_users_cdb_prefers_exact_then_longer_then_first(site: Site) -> None:
    exact, later, short, long, rest = homes = [
        Home(site, name) for name in ("exact", "later", "short", "long", "rest")
    ]
    for home in homes:
        home.write(".qmail-default", SAY_WHO)
    assignments = [
        short.assignment("+a-", "-"),
        long.assignment("+A-b.", "-", "pre-"),
        exact.assignment("=a-B.c", "-", "fixed"),
        later.assignment("=a-b.c", "-"),
        rest.assignment("+", "-"),
    ]
    write_users(site, assignments)
    expected = {"A-b.C": "exact,fixed", "a-b.cD": "long,pre-cD", "A-Bc": "short,Bc", "Zed": "rest,Zed"}
    assert takers(site, expected) == expected


def test_a_damaged_users_cdb_defers_until_it_is_rebuilt(site: Site) -> None:
    alice, path = Home(site, "alice"), site.root / "users/cdb"
    good = write_users(site, [alice.assignment("=alice")]).read_bytes()
    damaged = [b"", good[:2060], b"\xff" * 4096]
    for records in ([], [(b"", b""), (b"!alice\0", b"alice\0too few")]):
        damaged.append(write_cdb(path, records).read_bytes())
    for content in damaged:
        path.write_bytes(content)
        assert rcpt(site, alice.address) == "451 4.3.0"
        attempt = deliver_unchecked(site, alice.address)
        assert attempt.verdict == "deferral" and "users/cdb" in attempt.text
        assert "users/cdb" in site.command("check").stderr
    write_users(site, [alice.assignment("=alice")])
    site.signal(signal.SIGALRM)
    assert len(wait_for_mail(alice.maildir, len(damaged))) == len(damaged)


def test_mail_is_never_delivered_as_root(site: Site) -> None:
    alice = Home(site, "alice")
    write_users(site, [f"=alice:alice:0:0:{alice.path}:::"])
    assert rcpt(site, alice.address) == "451 4.3.0"
    assert deliver_unchecked(site, alice.address).verdict == "deferral"
    assert not mail_in(alice.maildir)


def test_alias_takes_what_nobody_claims(site: Site) -> None:
    postmaster = Path(site.admin("user", "maildir", f"postmaster@{DOMAIN}").strip())
    site.send([f"{name}@{HOST}" for name in ("root", "Postmaster", "MAILER-DAEMON")])
    assert len(wait_for_mail(postmaster, 3)) == 3
    assert rcpt(site, f"no-body@{HOST}") == "550 5.1.1"
    write_as_owner(site.root / "alias/.qmail-default", SAY_WHO)
    assert deliver(site, f"No-body@{HOST}").text.startswith("alias,No-body/")


@pytest.mark.root
def test_system_accounts_must_own_their_homes(passwd: Path, site: Site) -> None:
    names = ("joe", "joe-bob", "listed", "tenant", "x" * 32, "other")
    joe, *_, other = homes = [Home(site, name) for name in names]
    for home in homes:
        home.write(".qmail", SAY_WHO)
        home.write(".qmail-default", SAY_WHO)
    write_as_owner(site.root / "alias/.qmail-default", SAY_WHO)
    rows = {home.name: (home.uid, home.path) for home in homes}
    rows |= {
        "tenant": (joe.uid, other.path),
        "homeless": (joe.uid, Path("/nonexistent")),
        "toor": (0, Path("/")),
    }
    with passwd.open("a") as file:
        file.writelines(f"{name}:x:{uid}:{uid}::{path}:/bin/sh\n" for name, (uid, path) in rows.items())
    write_users(site, [other.assignment("=listed")])
    expected = {
        "JOE": "joe,",
        "joe-A-b": "joe,A-b",
        "joe-bob": "joe-bob,",
        "Joe-Bob-X": "joe-bob,X",
        "listed": "other,",
        **{name: f"alias,{name}" for name in ("joey", "tenant-x", "homeless", "toor", "x" * 32)},
    }
    assert takers(site, expected) == expected
