"""QMQP and QMTP: the one-shot servers, the daemon's ports, and qmail-qmqpc."""

import contextlib
import re
import socket
import subprocess
from collections.abc import Iterator

import pytest

from harness.site import DOMAIN, SENDER, STRANGER, TRUSTED, Site, wait_for_mail
from harness.system import free_port, is_listening, wait_for
from harness.tcpserver import Recorder, compile_rules, run_once, tcpserver
from harness.wire import ALICE, as_sent

TEXT = b"Subject: hello\n\nHello.\n"
FAR = "someone@elsewhere.test"


def net(*items: bytes | str) -> bytes:
    encoded = (item.encode() if isinstance(item, str) else item for item in items)
    return b"".join(b"%d:%s," % (len(item), item) for item in encoded)


def qmqp(*recipients: str, text: bytes = TEXT, sender: str = SENDER) -> bytes:
    return net(net(text, sender, *recipients))


def qmtp(*recipients: str, text: bytes = b"\n" + TEXT, sender: str = SENDER) -> bytes:
    return net(text, sender, net(*recipients))


def replies(output: bytes) -> list[str]:
    """The letter of each, and its status code if it has one."""
    found = []
    while output:
        length, output = output.split(b":", 1)
        reply, comma, output = output[: int(length)].decode(), output[int(length)], output[int(length) + 1 :]
        assert comma == ord(",")
        found.append(reply[0] + "".join(re.findall(r"\(#(.*)\)", reply)))
    return found


def ask(port: int, source: str, request: bytes) -> list[str]:
    with socket.create_connection(("127.0.0.1", port), 60, (source, 0)) as client:
        client.sendall(request)
        client.shutdown(socket.SHUT_WR)
        with client.makefile("rb") as answer:
            return replies(answer.read())


@pytest.fixture(params=["daemon", "one-shot"])
def ports(request: pytest.FixtureRequest, stopped_site: Site) -> Iterator[dict[str, int]]:
    site = stopped_site
    with contextlib.ExitStack() as servers:
        if request.param == "daemon":
            found = {"qmqp": free_port(), "qmtp": free_port()}
            listed = {"smtp": site.port, **found}
            site.control("listen", *(f"{name} 127.0.0.1:{port}" for name, port in listed.items()))
        else:
            found = {
                name: servers.enter_context(tcpserver(site, f"qmail-{name}d")).port
                for name in ("qmqp", "qmtp")
            }
        site.start()
        site.wait_until_ready()
        yield found


def run_client(site: Site, text: bytes, envelope: bytes) -> int:
    path = site.scratch / "envelope"
    path.write_bytes(envelope)
    with path.open("rb") as source:
        return subprocess.run(
            [site.program("qmail-qmqpc")], input=text, stdout=source, check=False
        ).returncode


def test_postfixs_client_delivers(stopped_site: Site, ports: dict[str, int]) -> None:
    maildir = stopped_site.add_user("alice")
    command = ["qmqp-source", "-m", "6", "-s", "3", "-l", "400000", "-f", SENDER, "-t", ALICE, "-M", "a.test"]
    subprocess.run([*command, f"inet:127.0.0.1:{ports['qmqp']}"], check=True)
    for delivered in wait_for_mail(maildir, 6):
        assert b" with QMQP; " in delivered and len(as_sent(delivered)) == 400_000


def test_qmqp_needs_an_explicit_allow(stopped_site: Site, ports: dict[str, int]) -> None:
    site, port = stopped_site, ports["qmqp"]
    assert ask(port, STRANGER, qmqp(ALICE, text=TEXT * 100_000)) == ["D5.7.1"]
    table = compile_rules(site, "127.0.1.:allow", ":allow")
    site.control("tcprules", f"smtp {table}")
    assert ask(port, "127.0.1.5", qmqp(FAR)) == ["D5.7.1"]
    site.control("tcprules", f"qmqp {table}", f"qmtp {table}")
    assert ask(port, STRANGER, qmqp(FAR)) == ["D5.7.1"]
    assert ask(ports["qmtp"], "127.0.1.5", qmtp(FAR)) == ["D5.7.1"]
    assert not site.queue()
    assert ask(port, "127.0.1.5", qmqp(FAR)) == ask(port, TRUSTED, qmqp(FAR)) == ["K"]


