"""qmail-smtpd: one session on descriptors 0 and 1, under the run scripts that qmail sites have."""

import re
import socket
import subprocess

import pytest

from harness.site import DOMAIN, HOST, MESSAGE, SENDER, STRANGER, Site, wait_for_mail
from harness.tcpserver import Recorder, compile_rules, run_once, script, tcpserver
from harness.wire import ALICE, Wire, as_sent, stored, trusting_context

MAIL, RCPT = f"MAIL FROM:<{SENDER}>", f"RCPT TO:<{ALICE}>"
TRANSACTION = [MAIL, RCPT, "DATA", "Subject: hello", "."]
TCPSERVER = {"PROTO": "TCP", "TCPREMOTEIP": "192.0.2.7", "TCPREMOTEPORT": "4000"}


def lines(*commands: str) -> bytes:
    return "".join(f"{command}\r\n" for command in commands).encode()


def codes(output: bytes) -> list[int]:
    return [int(code) for code in re.findall(rb"(?m)^(\d{3}) ", output)]


def talk(site: Site, *commands: str, **variables: str) -> list[int]:
    """The replies after the greeting."""
    return codes(run_once(site, "qmail-smtpd", lines(*commands), **variables).stdout)[1:]


def verdicts(site: Site, *recipients: str, **variables: str) -> list[int]:
    return talk(site, MAIL, *(f"RCPT TO:<{one}>" for one in recipients), **variables)[1:]


@pytest.mark.parametrize("user", ["qmaild", "vpopmail"])
def test_mail_comes_in_under_tcpserver_and_softlimit(site: Site, user: str) -> None:
    maildir = site.add_user("alice")
    rules = compile_rules(site, '127.0.0.8:allow,RELAYCLIENT="",DATABYTES="10"', ":allow")
    large = MESSAGE + b"0123456789\r\n" * 1_000_000
    with tcpserver(site, "qmail-smtpd", options=["-x", str(rules)], user=user) as front:
        with Wire(front) as wire:
            assert (wire.verdict(f"bob@{DOMAIN}"), wire.verdict("a@elsewhere.test")) == (550, 553)
            assert (wire.ask("HELO client.test"), wire.mail(large)) == (250, 250)
            assert wire.ask("QUIT") == 221 and wire.is_closed()
        with Wire(front, "127.0.0.8") as wire:
            assert wire.mail(recipient="a@elsewhere.test") == 552
    (delivered,) = wait_for_mail(maildir)
    assert as_sent(delivered) == stored(large)
    assert f"from unknown (HELO client.test) ({STRANGER})\n  by front.test with SMTP; ".encode() in delivered
    site.wait_for_log(f"^qmail-smtpd: {STRANGER} queued msg ")


@pytest.mark.root
def test_a_user_that_directoryd_does_not_answer_accepts_as_qmail_does(site: Site) -> None:
    maildir = site.add_user("alice")
    with tcpserver(site, "qmail-smtpd", user="alias") as front, Wire(front) as wire:
        assert (wire.verdict(f"bob@{DOMAIN}"), wire.verdict("a@elsewhere.test")) == (250, 553)
        assert wire.mail() == 250
    assert b"invoked by alias" in wait_for_mail(maildir)[0]


def test_mail_is_queued_while_the_daemons_are_stopped(stopped_site: Site) -> None:
    site = stopped_site
    with tcpserver(site, "qmail-smtpd") as front, Wire(front) as wire:
        assert wire.mail() == 250
    assert [entry["sender"] for entry in site.queue()] == [SENDER]


def test_with_no_daemon_nothing_opens_a_relay(stopped_site: Site) -> None:
    site = stopped_site
    site.control("percenthack", HOST)
    site.control("envnoathost", HOST)
    site.control("virtualdomains", "virtual.test:v", ":out")
    tricks = ["a@elsewhere.test", f"a%elsewhere.test@{HOST}", "a%elsewhere.test", "a@..", "a@../control"]
    assert verdicts(site, *tricks, "a@virtual.test", "a@") == [553] * 7
    (site.root / "control/rcpthosts").unlink()
    assert verdicts(site, *tricks) == [553] * 5
    site.control("virtualdomains", "virtual.test:v")
    assert verdicts(site, *tricks) == [553] * 5
    assert verdicts(site, f"a@{HOST}", "a@virtual.test", f"a@{DOMAIN.upper()}", "a") == [250] * 4


