"""A full disk refuses mail for now and loses none, and old mail does not linger in the queue."""

import contextlib
import os
import signal
import smtplib
from collections.abc import Callable, Iterator

import pytest

from harness.disk import FORMAT, LoopDisk
from harness.site import DOMAIN, MESSAGE, SENDER, Site, mail_in, wait_for_mail
from harness.system import wait_for

ANN = f"ann@{DOMAIN}"
LARGE = MESSAGE + b"A line of a large message.\r\n" * 20_000


@pytest.fixture(params=FORMAT)
def disk(request: pytest.FixtureRequest) -> Iterator[LoopDisk]:
    with LoopDisk(request.param, 400) as disk:
        yield disk


@pytest.fixture
def small_site(disk: LoopDisk) -> Iterator[Site]:
    with Site(disk.path) as site:
        yield site
        print(site.log()[-10_000:])


def refusal(site: Site, message: bytes) -> tuple[int, bytes]:
    with site.smtp() as client, pytest.raises(smtplib.SMTPDataError) as refused:
        client.sendmail(SENDER, ANN, message)
    assert isinstance(refused.value.smtp_error, bytes)
    return refused.value.smtp_code, refused.value.smtp_error.split()[0]


@pytest.mark.root
def test_a_full_disk_gives_452_until_room_returns(disk: LoopDisk, small_site: Site) -> None:
    site, maildir = small_site, small_site.add_user("ann")
    site.start()
    site.send(ANN)
    site.wait_for_empty_queue()

    # This one runs out of room part of the way through.
    disk.fill(leave=10 << 20)
    assert refusal(site, LARGE * 10) == (452, b"4.3.1")
    assert os.listdir(site.root / "queue/tmp") == []
    disk.fill()
    assert refusal(site, MESSAGE) == refusal(site, LARGE) == (452, b"4.3.1")

    disk.make_room()
    site.send(ANN, LARGE)
    site.wait_for_empty_queue()
    assert len(mail_in(maildir)) == 2
    assert "starting it again" not in site.log()


@pytest.mark.root
@pytest.mark.parametrize("ending", [Site.stop, Site.kill])
def test_it_restarts_on_a_full_disk_and_keeps_its_mail(
    disk: LoopDisk, small_site: Site, ending: Callable[[Site], object]
) -> None:
    site, maildir = small_site, small_site.add_user("ann")
    site.control("concurrencylocal", "0")
    site.start()
    messages = [MESSAGE, LARGE, MESSAGE + b"Again.\r\n"]
    for message in messages:
        site.send(ANN, message)
    site.control("concurrencylocal", "10")
    ending(site)
    disk.fill()

    site.start()
    assert refusal(site, MESSAGE) == (452, b"4.3.1")
    site.wait_for_log("deferral")

    disk.make_room()
    # Only so as not to wait for the retry time.
    wait_for(lambda: site.signal(signal.SIGALRM) or not site.queue(), "an empty queue", pause=0.2)
    stored = [mail[mail.index(b"Subject:") :] for mail in mail_in(maildir)]
    assert sorted(stored) == sorted(message.replace(b"\r\n", b"\n") for message in messages)


def test_old_mail_is_wiped_once_the_queue_is_quiet(site: Site) -> None:
    maildir, secret = site.add_user("ann"), b"the combination is 4711"

    def files_with_secret() -> list[str]:
        found = []
        for path in (site.root / "queue").rglob("*"):
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                found += [path.name] if secret in path.read_bytes() else []
        return found

    for message in [MESSAGE] * 10 + [LARGE]:
        site.send(ANN, message + secret + b"\r\n")
    assert all(secret in mail for mail in wait_for_mail(maildir, 11))
    wait_for(lambda: not files_with_secret(), "the wipe", pause=0.5)
    assert os.listdir(site.root / "queue/tmp") == []
