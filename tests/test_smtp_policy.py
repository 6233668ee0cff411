"""Who may send to whom, and the control files that say so."""

import struct
import subprocess

import pytest

from harness.site import DOMAIN, HOST, STRANGER, TRUSTED, Site, wait_for_mail, write_as_owner
from harness.wire import ALICE, Wire, queued_envelope


def expect(site: Site, verdicts: dict[str, int], source: str = STRANGER) -> None:
    with Wire(site, source) as wire:
        assert {recipient: wire.verdict(recipient) for recipient in verdicts} == verdicts


def cdb_of(key: bytes) -> bytes:
    """A constant database with one key and an empty value."""
    digest = 5381
    for byte in key:
        digest = (digest * 33 ^ byte) & 0xFFFFFFFF
    record = struct.pack("<II", len(key), 0) + key
    tables = (struct.pack("<II", 2048 + len(record), index == digest % 256) for index in range(256))
    return b"".join(tables) + record + struct.pack("<II", digest, 2048)


def test_rcpthosts_names_domains_and_dotted_suffixes(site: Site) -> None:
    site.control("rcpthosts", "Backup.test", ".sub.test")
    expect(site, {"a@BACKUP.Test": 250, "a@x.y.sub.test": 250, "a@sub.test": 553, "a@www.backup.test": 553})
    expect(site, {"a@notbackup.test": 553, "a@backup.test.evil.test": 553, "a@": 553})
    # Being in `locals` is not enough.
    expect(site, {f"postmaster@{HOST}": 553})


def test_morercpthosts_counts_only_beside_rcpthosts(site: Site) -> None:
    expect(site, {"a@x.more.test": 553})
    table = site.root / "control/morercpthosts.cdb"
    table.write_bytes(cdb_of(b".more.test"))
    table.chmod(0o644)
    expect(site, {"a@X.More.test": 250, "a@more.test": 553})
    table.write_bytes(b"damaged")
    expect(site, {"a@x.more.test": 451})
    table.write_bytes(cdb_of(b".more.test"))
    (site.root / "control/rcpthosts").unlink()
    expect(site, {"a@x.more.test": 553})


def test_a_missing_rcpthosts_does_not_open_a_relay(stopped_site: Site) -> None:
    site = stopped_site
    (site.root / "control/rcpthosts").unlink()
    site.add_user("alice")
    site.start()
    expect(site, {"a@elsewhere.test": 553, ALICE: 250, f"postmaster@{HOST}": 250})
    assert "control/rcpthosts is missing" in site.log()


def test_no_way_of_writing_an_address_lets_a_stranger_relay(stopped_site: Site) -> None:
    site = stopped_site
    site.control("rcpthosts", HOST, "backup.test", "hack.test")
    site.control("percenthack", HOST, "hack.test")
    site.start()
    tricks = [
        "v%evil.test",
        "evil.test!v",
        '"v@evil.test"',
        "v@evil.test",
        r"v\@evil.test",
        "v%evil.test%hack.test",
    ]
    addresses = [
        f"{trick}@{domain}" for trick in tricks for domain in (DOMAIN, HOST, "backup.test", "hack.test")
    ]
    addresses += ["v%evil.test", "evil.test!v", '"v@evil.test"', f"@{DOMAIN}:v@evil.test", "v@[192.0.2.1]"]
    addresses += ["v%backup.test@evil.test"]
    with Wire(site) as wire:
        assert [address for address in addresses if wire.verdict(address) not in (550, 553)] == []
    expect(site, {"v%backup.test@hack.test": 250, "@evil.test:v@backup.test": 250})


@pytest.mark.parametrize("has_rcpthosts", [True, False])
def test_a_catch_all_virtual_domain_opens_no_relay(stopped_site: Site, has_rcpthosts: bool) -> None:
    site = stopped_site
    site.control("virtualdomains", ":out")
    site.control("percenthack", HOST)
    write_as_owner(site.root / "alias/.qmail-out-default", "# passed on by a program\n")
    if not has_rcpthosts:
        (site.root / "control/rcpthosts").unlink()
    site.start()
    expect(site, {"v@evil.test": 553, f"v%evil.test@{HOST}": 553, f"postmaster@{HOST}": 250})
    expect(site, {"v@evil.test": 250}, TRUSTED)


def test_unknown_users_are_refused_even_to_trusted_clients(site: Site) -> None:
    site.add_user("alice")
    known = [ALICE, ALICE.upper(), f"alice-x@{DOMAIN}", f"alice+x@{DOMAIN}", "PostMaster", f"root@{HOST}"]
    unknown = [f"{name}@{DOMAIN}" for name in ("bob", "alicex", "../alice", "alice/", "..", "x" * 800)]
    for source in (STRANGER, TRUSTED):
        expect(site, dict.fromkeys(known, 250), source)
        expect(site, dict.fromkeys([*unknown, f"no-such-user@{HOST}", "no-such-user"], 550), source)
    site.wait_for_log(f"{STRANGER} refused from <.*> to <bob@{DOMAIN}>: 550")
    site.add_user("bob")
    expect(site, {f"bob@{DOMAIN}": 250})


