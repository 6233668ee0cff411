"""qmail-remote, qmail-tcpto and qmail-tcpok, and a site's own QMAILREMOTE."""

import re
import socket
import subprocess
from pathlib import Path

import pytest

from harness.next_hop import END_OF_DATA, GREETING, NextHop
from harness.processes import is_alive
from harness.remote import LETTER, qmail_remote
from harness.sending import route_all, wait_for_verdicts
from harness.site import DOMAIN, SENDER, Site, wait_for_mail
from harness.system import wait_for

ACCEPTED = b"K127.0.0.1 accepted message.\nRemote host said: 250 2.0.0 taken\n"


def letters(reports: list[bytes]) -> str:
    return "".join(chr(report[0]) for report in reports)


def test_each_recipient_has_a_report_and_the_host_argument_routes(stopped_site: Site) -> None:
    with NextHop(replies={"RCPT TO:<hard": "550 no\0Kyes", "RCPT TO:<soft": "450 later"}) as hop:
        stopped_site.control("smtproutes", f"far.test:{hop.route}", "a line that earns a warning")
        recipients = ["hard@a.test", "odd name@b.test", "soft@c.test"]
        assert qmail_remote(stopped_site, "FAR.test", SENDER, *recipients) == [
            b"h127.0.0.1 does not like recipient.\nRemote host said: 550 no?Kyes\n",
            b"r",
            b"s127.0.0.1 does not like recipient.\nRemote host said: 450 later\n",
            ACCEPTED,
        ]
        assert hop.recipients() == ['"odd name"@b.test']
        assert hop.commands()[-1] == "QUIT"


@pytest.mark.parametrize(
    ("occasion", "reply", "expected"),
    [
        (GREETING, "554 go away", "Z"),
        ("MAIL", "550 no", "D"),
        ("MAIL", "450 later", "Z"),
        ("RCPT", "550 no", "hhD"),
        ("RCPT", "450 later", "ssD"),
        ("RCPT TO:<b", "421 closing", "rZ"),
        ("DATA", "554 no", "rrD"),
        ("DATA", "451 later", "rrZ"),
        (END_OF_DATA, "554 no", "rrD"),
        (END_OF_DATA, "451 later", "rrZ"),
    ],
)
def test_refusals_are_reported_as_qmail_does(
    stopped_site: Site, occasion: str, reply: str, expected: str
) -> None:
    with NextHop(replies={occasion: reply}) as hop:
        route_all(stopped_site, hop)
        reports = qmail_remote(stopped_site, "far.test", "", "a@far.test", "b@far.test")
    assert letters(reports) == expected and reply.encode() in b"".join(reports)


def test_bad_usage_and_broken_control_files_are_reports_too(stopped_site: Site) -> None:
    [usage] = qmail_remote(stopped_site, "far.test", SENDER)
    assert re.fullmatch(rb"D.*\(#5\.3\.5\)\n", usage)
    stopped_site.control("timeoutremote", "soon")
    [broken] = qmail_remote(stopped_site, "far.test", SENDER, "a@far.test")
    assert re.fullmatch(rb"Z.*timeoutremote:1.*\(#4\.3\.0\)\n", broken)


def test_a_large_message_comes_from_a_pipe_or_the_rest_of_a_file(stopped_site: Site) -> None:
    message = LETTER + b".dotted\n" * 100_000 + b"\xf0\xd2\xc9\n"
    path = stopped_site.scratch / "message"
    path.write_bytes(b"already read\n" + message)
    many = [f"r{number}@far.test" for number in range(150)]
    with NextHop() as hop, path.open("rb") as file:
        route_all(stopped_site, hop)
        assert (
            letters(qmail_remote(stopped_site, "far.test", SENDER, *many, message=message)) == "r" * 150 + "K"
        )
        file.seek(len(b"already read\n"))
        command = [
            "softlimit",
            "-m",
            "30000000",
            stopped_site.program("qmail-remote"),
            "far.test",
            "",
            "a@far.test",
        ]
        assert subprocess.check_output(command, stdin=file) == b"r\0" + ACCEPTED + b"\0"
        assert [mail.content for mail in hop.mail] == [message.replace(b"\n", b"\r\n")] * 3
        assert all(f"SIZE={len(message)} BODY=8BITMIME" in mail.mail_command for mail in hop.mail)


