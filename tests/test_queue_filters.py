"""QMAILQUEUE for the daemons: mail from smtpd, forwards and bounces."""

import re
import smtplib

import pytest

from harness.site import DOMAIN, HOST, MESSAGE, SENDER, STRANGER, Site, wait_for_mail
from harness.system import IS_ROOT
from harness.users import assign_homes

ANN = f"ann@{DOMAIN}"


def start_with_filter(site: Site, script: str, monkeypatch: pytest.MonkeyPatch) -> None:
    program = site.scratch / "filter"
    program.write_text(f"#!/bin/bash\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("QMAILQUEUE", str(program))
    site.start()


def test_mail_its_forward_and_its_bounce_each_pass_once(
    stopped_site: Site, monkeypatch: pytest.MonkeyPatch
) -> None:
    site, maildir = stopped_site, stopped_site.add_user("ann")
    [home] = assign_homes(site, "bob")
    home.write(".qmail", f"&{ANN}\n")
    home.write(".qmail-gone", "|exit 100\n")
    facts = "$# ${TCPREMOTEIP-none} ${RELAYCLIENT+relay} $(grep SigBlk /proc/self/status | cut -f2)"
    start_with_filter(site, f'{{ echo "X-Filter: {facts}"; cat; }} | bin/qmail-queue', monkeypatch)
    site.send([home.address, f"bob-gone@{HOST}"], sender=ANN)
    bounce, forward = sorted(wait_for_mail(maildir, 2), key=lambda mail: b"failure notice" not in mail)
    for mail in (bounce, forward):
        assert re.findall(rb"X-Filter: (.*) 0+\n", mail) == [b"0 none ", b"0 127.0.0.1 relay"]
    assert not IS_ROOT or (b"invoked for bounce" in bounce and f"by uid {home.uid}".encode() in forward)


def test_the_exit_status_decides_the_reply(stopped_site: Site, monkeypatch: pytest.MonkeyPatch) -> None:
    cases = {
        "exit 11": (554, "5.1.3"),
        "exit 115": (554, "5.1.3"),
        "exit 31": (554, "5.3.0"),
        "exit 40": (554, "5.3.0"),
        "exit 1": (451, "4.3.0"),
        "exit 53": (451, "4.3.0"),
        "exit 71": (451, "4.3.0"),
        "exit 73": (451, "4.4.1"),
        "exit 82": (451, "4.3.0"),
        "kill -TERM $$": (451, "4.3.0"),
        "printf 'Dit has a virus' >&6; exit 82": (554, "it has a virus"),
        "printf 'Zthe scanner is busy' >&4; exit 82": (451, "the scanner is busy"),
        r"printf 'Dno\r\n250 yes' >&4; exit 88": (554, "no  250 yes"),
    }
    stopped_site.add_user("ann")
    branches = "".join(f"{number}) {script};;\n" for number, script in enumerate(cases))
    start_with_filter(stopped_site, f"case $(tail -1) in\n{branches}esac", monkeypatch)
    with stopped_site.smtp(STRANGER) as client:
        for number, (script, (code, text)) in enumerate(cases.items()):
            with pytest.raises(smtplib.SMTPDataError) as refusal:
                client.sendmail(SENDER, ANN, MESSAGE + f"{number}\r\n".encode())
            assert refusal.value.smtp_code == code and text in str(refusal.value.smtp_error), script
    assert not stopped_site.queue()


def test_a_refused_forward_fails_or_waits_and_a_refused_bounce_is_kept(
    stopped_site: Site, monkeypatch: pytest.MonkeyPatch
) -> None:
    site = stopped_site
    [home] = assign_homes(site, "bob")
    home.write(".qmail-default", "&someone@far.test\n")
    script = """test "$TCPREMOTEIP" && exec bin/qmail-queue
    case $(head -1) in
    *bob-hard*) printf 'Dnot that one' >&6; exit 82;;
    *) exit 71;;
    esac"""
    start_with_filter(site, script, monkeypatch)
    site.send(f"bob-soft@{HOST}")
    site.wait_for_log(r"deferral: .*\(#4\.3\.0\)")
    site.send(f"bob-hard@{HOST}")
    site.wait_for_log("failure: .*not_that_one")
    site.wait_for_log("^warning: .*cannot queue the bounce")
    assert len(site.queue()) == 2


@pytest.mark.parametrize("size", [10, 300_000])
def test_a_filter_that_hangs_is_killed(
    stopped_site: Site, monkeypatch: pytest.MonkeyPatch, size: int
) -> None:
    site = stopped_site
    site.add_user("ann")
    site.control("timeoutqmailqueue", "1")
    start_with_filter(site, "sleep 500", monkeypatch)
    with pytest.raises(RuntimeError, match="451"):
        site.send(ANN, b"x" * size)
    assert "sleep" not in site.processes().values()


def test_a_script_in_place_of_qmail_queue_sees_all_mail(stopped_site: Site) -> None:
    site, maildir = stopped_site, stopped_site.add_user("ann")
    [home] = assign_homes(site, "bob")
    home.write(".qmail", f"&{ANN}\n")
    program = site.root / "bin/qmail-queue"
    original = program.rename(program.with_suffix(".orig"))
    program.write_text(f"#!/bin/sh\n(echo X-Wrapped: yes; cat) | ${{QMAILQUEUE:-{original}}}\n")
    program.chmod(0o755)
    site.start()
    site.send(home.address)
    assert wait_for_mail(maildir)[0].count(b"X-Wrapped") == 2
    assert site.admin("check") == "No faults found.\n"
    (site.root / "bin/qmail-local").unlink()
    (site.root / "bin/qmail-local").write_text("#!/bin/sh\n")
    assert "bin/qmail-local is a script" in site.command("check").stderr


def test_the_reply_the_log_and_the_header_agree_on_qp(
    stopped_site: Site, monkeypatch: pytest.MonkeyPatch
) -> None:
    site, maildir = stopped_site, stopped_site.add_user("ann")
    start_with_filter(site, "exec bin/qmail-queue", monkeypatch)
    number = site.send(ANN)
    assert f"Received: (qmail {number} invoked".encode() in wait_for_mail(maildir)[0]
    assert f"> qp {number} uid" in site.log()