def test_files_will_do_and_only_quit_is_success(stopped_site: Site) -> None:
    site = stopped_site
    sent, answered = site.scratch / "in", site.scratch / "out"
    for ending, status in [("QUIT", 0), ("NOOP", 1)]:
        sent.write_bytes(lines(*TRANSACTION, ending))
        with sent.open("rb") as source, answered.open("wb") as sink:
            done = subprocess.run([site.program("qmail-smtpd")], stdin=source, stdout=sink, check=False)
        assert (done.returncode, codes(answered.read_bytes())[:5]) == (status, [220, 250, 250, 354, 250])


def test_a_broken_control_file_gives_421_and_silence_451(stopped_site: Site) -> None:
    site = stopped_site
    site.control("timeoutsmtpd", "1")
    with subprocess.Popen([site.program("qmail-smtpd")], stdin=-1, stdout=-1) as server:
        assert server.stdout and codes(server.stdout.read()) == [220, 451] and server.wait() == 1
    (site.root / "control/badmailfrom").unlink()
    (site.root / "control/badmailfrom").mkdir()
    done = run_once(site, "qmail-smtpd", b"", **TCPSERVER)
    assert (done.returncode, codes(done.stdout)) == (1, [421]) and b"control/badmailfrom" in done.stderr


def test_the_log_is_kept_only_under_tcpserver_and_never_reaches_the_client(stopped_site: Site) -> None:
    site, dialogue = stopped_site, lines(MAIL, "RCPT TO:<a@elsewhere.test>", "QUIT")
    assert b"192.0.2.7 refused from" in run_once(site, "qmail-smtpd", dialogue, **TCPSERVER).stderr
    assert run_once(site, "qmail-smtpd", dialogue, PROTO="TCP", TCPREMOTEIP="192.0.2.7").stderr == b""
    near, far = socket.socketpair()
    with near, far:
        near.sendall(dialogue)
        command, end = [site.program("qmail-smtpd")], far.fileno()
        subprocess.run(command, stdin=end, stdout=end, stderr=end, env=TCPSERVER, check=True)
        assert [line[:3] for line in near.recv(9999).splitlines()] == [b"220", b"250", b"553", b"221"]


def test_tcpservers_variables_reach_the_received_line_and_the_envelope(stopped_site: Site) -> None:
    queue = Recorder(stopped_site)
    variables = {"TCPREMOTEHOST": "client.test", "TCPREMOTEINFO": "j_oe", "TCPLOCALIP": "192.0.2.1"}
    variables |= {**TCPSERVER, "RELAYCLIENT": "@fixup", "QMAILQUEUE": queue.program}
    dialogue = ["HELO Client.Test", "MAIL FROM:<a@[192.0.2.1]>", *TRANSACTION[1:]]
    assert talk(stopped_site, *dialogue, **variables) == [250, 250, 250, 354, 250]
    assert queue.message().startswith(
        b"Received: from client.test (j?oe@192.0.2.7)\n  by 192.0.2.1 with SMTP; "
    )
    assert queue.envelope() == f"Fa@{HOST}\0T{ALICE}@fixup\0\0".encode()


