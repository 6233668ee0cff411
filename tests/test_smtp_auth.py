"""SMTP AUTH in qmail-smtpd, judged by a checkpassword program."""

import base64
import subprocess
import sys
from pathlib import Path

import pytest

from harness.site import STRANGER, Site
from harness.tcpserver import Recorder, script, tcpserver
from harness.wire import ALICE, Wire

FAR = "someone@elsewhere.test"
CHECKER = """
import hmac, os, sys
login, password, challenge, rest = os.fdopen(3, "rb").read().split(b"\\0")
right = hmac.new(b"pass word", challenge, "md5").hexdigest().encode() if challenge else b"pass word"
if login == b"down":
    sys.exit(111)
if password != right or rest:
    sys.exit(1)
os.execvp(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture
def checker(stopped_site: Site) -> str:
    stopped_site.control("smtpauth", "1")
    # A virtual environment may be out of the server's reach.
    python = "/usr/bin/python3" if Path("/usr/bin/python3").exists() else sys.executable
    return script(stopped_site, "checkpassword", f"exec {python} -c '{CHECKER}' \"$@\"")


def encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def plain(login: str = ALICE, password: str = "pass word") -> str:
    return "AUTH PLAIN " + encoded(f"\0{login}\0{password}")


def offered(wire: Wire) -> list[str]:
    assert wire.ask("EHLO client.test") == 250
    return next((line.split()[1:] for line in wire.text.splitlines() if line[4:9] == "AUTH "), [])


@pytest.mark.parametrize("mechanism", ["PLAIN", "LOGIN", "CRAM-MD5"])
def test_swaks_logs_in_over_tls_and_relays(stopped_site: Site, checker: str, mechanism: str) -> None:
    site, queue = stopped_site, Recorder(stopped_site)
    (site.root / "control/servercert.pem").chmod(0o644)
    variables = {"SMTPAUTH": "+cram", "QMAILQUEUE": queue.program}
    with tcpserver(site, "qmail-smtpd", checker, "true", variables=variables) as front:
        command = ["swaks", "--server", f"127.0.0.1:{front.port}", "--local-interface", STRANGER, "--tls"]
        command += ["--helo", "client.test", "--from", ALICE, "--to", FAR, "--auth", mechanism, "-au", ALICE]
        assert subprocess.run([*command, "-ap", "wrong"], check=False).returncode == 28
        subprocess.run([*command, "-ap", "pass word"], check=True)
    assert f"({ALICE}@{STRANGER})\n  by front.test with ESMTPSA; ".encode() in queue.message()
    told = {f"{name}={ALICE}" for name in ("TCPREMOTEINFO", "SMTPAUTHUSER", "SMTP_AUTH_USER")}
    assert told | {"RELAYCLIENT="} <= set(queue.environment())
    assert "failed to log in" in site.log() and "pass word" not in site.log()


@pytest.mark.parametrize(
    ("before", "variables", "mechanisms", "reply"),
    [
        ([], {}, ["LOGIN", "PLAIN"], 235),
        (["mail.old.test"], {}, ["LOGIN", "PLAIN", "CRAM-MD5"], 235),
        (["echo"], {}, ["LOGIN", "PLAIN", "CRAM-MD5"], 235),
        ([], {"FORCETLS": "1"}, [], 538),
        ([], {"SMTPAUTH": ""}, [], 538),
        ([], {"SMTPAUTH": "", "FORCETLS": "0"}, ["LOGIN", "PLAIN"], 235),
        ([], {"SMTPAUTH": "!cram", "FORCETLS": "0"}, ["CRAM-MD5"], 504),
        ([], {"SMTPAUTH": "-"}, [], 502),
        ([], {"SMTPAUTH": "0"}, [], 502),
    ],
)
def test_the_run_script_decides_what_is_offered(
    stopped_site: Site,
    checker: str,
    before: list[str],
    variables: dict[str, str],
    mechanisms: list[str],
    reply: int,
) -> None:
    arguments = [*before, checker, "true"]
    with (
        tcpserver(stopped_site, "qmail-smtpd", *arguments, variables=variables) as front,
        Wire(front) as wire,
    ):
        assert (offered(wire), wire.ask(plain())) == (mechanisms, reply)


@pytest.mark.parametrize(
    "arguments",
    [["/bin/true"], ["host.test", "/bin/true"], ["gone", "/bin/true", "x"], ["echo", "/bin/false", "x"]],
)
def test_a_slip_in_the_run_script_lets_nobody_in(stopped_site: Site, arguments: list[str]) -> None:
    stopped_site.control("smtpauth", "1")
    with tcpserver(stopped_site, "qmail-smtpd", *arguments) as front, Wire(front) as wire:
        assert wire.ask(plain()) in (454, 502) and wire.verdict(FAR) == 553


def test_the_dialogue_and_its_mistakes(stopped_site: Site, checker: str) -> None:
    variables = {"SMTPAUTH": "!+cram", "FORCETLS": "0", "FORCEAUTHMAILFROM": "1"}
    with (
        tcpserver(stopped_site, "qmail-smtpd", checker, "true", variables=variables) as front,
        Wire(front) as wire,
    ):
        assert wire.ask("MAIL FROM:<>") == 530
        assert (wire.ask("auth login"), wire.text) == (334, "334 VXNlcm5hbWU6\r\n")
        assert (wire.ask(encoded(ALICE)), wire.text) == (334, "334 UGFzc3dvcmQ6\r\n")
        assert wire.pipeline("*", "AUTH PLAIN", "!!", "AUTH PLAIN =", "AUTH NTLM") == [
            501,
            334,
            501,
            501,
            504,
        ]
        assert wire.pipeline("AUTH CRAM-MD5", encoded(f"{ALICE} pass word")) == [334, 501]
        assert wire.pipeline(plain(password="pass word\0x"), plain("down"), plain("x" * 600)) == [
            501,
            454,
            535,
        ]
        assert wire.pipeline(f"AUTH LOGIN {encoded(ALICE)}", encoded("pass word"), plain()) == [334, 235, 503]
        assert (wire.ask(f"MAIL FROM:<{FAR}>"), wire.verdict(FAR, ALICE.upper())) == (553, 250)


def test_tls_forgets_a_login_and_guessing_ends_the_session(stopped_site: Site, checker: str) -> None:
    (stopped_site.root / "control/servercert.pem").chmod(0o644)
    with tcpserver(stopped_site, "qmail-smtpd", checker, "true") as front, Wire(front) as wire:
        assert (wire.ask(plain()), wire.verdict(FAR), wire.ask("STARTTLS")) == (235, 250, 220)
        wire.handshake()
        assert (wire.verdict(FAR), wire.ask(plain()), wire.ask("RSET")) == (553, 503, 250)
        assert wire.pipeline(*[plain(password="guess")] * 5) == [535] * 4 + [421]


def test_there_is_no_auth_until_something_asks_for_it(stopped_site: Site, checker: str) -> None:
    (stopped_site.root / "control/smtpauth").unlink()
    with tcpserver(stopped_site, "qmail-smtpd", checker, "true") as front, Wire(front) as wire:
        assert (offered(wire), wire.ask(plain())) == ([], 502)