def test_a_lookup_that_fails_defers(site: Site) -> None:
    table = site.root / "users/cdb"
    table.write_bytes(b"damaged")
    table.chmod(0o644)
    expect(site, {f"no-such-user@{HOST}": 451})
    table.unlink()
    expect(site, {f"no-such-user@{HOST}": 550})


def test_aliases_and_catch_alls_count_as_users(site: Site) -> None:
    domain_home = site.add_user("alice").parents[1]
    write_as_owner(domain_home / ".qmail-sales", f"&{ALICE}\n")
    expect(site, {f"sales@{DOMAIN}": 250, f"other@{DOMAIN}": 550})
    write_as_owner(domain_home / ".qmail-default", f"&{ALICE}\n")
    expect(site, {f"another@{DOMAIN}": 250})


def test_mail_that_cannot_fit_the_quota_is_refused_in_the_session(site: Site) -> None:
    site.add_user("alice", "--quota", "10K")
    with Wire(site) as wire:
        assert wire.pipeline("MAIL FROM:<> SIZE=20000", f"RCPT TO:<{ALICE}>") == [250, 552]
        assert wire.mail(b"\r\n" + b"x" * 20_000 + b"\r\n") == 552 and "5.2.2" in wire.text
        assert wire.mail() == 250


def test_badmailfrom_refuses_at_rcpt_even_for_trusted_clients(site: Site) -> None:
    site.add_user("alice")
    site.control("badmailfrom", "spam@a.test", "@Junk.test")
    verdicts = {"Spam@A.test": 553, "x@junk.test": 553, "x@sub.junk.test": 250, "ham@a.test": 250, "": 250}
    for source in (STRANGER, TRUSTED):
        with Wire(site, source) as wire:
            assert {sender: wire.verdict(ALICE, sender) for sender in verdicts} == verdicts


def test_a_literal_of_the_dialled_address_means_localiphost(site: Site) -> None:
    maildir = site.add_user("alice")
    site.control("localiphost", DOMAIN)
    with Wire(site) as wire:
        assert (wire.verdict("alice@[192.0.2.1]"), wire.mail(recipient="alice@[127.0.0.1]")) == (553, 250)
    assert f"Delivered-To: {ALICE}\n".encode() in wait_for_mail(maildir)[0]


@pytest.mark.root
def test_a_literal_of_any_own_address_means_localiphost(stopped_site: Site) -> None:
    subprocess.run(["ip", "address", "add", "192.0.2.1/32", "dev", "lo"], check=True)
    stopped_site.start()
    expect(stopped_site, {"root@[192.0.2.1]": 250, "root@[IPv6:::1]": 250, "root@[192.0.2.2]": 553})


def test_a_change_holds_from_the_next_connection(site: Site) -> None:
    with Wire(site) as earlier:
        site.control("smtpgreeting", "new.test welcomes you")
        site.control("relayclients", "127.0.0.8/30")
        with Wire(site) as later:
            assert later.text == "220 new.test welcomes you ESMTP\r\n"
            assert later.mail(recipient="a@elsewhere.test") == 250
            assert queued_envelope(site, later)[1] == ["a@elsewhere.test"]
        assert earlier.verdict("a@elsewhere.test") == 553
    expect(site, {"a@elsewhere.test": 553}, TRUSTED)


def test_a_broken_file_is_named_and_its_last_good_value_holds(site: Site) -> None:
    def greeting_and_extensions() -> str:
        with Wire(site) as wire:
            wire.ask("EHLO client.test")
            return wire.text

    site.control("databytes", "5000")
    assert "SIZE 5000\r\n" in greeting_and_extensions()
    site.control("databytes", "25M")
    site.control("relayclients", "# ours", STRANGER, "192.0.2.")
    site.control("smtpgreeting", "sound.test")
    assert "SIZE 5000\r\n" in greeting_and_extensions() and "sound.test" in greeting_and_extensions()
    expect(site, {"a@elsewhere.test": 250}, TRUSTED)
    expect(site, {"a@elsewhere.test": 553}, STRANGER)
    assert len(site.wait_for_log(r"control/databytes\D+1\b.*25M.*last good")) == 1
    assert len(site.wait_for_log(r"control/relayclients\D+3\b.*last good")) == 1
    site.control("databytes", "6000")
    assert "SIZE 6000\r\n" in greeting_and_extensions()
