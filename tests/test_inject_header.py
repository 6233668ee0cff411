"""What qmail-inject makes of a header, seen through -n and through a queue program that records."""

import email
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

import pytest

from harness.site import Site

COMPLETE = b"Date: then\nMessage-ID: <1@x>\nFrom: me@x.test\n"
HEADER_LIMIT = 4 << 20


@dataclass
class Queued:
    sender: bytes
    recipients: list[bytes]
    message: bytes
    warnings: bytes


class Injector:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.recorder = site.scratch / "record"
        self.recorder.write_text('#!/bin/sh\ncat >"$0.message"; exec cat <&1 >"$0.envelope"\n')
        self.recorder.chmod(0o755)
        site.control("me", "mx.test")
        site.control("defaulthost", "host.test")
        site.control("defaultdomain", "domain.test")
        site.control("plusdomain", "plus.test")

    def run(self, message: bytes, *words: str, **variables: str) -> subprocess.CompletedProcess[bytes]:
        self.recorder.with_suffix(".envelope").write_bytes(b"")
        usual = {"PATH": "/usr/bin:/bin", "USER": "al", "QMAILQUEUE": str(self.recorder)}
        command = [self.site.program("qmail-inject"), *words]
        return subprocess.run(command, input=message, capture_output=True, env=usual | variables, check=False)

    def queue(self, message: bytes, *words: str, **variables: str) -> Queued:
        done = self.run(message, *words, **variables)
        assert (done.returncode, done.stdout) == (0, b""), done.stderr
        records = self.recorder.with_suffix(".envelope").read_bytes().split(b"\0")[:-2]
        sender, *recipients = (record[1:] for record in records)
        return Queued(sender, recipients, self.recorder.with_suffix(".message").read_bytes(), done.stderr)

    def refusal(self, message: bytes, *words: str, **variables: str) -> tuple[int, str]:
        done = self.run(message, *words, **variables)
        assert self.recorder.with_suffix(".envelope").read_bytes() == b""
        return done.returncode, done.stderr.decode()


@pytest.fixture(scope="module")
def inject() -> Iterator[Injector]:
    with Site() as site:
        yield Injector(site)


def test_missing_fields_are_added_and_private_ones_removed(inject: Injector) -> None:
    queued = inject.queue(b"Return-Path: <r@box>\nBCC: b\nContent-Length: 3\nSubject: s\n\nhi")
    assert (queued.sender, queued.recipients) == (b"r@box.domain.test", [b"b@host.test"])
    assert re.fullmatch(
        rb"Date: \d+ \w{3} \d{4} [\d:]{8} -0000\nMessage-ID: <\d{14}\.\d+\.qmail@mx\.test>\n"
        rb"From: al@host\.test\nCc: recipient list not shown: ;\nSubject: s\n\nhi\n",
        queued.message,
    )


def test_a_resent_message_goes_by_its_resent_fields(inject: Injector) -> None:
    queued = inject.queue(b"To: old\nResent-Bcc: new\n\n")
    assert queued.recipients == [b"new@host.test"]
    added = ["Resent-Date", "Resent-Message-ID", "Resent-From", "Resent-Cc"]
    assert email.message_from_bytes(queued.message).keys() == [*added, "To"]


@pytest.mark.parametrize(
    ("words", "wanted"),
    [("", "head"), ("arg", "arg"), ("-a arg", "arg"), ("-h arg", "head"), ("-H head -n", "head -n head")],
)
def test_options_choose_the_recipients(inject: Injector, words: str, wanted: str) -> None:
    recipients = inject.queue(b"To: head\n\n", *words.split()).recipients
    assert recipients == [f"{name}@host.test".encode() for name in wanted.split()]


