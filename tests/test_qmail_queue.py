"""The set-id qmail-queue, with NextMail running and stopped."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness.site import DOMAIN, Site, wait_for_mail
from harness.system import IS_ROOT

NOBODY = 65534
ENVELOPE = f"Fcarol@elsewhere.test\0Talice@{DOMAIN}\0\0".encode()
MESSAGE = b"Subject: hi\n\n\xf0\xd2\xc9 \r and no last newline"


@pytest.fixture(params=["running", "stopped"])
def either_site(request: pytest.FixtureRequest, stopped_site: Site) -> Iterator[Site]:
    if request.param == "running":
        stopped_site.start()
        stopped_site.wait_until_ready()
    yield stopped_site


def queue(site: Site, envelope: bytes, message: bytes = MESSAGE, before: str = ":", program: str = "") -> int:
    """Runs it as an ordinary user, after the shell commands in `before`."""
    path = site.scratch / "envelope"
    path.write_bytes(envelope)
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if IS_ROOT else {}
    command = ["sh", "-c", f'{before}; exec "$0"', program or site.program("qmail-queue")]
    with path.open("rb") as second:
        return subprocess.run(command, input=message, stdout=second, env={}, cwd="/", **user).returncode


def leftovers(site: Site) -> list[Path]:
    return [path for part in ("tmp", "new") for path in (site.root / "queue" / part).iterdir()]


def test_it_adds_one_line_whatever_the_callers_settings(either_site: Site) -> None:
    site, maildir = either_site, either_site.add_user("alice")
    assert queue(site, ENVELOPE, before="umask 777; export QMAILQUEUE=/bin/false; exec 2>&-") == 0
    if not site.supervisor:
        site.start()
    caller = NOBODY if IS_ROOT else os.getuid()
    received = rf"Received: \(qmail \d+ invoked by uid {caller}\); \d+ \w+ \d+ [\d:]+ -0000\n"
    [delivered] = wait_for_mail(maildir)
    assert re.fullmatch(
        f"Return-Path: .*\nDelivered-To: .*\n{received}".encode() + re.escape(MESSAGE), delivered
    )


def test_a_bad_envelope_queues_nothing(either_site: Site) -> None:
    statuses = {
        b"": 54,
        ENVELOPE[:-1]: 54,
        ENVELOPE[:-2]: 54,
        b"Tbob\0\0": 91,
        b"\0": 91,
        b"Fa\0Fb\0\0": 91,
        b"F" + b"a" * 1003 + b"\0Tb\0\0": 11,
        b"Fa\0T" + b"b" * 1003 + b"\0\0": 11,
    }
    assert {envelope: queue(either_site, envelope) for envelope in statuses} == statuses
    assert leftovers(either_site) == []
    assert queue(either_site, b"F" + b"a" * 1002 + b"\0\0") == 0


def test_a_limit_on_file_size_is_a_failed_write(stopped_site: Site) -> None:
    assert queue(stopped_site, ENVELOPE, b"x" * 10_000, before="ulimit -f 4") == 53
    assert leftovers(stopped_site) == []


@pytest.mark.root
def test_another_root_gets_none_of_its_privilege(stopped_site: Site) -> None:
    with Site() as other:
        assert queue(stopped_site, ENVELOPE, before=f"export NEXTMAIL_ROOT={other.root}") == 62
        assert leftovers(other) == []
    assert queue(stopped_site, ENVELOPE, before=f"export NEXTMAIL_ROOT={stopped_site.root}") == 0


@pytest.mark.root
def test_a_link_in_a_users_own_directory_gets_none_either(stopped_site: Site) -> None:
    site, fake = stopped_site, stopped_site.scratch / "fake"
    for directory in (fake, fake / "bin", fake / "control"):
        directory.mkdir()
        shutil.chown(directory, NOBODY)
    os.link(site.program("qmail-queue"), fake / "bin/qmail-queue")
    (fake / "queue").symlink_to(site.root / "queue")
    assert queue(site, ENVELOPE, program=str(fake / "bin/qmail-queue")) == 62
    assert leftovers(site) == []


def test_a_message_on_its_way_outlives_a_stop(site: Site) -> None:
    maildir = site.add_user("alice")
    (site.scratch / "envelope").write_bytes(ENVELOPE)
    with (
        (site.scratch / "envelope").open("rb") as envelope,
        subprocess.Popen([site.program("qmail-queue")], stdin=subprocess.PIPE, stdout=envelope) as process,
    ):
        assert process.stdin
        # More than a pipe holds, so it has begun.
        process.stdin.write(b"x" * 400_000)
        site.stop()
    assert process.returncode == 0
    site.start()
    assert wait_for_mail(maildir)[0].endswith(b"x" * 400_000)


def test_no_caller_fails_while_nextmail_stops_and_starts(site: Site) -> None:
    maildir, done = site.add_user("alice"), site.scratch / "done"
    loop = f'until [ -e {done} ]; do echo hi | "$0" alice@{DOMAIN} || exit; echo; done'
    with subprocess.Popen(["sh", "-c", loop, site.program("sendmail")], stdout=subprocess.PIPE) as caller:
        for _ in range(3):
            site.stop()
            site.start()
            site.wait_until_ready()
        done.touch()
        sent = len(caller.communicate()[0])
    assert caller.returncode == 0
    site.wait_for_empty_queue()
    assert len(wait_for_mail(maildir, sent)) == sent
