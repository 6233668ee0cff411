"""Mail crosses to and from other people's software byte for byte."""

import re
import subprocess
from pathlib import Path
from smtplib import SMTP

import pytest

from harness.postfix import Postfix
from harness.site import SENDER, STRANGER, Site, wait_for_mail
from harness.wire import ALICE, all_delivered, as_sent, self_signed, stored, trusting_context

SAMPLES = [path.read_bytes() for path in sorted(Path(__file__).with_name("messages").glob("*.eml"))]

HEADER = b"From: a@a.test\r\nTo: b@b.test\r\nSubject: test\r\n\r\n"
DOTS = HEADER + b".\r\n..\r\n.a\r\n \r\n\r\n.\r\n"
EIGHT_BIT = HEADER + bytes(range(128, 256)) + "\r\nПривет, 你好\r\n".encode()
LARGE = HEADER + b"".join(b".%d \xff%s\r\n" % (n, b"x" * (n % 150)) for n in range(40_000))


@pytest.mark.parametrize("uses_tls", [False, True], ids=["clear", "tls"])
def test_smtplib(site: Site, uses_tls: bool) -> None:
    maildir = site.add_user("alice")
    messages = [*SAMPLES, DOTS, EIGHT_BIT, LARGE]
    with site.smtp(STRANGER) as client:
        if uses_tls:
            client.starttls(context=trusting_context())
        for message in messages:
            client.sendmail(SENDER, ALICE, message, ["BODY=8BITMIME"])
    assert all_delivered(site, maildir) == sorted(map(stored, messages))


@pytest.mark.parametrize("options", [[], ["--tls", "--pipeline"], ["--pipeline"]], ids=" ".join)
def test_swaks(site: Site, options: list[str]) -> None:
    maildir = site.add_user("alice")
    messages = [*SAMPLES, DOTS]
    command = ["swaks", "--server", f"127.0.0.1:{site.port}", "--helo", "client.test", *options]
    command += ["--from", SENDER, "--to", ALICE, "--silent", "2", "--no-data-fixup", "--data", "-"]
    for message in messages:
        # Its fix-ups would rewrite the samples. Without them it adds only the last CRLF.
        subprocess.run(command, input=re.sub(rb"(?m)^\.", b"..", message) + b".", check=True)
    assert all_delivered(site, maildir) == sorted(map(stored, messages))
    assert all((b" with ESMTPS; " in one) == ("--tls" in options) for one in wait_for_mail(maildir))


@pytest.mark.root
@pytest.mark.parametrize("uses_tls", [False, True], ids=["clear", "tls"])
def test_postfix_both_ways(site: Site, uses_tls: bool) -> None:
    maildir = site.add_user("alice")
    # Postfix would fold the long lines.
    settings = {"smtp_line_length_limit": "0"}
    if uses_tls:
        pem = site.scratch / "postfix.pem"
        pem.write_text("".join(self_signed("postfix.peer.test")))
        settings |= {"smtpd_tls_chain_files": str(pem)}
        settings |= {"smtpd_tls_security_level": "encrypt", "smtp_tls_security_level": "encrypt"}
    messages = [*SAMPLES, DOTS, EIGHT_BIT, LARGE]
    expected = sorted(map(stored, messages))

    with Postfix("peer.test", ["bob"], site.port, None, **settings) as postfix:
        site.control("smtproutes", f"peer.test:127.0.0.1:{postfix.port}")
        with SMTP("127.0.0.1", postfix.port, "client.test", timeout=60) as client:
            if uses_tls:
                client.starttls(context=trusting_context())
            for message in messages:
                client.sendmail("bob@peer.test", ALICE, message, ["BODY=8BITMIME"])
                site.send("bob@peer.test", message, ALICE, ["BODY=8BITMIME"])
        here = wait_for_mail(maildir, len(messages))
        there = wait_for_mail(postfix.maildir("bob"), len(messages))

    assert sorted(as_sent(one, hosts_before=1) for one in here) == expected
    there = [re.sub(rb"X-Original-To: .*\n", b"", one, count=1) for one in there]
    assert sorted(as_sent(one, hosts_before=1) for one in there) == expected
    secured = (re.search(rb" with (\w+)", one) for one in here + there)
    assert {bool(found and found[1].endswith(b"SMTPS")) for found in secured} == {uses_tls}