@pytest.mark.parametrize(
    ("given", "written", "recipients"),
    [
        ("a b@box", "a@host.test, b@box.domain.test", ["a@host.test", "b@box.domain.test"]),
        ("a@lab+, b+", "a@lab.plus.test, b+@host.test", ["a@lab.plus.test", "b+@host.test"]),
        ("<@x,@y:a@b.c.>, d@", "<a@b.c>, d@host.test", ["a@b.c", "d@host.test"]),
        ("a@[192.0.2.1], b@[]", "a@[192.0.2.1], b@[]", ["a@[192.0.2.1]", "b@[]"]),
        ("team:a@b.c,d@e.f;", "team: a@b.c, d@e.f;", ["a@b.c", "d@e.f"]),
        ('(x (y)) "a \\"b"@c.d', '"a \\"b"@c.d (x (y))', ['a "b@c.d']),
        ("John Q. Public <a@b.c>", "John Q. Public <a@b.c>", ["a@b.c"]),
        ("builder[bot] <a@b.c>", "builder[bot] <a@b.c>", ["a@b.c"]),
        ('"Doe,\n Jo (HR)" <a@b.c>, <>', '"Doe,\n Jo (HR)" <a@b.c>, <>', ["a@b.c"]),
        ("иван@пример.рф", "иван@пример.рф", ["иван@пример.рф"]),
    ],
)
def test_addresses_are_completed(inject: Injector, given: str, written: str, recipients: list[str]) -> None:
    queued = inject.queue(COMPLETE + f"To: {given}\n\n".encode())
    assert queued.message == COMPLETE + f"To: {written}\n\n".encode()
    assert sorted(recipient.decode() for recipient in queued.recipients) == recipients


@pytest.mark.parametrize(
    ("name", "charset"),
    [
        ("Иван А. Петров", "utf-8"),
        ("Иван А. Петров", "koi8-r"),
        ("Юля Яшина", "cp1251"),
        ("张伟 (销售)", "utf-8"),
        ("张伟", "gbk"),
        # These hold the bytes of a backslash, of brackets and of an @.
        ('"許功"', "big5"),
        ("也乞 一 功", "big5"),
        ('"能"', "shift_jis"),
    ],
)
def test_a_name_keeps_its_bytes(inject: Injector, name: str, charset: str) -> None:
    text = f"Date: d\nMessage-ID: m\nFrom: {name} <a@b.c>\nTo: {name} <d@e.f>\nSubject: {name}\n\n{name}\n"
    queued = inject.queue(text.encode(charset))
    assert (queued.message, queued.recipients) == (text.encode(charset), [b"d@e.f"])


def test_long_fields_are_folded(inject: Injector) -> None:
    addresses = [f"user{number}@example.test" for number in range(50_000)]
    name = "\n ".join(["=?utf-8?b?0JjQstCw0L3QmNCy0LDQvdCY0LLQsNC9?="] * 30)
    queued = inject.queue(f"To: {','.join(addresses)}\nReply-To: {name} <a@b.c>\n\n".encode())
    assert sorted(queued.recipients) == sorted(address.encode() for address in addresses)
    assert max(map(len, queued.message.splitlines())) <= 78


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (b"A: b\r\n c\r\n\r\nd\re\r\n.\r\nf", b"A: b\n c\n\nd\re\n.\nf\n"),
        (b"A: b\nno field\nC: d\n", b"A: b\n\nno field\nC: d\n"),
        (b"From me today\nA : b", b"MBOX-Line: From me today\nA : b\n"),
        (b"", b""),
    ],
)
def test_where_the_header_and_its_lines_end(inject: Injector, given: bytes, wanted: bytes) -> None:
    start = COMPLETE + b"To: a@b.c\n"
    assert inject.run(start + given, "-n").stdout == b"Return-Path: <al@host.test>\n" + start + wanted


@pytest.mark.parametrize(
    ("variables", "sender", "author"),
    [
        ({"MAILUSER": "o d", "MAILHOST": "box"}, r"o d@box\.domain\.test", '"o d"@box.domain.test'),
        ({"QMAILSUSER": "s", "QMAILSHOST": "h.test"}, r"s@h\.test", "al@host.test"),
        ({"NAME": "x", "QMAILNAME": 'Аля "A"'}, r"al@host\.test", '"Аля \\"A\\"" <al@host.test>'),
        ({"NAME": "a)", "QMAILINJECT": "fsc"}, r"al@host\.test", "al@host.test (a\\))"),
        ({"QMAILINJECT": "fsmr"}, r"al-\d+\.\d+-@host\.test-@\[\]", "al@host.test"),
        ({"QMAILDEFAULTHOST": "h+", "QMAILPLUSDOMAIN": "p"}, r"al@h\.p", "al@h.p"),
    ],
)
def test_variables_name_the_sender(
    inject: Injector, variables: dict[str, str], sender: str, author: str
) -> None:
    queued = inject.queue(b"From: x\nReturn-Path: y\nTo: z\n\n", **{"QMAILINJECT": "fs"} | variables)
    assert re.fullmatch(sender, queued.sender.decode())
    assert re.findall("^From: (.*)", queued.message.decode(), re.MULTILINE) == [author]