def test_qmtp_answers_for_each_recipient_of_each_message(stopped_site: Site, ports: dict[str, int]) -> None:
    maildir = stopped_site.add_user("alice")
    stopped_site.control("databytes", str(len(TEXT)))
    requests = [
        qmtp(FAR, ALICE, f"bob@{DOMAIN}", "a\0b", "a" * 1000),
        qmtp(ALICE, text=b"\r" + TEXT.replace(b"\n", b"\r\n")),
        qmtp(ALICE, FAR, text=b"\n" + TEXT + b"x"),
        qmtp(),
        qmtp("root@[127.0.0.1]"),
        qmtp(ALICE, sender="a\0b"),
    ]
    expected = ["D5.7.1", "K", "D5.1.1", "D5.1.3", "D5.1.3", "K", "D5.3.4", "D5.7.1", "D5.7.1", "D5.1.7"]
    assert ask(ports["qmtp"], STRANGER, b"".join(requests)) == expected
    stopped_site.wait_for_empty_queue()
    assert [as_sent(delivered) for delivered in wait_for_mail(maildir, 2)] == [TEXT, TEXT]


def test_relayclient_allows_both_and_only_qmtp_adds_it(stopped_site: Site) -> None:
    queue = Recorder(stopped_site)
    variables = {"RELAYCLIENT": ".fixup", "QMAILQUEUE": queue.program}
    for program, request, recipient in [
        ("qmail-qmqpd", qmqp(FAR), FAR),
        ("qmail-qmtpd", qmtp(FAR), f"{FAR}.fixup"),
    ]:
        done = run_once(stopped_site, program, request, **variables)
        assert (done.returncode, replies(done.stdout)) == (0, ["K"])
        assert queue.envelope() == f"F{SENDER}\0T{recipient}\0\0".encode()


def test_bad_requests_queue_nothing(stopped_site: Site) -> None:
    for program, request, status, answer in [
        ("qmail-qmqpd", qmqp(FAR)[:-1], 0, []),
        ("qmail-qmqpd", qmqp(FAR)[:-1] + b";", 100, []),
        ("qmail-qmqpd", b"EHLO client.test\r\n", 100, []),
        ("qmail-qmqpd", b"5:9:abcdefghi,", 100, []),
        ("qmail-qmqpd", b"9" * 30, 111, []),
        ("qmail-qmqpd", qmqp(FAR, "a" * 1000), 0, ["D5.1.3"]),
        ("qmail-qmtpd", b"0:,", 100, []),
        ("qmail-qmtpd", qmtp(FAR, text=b"unmarked"), 100, []),
        ("qmail-qmtpd", qmtp(*[""] * 20_001), 111, []),
    ]:
        done = run_once(stopped_site, program, request, RELAYCLIENT="")
        assert (done.returncode, replies(done.stdout)) == (status, answer), request[:50]
    assert not stopped_site.queue()


def test_the_client_takes_the_first_server_that_connects(stopped_site: Site) -> None:
    site, port, envelope = stopped_site, free_port(), f"F{SENDER}\0T{FAR}\0\0".encode()
    assert run_client(site, TEXT, envelope) == 55
    site.control("qmqpservers", f"127.0.0.1:{free_port()}", "not.an.address", f"127.0.0.1:{port}")
    assert run_client(site, TEXT, envelope) == 73
    with subprocess.Popen(["qmqp-sink", f"inet:127.0.0.1:{port}", "5"]) as sink:
        try:
            wait_for(lambda: is_listening(port), "qmqp-sink")
            assert [run_client(site, TEXT, one) for one in (envelope, envelope[:-1], b"X\0\0")] == [0, 54, 91]
        finally:
            sink.terminate()


@pytest.mark.parametrize(("queue_status", "status"), [(0, 0), (31, 31), (53, 71)])
def test_the_client_passes_on_the_message_and_the_verdict(
    stopped_site: Site, queue_status: int, status: int
) -> None:
    site, queue = stopped_site, Recorder(stopped_site, f"exit {queue_status}")
    text, envelope = TEXT * 200_000, f"F\0T{FAR}\0T{ALICE}\0\0".encode()
    with tcpserver(site, "qmail-qmqpd", variables={"QMAILQUEUE": queue.program}) as front:
        site.control("qmqpservers", f"127.0.0.1:{front.port}")
        assert run_client(site, text, envelope) == status
    assert (queue.message().split(b"\n", 2)[2], queue.envelope()) == (text, envelope)