def test_timeouts_are_listed_and_cleared(stopped_site: Site) -> None:
    site = stopped_site

    def run(name: str) -> str:
        return subprocess.check_output([site.program(name)], text=True)

    assert run("qmail-tcpto") == run("qmail-tcpok") == ""
    # A listener whose backlog is full leaves further callers unanswered.
    with (
        socket.create_server(("127.0.0.7", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        site.control("smtproutes", f":127.0.0.7:{full.getsockname()[1]}")
        site.control("timeoutconnect", "1")
        site.start()
        site.send("a@far.test")
        assert "timed_out" in wait_for_verdicts(site)[0]
    assert re.fullmatch(r"127\.0\.0\.7 timed out \d+ seconds ago; # recent timeouts: 1\n", run("qmail-tcpto"))
    assert run("qmail-tcpok") == run("qmail-tcpto") == ""
    site.stop()
    assert run("qmail-tcpto") == run("qmail-tcpok") == ""


def start_with_remote(site: Site, script: str) -> Path:
    program = site.scratch / "remote"
    program.write_text(f"#!/bin/bash\n{script}\n")
    program.chmod(0o755)
    site.control("qmailremote", str(program))
    site.start()
    return program


def test_a_wrapper_adds_a_header_and_calls_qmail_remote(stopped_site: Site) -> None:
    site, maildir = stopped_site, stopped_site.add_user("ann")
    with NextHop(replies={"RCPT TO:<gone": "550 5.1.1 who?"}) as hop:
        route_all(site, hop)
        start_with_remote(site, f'{{ echo "X-Signed: $*"; cat; }} | {site.program("qmail-remote")} "$@"')
        body = b"Subject: big\r\n\r\n" + b"line\r\n" * 100_000
        site.send(["a@far.test", "b@far.test", "gone@far.test"], body, sender=f"ann@{DOMAIN}")
        [bounce] = wait_for_mail(maildir)
        assert hop.recipients() == ["a@far.test", "b@far.test"]
        for mail in hop.mail:
            assert mail.content.startswith(
                f"X-Signed: far.test ann@{DOMAIN} {mail.recipients[0]}\r\n".encode()
            )
            assert mail.content.endswith(body)
    assert b"<gone@far.test>:\n127.0.0.1 does not like recipient." in bounce and b"Status: 5.1.1" in bounce
    assert subprocess.check_output([site.program("qmail-tcpto")]) == b""


def test_what_a_program_prints_and_how_it_ends_decide_the_outcome(stopped_site: Site) -> None:
    cases = {
        r"printf 'r\0Kfine\n\0'": "success: fine/",
        r"printf 'Kalone\n\0'": "success: alone/",
        r"printf 'r\0Zlater\n\0'": "deferral: later/",
        r"printf 'Dno\n\0'": "failure: no/",
        r"printf 'sfull\n\0DGiving up\n\0'": "deferral: full/",
        r"printf 'hwho\n\0DGiving up\n\0'": "failure: who/Giving_up/",
        r"printf 'hwho\n\0Kfine\n\0'": "failure: who/",
        r"printf 'r\0Kcut short'": "deferral: .*made_no_report.*",
        "true": "deferral: .*made_no_report.*",
        r"printf 'r\0Kfine\0'; exit 1": "deferral: .*exited_with_1.*",
        "kill -TERM $$": "deferral: .*was_killed.*",
        "head -c 3000000 /dev/zero | tr -c x x": "deferral: [^ ]{1,3100}",
        r"printf 'K%s\0' $(grep SigBlk /proc/self/status | cut -f2)": "success: 0+/",
        r"test -f /dev/stdin && printf 'Kseekable\0'": "success: seekable/",
        r"printf 'K%s\0' $(id -u)": "success: [1-9][0-9]*/",
    }
    branches = "".join(f"{number}@*) {script};;\n" for number, script in enumerate(cases))
    start_with_remote(stopped_site, f"case $3 in\n{branches}esac")
    stopped_site.send([f"{number}@far.test" for number in range(len(cases))])
    for number, expected in enumerate(cases.values()):
        [started] = stopped_site.wait_for_log(rf"^starting delivery (\d+): .* remote {number}@")
        [verdict] = stopped_site.wait_for_log(rf"^delivery {started[1]}: (.*)$")
        assert re.fullmatch(expected, verdict[1])


def test_a_program_that_hangs_or_is_missing_defers(stopped_site: Site) -> None:
    stopped_site.control("timeoutqmailremote", "2")
    program = start_with_remote(stopped_site, "sleep 600 & echo $!; wait")
    stopped_site.send("a@far.test")
    [found] = stopped_site.wait_for_log(r"deferral: (\d+)/.*ran_out_of_time")
    wait_for(lambda: not is_alive(int(found[1])), "its child to be killed")
    program.unlink()
    stopped_site.send("a@other.test")
    stopped_site.wait_for_log("deferral: .*cannot_be_run")
