"""qmail-local, run by hand."""

import subprocess

import pytest

from harness.commands import run
from harness.site import DOMAIN, HOST, SENDER, Site, mail_in, wait_for_mail
from harness.users import Home

MESSAGE = b"Subject: hello\n\nHello.\n"
HEAD = f"Return-Path: <{SENDER}>\nDelivered-To: alice@{HOST}\n".encode()


def operands(home: Home, extension: str = "", dash: str = "-") -> list[str]:
    local, dash = (f"alice-{extension}", dash) if extension else ("alice", "")
    return ["alice", str(home.path), local, dash, extension, HOST, SENDER, "./Maildir/"]


def deliver(site: Site, *words: str) -> subprocess.CompletedProcess[bytes]:
    return run(site, "qmail-local", *words, stdin=MESSAGE)


@pytest.fixture
def home(stopped_site: Site) -> Home:
    return Home(stopped_site, "alice")


def test_every_kind_of_line(site: Site, home: Home) -> None:
    bob = site.add_user("bob")
    home.write(".qmail", f"&bob@{DOMAIN}\n|head -c 3; echo oh >&2\n./Maildir/\n|cat >copy\n./box\n")
    done = run(site, "qmail-local", *operands(home), stdin=MESSAGE, TMPDIR="/nonexistent")
    assert (done.returncode, done.stderr) == (0, b"oh\n")
    assert done.stdout.startswith(b"Subdid 2+1+2\nqp ")
    assert mail_in(home.maildir) == [HEAD + MESSAGE]
    assert (home.path / "copy").read_bytes() == MESSAGE
    assert (home.path / "copy").stat().st_mode & 0o777 == 0o600
    assert (home.path / "box").read_bytes().endswith(HEAD + MESSAGE + b"\n")
    assert wait_for_mail(bob)[0].endswith(f"Delivered-To: alice@{HOST}\n".encode() + MESSAGE)


@pytest.mark.parametrize(("code", "expected"), [(99, 0), (100, 100), (77, 100), (75, 111)])
def test_a_programs_exit_and_words_are_passed_on(
    stopped_site: Site, home: Home, code: int, expected: int
) -> None:
    home.write(".qmail", f"|echo why >&2; exit {code}\n./Maildir/\n")
    done = deliver(stopped_site, *operands(home))
    assert (done.returncode, done.stderr, mail_in(home.maildir)) == (expected, b"why\n", [])


def test_n_only_lists_and_works_in_a_sticky_home(stopped_site: Site, home: Home) -> None:
    home.write(".qmail", "./Maildir/\n./box\n|touch ran\n&a@b\n")
    home.path.chmod(0o1700)
    done = deliver(stopped_site, "-n", *operands(home))
    assert done.stdout == b"maildir ./Maildir/\nmbox ./box\nprogram touch ran\nforward a@b\ndid 2+1+1\n"
    assert done.returncode == 0 and b"sticky" in done.stderr
    assert {path.name for path in home.path.iterdir()} == {".qmail", "Maildir"}
    assert deliver(stopped_site, *operands(home)).returncode == 111


def test_bad_usage_and_a_pipe_deliver_nothing(stopped_site: Site, home: Home) -> None:
    good = operands(home)
    for words in (good[:-1], [*good, "more"], ["-x", *good], ["alice", "relative", *good[2:]]):
        assert deliver(stopped_site, *words).returncode == 100
    command = [stopped_site.program("qmail-local"), *good]
    assert subprocess.run(command, input=MESSAGE, check=False).returncode == 111
    assert not mail_in(home.maildir)


def test_a_program_that_hangs_is_stopped(stopped_site: Site, home: Home) -> None:
    stopped_site.control("timeoutlocal", "1")
    home.write(".qmail", "|sleep 600\n")
    done = deliver(stopped_site, *operands(home))
    assert done.returncode == 111 and b"out of time" in done.stderr


def test_default_is_set_by_any_name_that_ends_in_it(stopped_site: Site, home: Home) -> None:
    home.write(".qmail-nodefault", "|echo $DEFAULT\n")
    assert deliver(stopped_site, *operands(home, "noDefault")).stdout == b"Default\ndid 0+0+1\n"


def test_the_dash_may_have_a_slash_but_the_extension_may_not(stopped_site: Site, home: Home) -> None:
    (home.path / ".qmail-").mkdir()
    home.write(".qmail-/list", "./Maildir/\n")
    assert deliver(stopped_site, *operands(home, "list", "-/")).returncode == 0
    assert deliver(stopped_site, *operands(home, "/list")).returncode == 100


def test_maildirquota(stopped_site: Site, home: Home) -> None:
    ledger = home.write("Maildir/maildirsize", "10S\n0 0\n")
    assert b"(#5.2.2)" in deliver(stopped_site, *operands(home)).stderr
    stopped_site.control("maildirquota", "off")
    done = deliver(stopped_site, *operands(home))
    assert done.returncode == 111 and b"maildirquota:1: " in done.stderr
    stopped_site.control("maildirquota", "0")
    assert deliver(stopped_site, *operands(home)).returncode == 0
    assert (len(mail_in(home.maildir)), ledger.read_text()) == (1, "10S\n0 0\n")


def test_a_large_message_fits_under_softlimit(stopped_site: Site, home: Home) -> None:
    source = home.write("large", MESSAGE + b"line of text\n" * 3_000_000)
    home.write(".qmail", f"./Maildir/\n|{stopped_site.program('preline')} -f wc -c\n")
    command = ["softlimit", "-m", "16000000", stopped_site.program("qmail-local"), *operands(home)]
    with source.open("rb") as message:
        output = subprocess.check_output(command, stdin=message)
    assert output == b"%d\ndid 1+0+1\n" % (len(HEAD) + source.stat().st_size)


def test_dev_null_discards(stopped_site: Site, home: Home) -> None:
    home.write(".qmail", "/dev/null\n")
    assert deliver(stopped_site, *operands(home)).stdout == b"did 1+0+0\n"
