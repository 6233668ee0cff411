"""`nextmail init`."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness.site import DOMAIN, HOST, PROGRAMS, Site


@pytest.fixture
def place() -> Iterator[Path]:
    """An empty directory that every user can reach."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


def init(root: Path, *options: str, programs: Path = PROGRAMS) -> subprocess.CompletedProcess[str]:
    command = [programs / "nextmail", "--root", root, "init", *(options or ("--domain", DOMAIN))]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def openssl(*words: str | Path) -> str:
    return subprocess.run(["openssl", *words], capture_output=True, text=True, check=True).stdout


def test_it_makes_a_sound_installation_and_nothing_else(place: Path) -> None:
    accounts = [Path("/etc", name).read_bytes() for name in ("passwd", "group")]
    done = init(place / "a/root", "--domain", "Пример.test.", "--hostname", "MX.example.test")
    assert "xn--e1afmkfd.test. MX 10 mx.example.test." in done.stdout
    assert (os.listdir(place), os.listdir(place / "a")) == (["a"], ["root"])
    assert [Path("/etc", name).read_bytes() for name in ("passwd", "group")] == accounts
    assert (place / "a/root/control/me").read_text() == "mx.example.test\n"
    environment = {"NEXTMAIL_ROOT": str(place / "a/root")}
    checked = subprocess.check_output([place / "a/root/bin/nextmail", "check"], env=environment)
    assert checked == b"No faults found.\n"


def test_a_root_that_is_in_use_is_left_alone(place: Path) -> None:
    (place / ".keep").write_text("mine")
    for root, cause in [(place, "is not empty"), (place / ".keep", "cannot use")]:
        done = init(root)
        assert done.returncode == 1 and cause in done.stderr
    assert os.listdir(place) == [".keep"] and (place / ".keep").read_text() == "mine"


def test_a_failure_leaves_nothing_behind(place: Path, tmp_path: Path) -> None:
    assert "is not a domain name" in init(place / "root", "--domain", "two words").stderr
    shutil.copy(PROGRAMS / "nextmail", tmp_path)
    place.chmod(0o711)
    for root in (place / "a/root", place):
        done = init(root, programs=tmp_path)
        assert done.returncode == 1 and "cannot copy" in done.stderr
        assert not os.listdir(place) and place.stat().st_mode & 0o777 == 0o711


@pytest.mark.root
def test_a_root_that_the_services_cannot_reach_is_refused(place: Path) -> None:
    place.chmod(0o700)
    assert "other users cannot reach" in init(place / "root").stderr
    assert not os.listdir(place)


@pytest.mark.root
def test_the_ids_are_recorded_and_own_their_stores(stopped_site: Site) -> None:
    rows = [line.split(":") for line in (stopped_site.root / "control/ids").read_text().splitlines()[1:]]
    uids = {name: int(uid) for name, uid, _ in rows}
    assert len(set(uids.values()) - {0}) == 8
    for path, name in {"directory": "qmailp", "alias": "alias", f"domains/{DOMAIN}": "vpopmail"}.items():
        status = (stopped_site.root / path).stat()
        assert (status.st_uid, status.st_mode & 0o777) == (uids[name], 0o700)


def test_openssl_accepts_the_certificate_and_the_dkim_key(stopped_site: Site) -> None:
    certificate = stopped_site.root / "control/servercert.pem"
    dkim = stopped_site.root / "control/domainkeys" / DOMAIN / "default"
    assert "OK" in openssl("verify", "-CAfile", certificate, "-verify_hostname", HOST, certificate)
    public_key = openssl("pkey", "-in", certificate, "-pubout")
    assert openssl("x509", "-in", certificate, "-noout", "-pubkey") == public_key
    described = openssl("rsa", "-in", dkim, "-check", "-noout", "-text")
    assert "2048 bit" in described and "RSA key ok" in described
    assert {path.stat().st_mode & 0o777 for path in (certificate, dkim)} == {0o600}
