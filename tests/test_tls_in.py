"""STARTTLS on the way in, and the certificates behind it."""

import ssl
from pathlib import Path

from harness.site import MESSAGE, Site, wait_for_mail
from harness.system import wait_for
from harness.wire import ALICE, Wire, as_sent, self_signed, stored, trusting_context


def install(path: Path, pem: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    fresh = path.with_suffix(".new")
    fresh.touch(0o600)
    fresh.write_text(pem)
    fresh.rename(path)


def serves(site: Site, certificate: str, name: str | None = None) -> bool:
    with Wire(site) as wire:
        assert wire.ask("STARTTLS") == 220
        return wire.handshake(name=name).getpeercert(True) == ssl.PEM_cert_to_DER_cert(certificate)


def test_mail_arrives_over_both_versions_of_tls(site: Site) -> None:
    maildir = site.add_user("alice")
    message = MESSAGE + b".line\r\n" * 100_000
    for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3):
        context = trusting_context()
        context.minimum_version = context.maximum_version = version
        with Wire(site) as wire:
            assert wire.pipeline("STARTTLS now", "STARTTLS") == [501, 220]
            wire.handshake(context)
            assert wire.ask("EHLO client.test") == 250 and "STARTTLS" not in wire.text
            assert (wire.ask("STARTTLS"), wire.mail(message), wire.ask("QUIT")) == (503, 250, 221)
            assert wire.is_closed()
    for delivered in wait_for_mail(maildir, 2):
        assert b" with ESMTPS; " in delivered
        assert as_sent(delivered) == stored(message)


def test_nothing_sent_in_clear_counts_after_the_handshake(site: Site) -> None:
    maildir = site.add_user("alice")
    with Wire(site) as wire:
        assert (wire.ask("EHLO in-clear.test"), wire.verdict(ALICE)) == (250, 250)
        wire.send(b"STARTTLS\r\nHELO injected.test\r\nMAIL FROM:<injected@evil.test>\r\n")
        assert wire.reply() == 220
        wire.handshake()
        assert wire.pipeline("DATA", f"RCPT TO:<{ALICE}>") == [503, 503]
        assert wire.mail() == 250
    assert b"HELO" not in wait_for_mail(maildir)[0]


def test_a_failed_handshake_never_falls_back_to_clear(site: Site) -> None:
    with Wire(site) as wire:
        assert wire.ask("STARTTLS") == 220
        wire.send(b"NOOP\r\n")
        assert b"250" not in b"".join(iter(lambda: wire.socket.recv(1000), b""))
    site.wait_for_log("TLS failed")


def test_tickets_resume_a_session_unless_they_are_turned_off(site: Site) -> None:
    context = trusting_context()

    def connect(session: ssl.SSLSession | None) -> tuple[ssl.SSLSession, bool]:
        with Wire(site) as wire:
            assert wire.ask("STARTTLS") == 220
            secure = wire.handshake(context, session=session)
            assert wire.ask("NOOP") == 250 and secure.session
            return secure.session, bool(secure.session_reused)

    session, _ = connect(None)
    assert session.has_ticket and connect(session)[1]
    site.control("tlstickets", "0")
    assert not connect(None)[0].has_ticket


def test_no_ticket_comes_before_the_clients_finished(site: Site) -> None:
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = trusting_context().wrap_bio(incoming, outgoing)
    with Wire(site) as wire:
        assert wire.ask("STARTTLS") == 220
        while True:
            try:
                client.do_handshake()
                break
            except ssl.SSLWantReadError:
                wire.send(outgoing.read())
                incoming.write(wire.socket.recv(65536))
        # The client's Finished is still unsent, and a ticket would have come with the server's.
        assert client.version() == "TLSv1.3"
        assert outgoing.pending and not incoming.pending
        wire.send(outgoing.read())
        assert wire.socket.recv(65536)


def test_a_renewed_certificate_is_used_and_a_broken_one_is_not(site: Site) -> None:
    path, servers = site.root / "control/servercert.pem", site.pids("smtpd")
    key, certificate = self_signed("renewed.test", "rsa:2048")
    install(path, certificate + key)
    wait_for(lambda: serves(site, certificate), "the renewed certificate", pause=0.1)
    _, other = self_signed("other.test")
    for count, broken in enumerate([key + other, (key + certificate)[:-200]], 1):
        install(path, broken)
        site.wait_for_log("control/servercert.pem.*keeping the last good certificate", count)
        assert serves(site, certificate)
    assert site.pids("smtpd") == servers


def test_the_name_that_the_client_asks_for_chooses_the_certificate(stopped_site: Site) -> None:
    site, default, named = stopped_site, self_signed("default.test"), self_signed("mx.other.test")
    install(site.root / "control/servercert.pem", "".join(default))
    site.start()
    assert serves(site, default[1], "mx.other.test")
    install(site.root / "control/servercerts/mx.other.test/servercert.pem", "".join(named))
    wait_for(lambda: serves(site, named[1], "MX.Other.test"), "the named certificate", pause=0.1)
    assert serves(site, default[1], "unknown.test") and serves(site, default[1])


def test_starttls_is_not_offered_without_a_certificate(stopped_site: Site) -> None:
    (stopped_site.root / "control/servercert.pem").unlink()
    stopped_site.start()
    with Wire(stopped_site) as wire:
        assert wire.ask("EHLO client.test") == 250 and "STARTTLS" not in wire.text
        assert wire.ask("STARTTLS") == 502