def test_the_null_sender(inject: Injector) -> None:
    assert inject.queue(b"Return-Path: x\n\n", "-f", "", "a").sender == b""
    assert inject.queue(b"Return-Path: <>\n\n", "a", QMAILINJECT="r").sender == b""


def test_mail_to_a_subscribed_list_gets_followups(inject: Injector) -> None:
    lists = inject.site.scratch / "lists"
    lists.write_text("# mine\nList@x.test\n")
    to_list = inject.queue(b"To: list@x.test, b\nBcc: c\n\n", QMAILMFTFILE=str(lists))
    assert b"\nMail-Followup-To: list@x.test,\n  b@host.test\nTo: " in to_list.message
    assert b"Followup" not in inject.queue(b"To: b\n\n", QMAILMFTFILE=str(lists)).message


@pytest.mark.parametrize("text", ["x\nEvil: y", "x\rEvil: y", 'x\\\n"\n\nEvil: y', '"x\nEvil: y"'])
def test_no_variable_adds_a_field(inject: Injector, text: str) -> None:
    for letters in ("", "c"):
        message = inject.queue(b"\nbody\n", "a", NAME=text, QMAILINJECT=letters).message
        assert [line[:3] for line in message.splitlines()] == [b"Dat", b"Mes", b"Fro", b"Cc:", b"", b"bod"]
    hosts = ["QMAILHOST", "QMAILSHOST", "QMAILIDHOST", "QMAILDEFAULTHOST", "QMAILDEFAULTDOMAIN"]
    for variable in ["USER", "QMAILSUSER", "QMAILPLUSDOMAIN", *hosts]:
        assert inject.refusal(b"", "a", **{variable: text})[0] == 100


def test_an_unparsable_recipient_field_passes_with_a_warning(inject: Injector) -> None:
    message = COMPLETE + b'To: "open <a@b.c>\nCc: d@e.f\n\n'
    queued = inject.queue(message)
    assert (queued.message, queued.recipients) == (message, [b"d@e.f"])
    assert b"a quotation is not closed" in queued.warnings
    assert inject.queue(message, "g").warnings == b""
    assert inject.queue(b"To: a@b.c>\n\n").recipients == [b"a@b.c"]


@pytest.mark.parametrize(
    ("message", "words", "cause"),
    [
        (b"Subject: s\n\n", [], "no recipients"),
        (b"To: a\n\n", ["-a"], "no recipients"),
        (b"To: nobody:;, <>\n\n", [], "no recipients"),
        (b"From: (a\n\n", ["a"], "a ( is not closed"),
        (b"Reply-To: a\\\n\n", ["a"], "a backslash ends a line"),
        (b"", ["a\nb"], "line break"),
        (b"", ["-z"], "usage"),
        (b"", ["-f"], "usage"),
    ],
)
def test_bad_input_is_refused(inject: Injector, message: bytes, words: list[str], cause: str) -> None:
    status, text = inject.refusal(message, *words)
    assert status == 100 and cause in text


def test_the_header_has_a_limit(inject: Injector) -> None:
    longest = b"A: " + b"x" * (HEADER_LIMIT - 4) + b"\n"
    assert inject.queue(longest + b"\nbody\n", "a").message.endswith(longest + b"\nbody\n")
    for message in (b"A" + longest, longest + b" more\n", b"A: b\n" * (HEADER_LIMIT // 4)):
        status, text = inject.refusal(message, "a")
        assert status == 100 and str(HEADER_LIMIT) in text


def test_the_body_streams_even_as_one_line(inject: Injector) -> None:
    command = 'head -c 100000000 /dev/zero | softlimit -m 16000000 "$0" -n | wc -c'
    counted = subprocess.check_output(["sh", "-c", command, inject.site.program("qmail-inject")])
    assert int(counted) > 100_000_000


def test_control_files_are_read_as_meant_or_named(stopped_site: Site) -> None:
    inject = Injector(stopped_site)
    (stopped_site.root / "control/defaulthost").write_bytes(b"\xef\xbb\xbfsaved.test\r\n")
    assert inject.queue(b"", "a").recipients == [b"a@saved.test"]
    stopped_site.control("idhost", "two names")
    status, text = inject.refusal(b"", "a")
    assert status == 111 and "control/idhost:1" in text