@pytest.mark.parametrize(
    ("ending", "reply"),
    [
        ("exit 31", "554 5.3.0 "),
        ("exit 71", "451 4.3.0 "),
        ("printf 'Dtoo spicy' >&4; exit 82", "554 5.3.0 too spicy\r"),
        ("printf 'Zcome back' >&6; exit 82", "451 4.3.0 come back\r"),
        ("kill $$", "451 4.3.0 "),
    ],
)
def test_a_filter_may_refuse_in_its_own_words(stopped_site: Site, ending: str, reply: str) -> None:
    variables = {"QMAILQUEUE": Recorder(stopped_site, ending).program}
    with tcpserver(stopped_site, "qmail-smtpd", variables=variables) as front, Wire(front) as wire:
        wire.mail()
        assert wire.text.startswith(reply) and wire.ask("NOOP") == 250
    assert not stopped_site.queue()


def test_a_filter_may_pass_the_message_on(site: Site) -> None:
    maildir = site.add_user("alice")
    program = script(
        site, "filter", 'exec 3<&1; { echo "X-Client: $TCPREMOTEIP"; cat; } | bin/qmail-queue 1<&3'
    )
    with tcpserver(site, "qmail-smtpd", variables={"QMAILQUEUE": program}) as front, Wire(front) as wire:
        assert wire.ask("EHLO client.test") == 250 and "DSN" not in wire.text
        assert wire.mail() == 250
    assert f"X-Client: {STRANGER}\n".encode() in wait_for_mail(maildir)[0]


def test_it_takes_what_qmail_takes_and_the_daemon_would_not(stopped_site: Site) -> None:
    site = stopped_site
    site.control("rcpthosts", "backup.test")
    senders = ["MAIL", "MAIL FROM:<@nowhere>", f"{MAIL} BODY=ODD SIZE=999999999999", 'MAIL FROM:<"open']
    recipients = ["RCPT TO:<>", "RCPT TO:<a%b!c@backup.test>", "RCPT TO:<a\tb@backup.test> NOTIFY=x"]
    assert talk(site, *senders, f"MAIL FROM:<{'a' * 900}>", *recipients) == [250] * 4 + [555] + [250] * 3
    queue = Recorder(site)
    talk(site, "MAIL FROM:<a ", "RCPT TO:<b\0c>", "DATA", ".", QMAILQUEUE=queue.program)
    assert queue.envelope() == b"Fa \0Tb\0\0"
    assert talk(site, *["GET /"] * 300) == [502] * 300
    assert verdicts(site, *["a@backup.test"] * 3000) == [250] * 3000


def test_the_patches_variables(stopped_site: Site) -> None:
    site = stopped_site
    assert [verdicts(site, ALICE, RBLSMTPD=text) for text in ("", "listed", "-listed")] == [
        [250],
        [451],
        [553],
    ]
    assert verdicts(site, "a@x.test", ALICE, "b@x.test", ALICE, BRTLIMIT="2") == [553, 250, 421]
    bare = [MAIL, RCPT, "DATA", "a\n.\nRSET", "."]
    assert talk(site, *bare) == [250, 250, 354, 451]
    assert talk(site, *bare, ALLOW_BARELF="1") == [250, 250, 354, 250]
    assert talk(site, "STARTTLS", DISABLETLS="1") == [502]


def test_tls_is_offered_if_the_certificate_can_be_read(stopped_site: Site) -> None:
    site, queue = stopped_site, Recorder(stopped_site)
    certificate, variables = site.root / "control/servercert.pem", {"QMAILQUEUE": queue.program}
    certificate.chmod(0o644)
    with tcpserver(site, "qmail-smtpd", variables=variables) as front:
        with Wire(front) as wire:
            wire.send(lines("STARTTLS", MAIL))
            assert wire.reply() == 220
            wire.handshake()
            assert (wire.ask(RCPT), wire.mail(MESSAGE * 50_000)) == (503, 250)
        assert b" with ESMTPS; " in queue.message()
        with tcpserver(site, "qmail-smtpd", variables={"SMTPS": "1"}) as secure:
            plain = socket.create_connection(("127.0.0.1", secure.port), 60)
            with trusting_context().wrap_socket(plain) as client:
                assert client.recv(99).startswith(b"220 ")
        certificate.chmod(0)
        with Wire(front) as wire:
            assert wire.ask("EHLO client.test") == 250 and "STARTTLS" not in wire.text
