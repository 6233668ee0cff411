"""Logging in to a relay, the TLS that this demands, and the address that mail leaves from."""

import base64
import contextlib
import ssl
import subprocess
from pathlib import Path

import pytest

from harness.next_hop import NextHop, Session
from harness.remote import qmail_remote
from harness.sending import wait_for_verdicts
from harness.site import SENDER, Site

PASSWORD = "s3cret #|: word"
FAR = "192.0.2.1"


def encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def plain(user: str, password: str = PASSWORD) -> str:
    return "AUTH PLAIN " + encoded(f"\0{user}\0{password}")


class Relay(NextHop):
    """Takes any PLAIN login. On port 465, TLS comes first."""

    def __init__(self, address: str = "127.0.0.1", port: int = 0, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(address, port, {"AUTH PLAIN ": "235 welcome"}, ["AUTH LOGIN PLAIN"], tls)

    def serve(self, session: Session) -> None:
        with contextlib.suppress(OSError):
            if self.tls and self.port == 465:
                session.connection = self.tls.wrap_socket(session.connection, server_side=True)
            super().serve(session)


def certify(site: Site, name: str, address: str, issuer: Path | None = None) -> tuple[Path, ssl.SSLContext]:
    path = site.scratch / f"{name}.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    request += f" -subj /CN={name} -addext subjectAltName=IP:{address} -out {path} -keyout {path}.key"
    if issuer:
        request += f" -CA {issuer} -CAkey {issuer}.key -addext basicConstraints=CA:FALSE"
    subprocess.run(request.split(), check=True, capture_output=True)
    path.chmod(0o644)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path, f"{path}.key")
    return path, context


def trust(site: Site, host: str, certificate: Path) -> None:
    (site.root / "control/tlshosts").mkdir(exist_ok=True)
    site.control(f"tlshosts/{host}.pem", certificate.read_text())


def send(site: Site, sender: str = SENDER) -> str:
    return qmail_remote(site, "far.test", sender, "a@far.test")[-1].decode()


@pytest.fixture
def authority(stopped_site: Site, monkeypatch: pytest.MonkeyPatch) -> Path:
    """The system's only root. FAR joins the test's own network, as an address that is not loopback."""
    subprocess.run(["ip", "address", "add", FAR, "dev", "lo"], check=True)
    path, _ = certify(stopped_site, "authority", FAR)
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    return path


@pytest.mark.parametrize("login", [f"|ann|{PASSWORD}", f" ann\t{PASSWORD}"])
def test_both_ways_to_write_a_login(stopped_site: Site, login: str) -> None:
    with Relay() as relay:
        stopped_site.control("smtproutes", f":{relay.route}{login}")
        assert send(stopped_site).startswith("K")
        assert relay.commands("AUTH") == [plain("ann")]


def test_login_is_used_where_plain_is_not_offered(stopped_site: Site) -> None:
    replies = {
        "AUTH LOGIN": "334 VXNlcm5hbWU6",
        encoded("ann"): "334 UGFzc3dvcmQ6",
        encoded(PASSWORD): "235 ok",
    }
    with NextHop(replies=dict(replies), extensions=["AUTH=LOGIN"]) as hop:
        stopped_site.control("smtproutes", f":{hop.route}|ann|{PASSWORD}")
        assert send(stopped_site).startswith("K")
        assert hop.commands()[1:4] == list(replies)
        hop.extensions = ["AUTH CRAM-MD5"]
        assert "(#4.7.4)" in send(stopped_site)


def test_a_refused_login_defers_and_shows_no_password(site: Site) -> None:
    with Relay() as relay:
        relay.replies["AUTH PLAIN "] = f"535 5.7.8 {plain('ann')} means {PASSWORD}"
        site.control("smtproutes", f":{relay.route}|ann|{PASSWORD}")
        site.send("a@far.test")
        [verdict] = wait_for_verdicts(site)
        assert verdict.startswith("deferral") and verdict.endswith("AUTH_PLAIN_[hidden]_means_[hidden]/")
        assert not relay.commands("MAIL")


@pytest.mark.parametrize(
    "line",
    ["relay|ann|s3cret", "relay ann s3cret:", ":relay:587:ann:s3cret", ":relay|s3cret", ":|ann|s3cret"],
)
def test_a_mistyped_line_is_named_but_not_shown(stopped_site: Site, line: str) -> None:
    stopped_site.control("authsenders", line)
    said = stopped_site.command("check").stderr
    assert "authsenders:1" in said and "s3cret" not in said


def test_the_sender_chooses_the_login_and_no_connection_is_shared(site: Site) -> None:
    users = {
        "Ann@a.test": "ann",
        "bob@a.test": "domain",
        "c@x.b.test": "suffix",
        "own@a.test": "route",
        "": "route",
    }
    with Relay() as relay:
        keys = {"ann@a.test": "ann", "@a.test": "domain", ".b.test": "suffix"}
        lines = [f"{key}:{relay.route}|{user}|{PASSWORD}" for key, user in keys.items()]
        site.control("authsenders", *lines, "own@a.test:")
        site.control("smtproutes", f"open.test:{relay.route} # no login", f":{relay.route}|route|{PASSWORD}")
        for count, sender in enumerate([*users, *users], 1):
            site.send("a@far.test", sender=sender)
            wait_for_verdicts(site, count)
        site.send("a@open.test")
        relay.wait_for_mail(2 * len(users) + 1)
        logins = {f"MAIL FROM:<{sender}>": [plain(user)] for sender, user in users.items()}
        for session in relay.sessions:
            used = [command for command in session.commands if command.startswith("AUTH")]
            assert all(logins.get(line, []) == used for line in session.commands if line.startswith("MAIL"))


@pytest.mark.root
@pytest.mark.parametrize("port", [587, 465])
def test_a_login_goes_over_verified_tls(stopped_site: Site, authority: Path, port: int) -> None:
    with Relay(FAR, port, certify(stopped_site, "relay", FAR, authority)[1]) as relay:
        stopped_site.control("smtproutes", f":{relay.route}|ann|{PASSWORD}")
        assert send(stopped_site).startswith("K")
        # `nextmail run` clears the environment, so the daemon does not know this root yet.
        stopped_site.start()
        stopped_site.send("a@far.test")
        assert "UnknownIssuer" in wait_for_verdicts(stopped_site)[0]
        trust(stopped_site, FAR, authority)
        stopped_site.send("a@far.test")
        assert [mail.is_encrypted for mail in relay.wait_for_mail(2)] == [True, True]
        assert relay.commands("AUTH") == [plain("ann")] * 2
        assert bool(relay.commands("STARTTLS")) == (port == 587)


@pytest.mark.root
@pytest.mark.parametrize("flaw", ["no TLS", "refused", "self-signed", "wrong name", "other root", "465"])
def test_no_password_goes_to_a_relay_that_is_not_verified(
    stopped_site: Site, authority: Path, flaw: str
) -> None:
    site, issuer = stopped_site, None if flaw in ("self-signed", "465") else authority
    _, tls = certify(site, "relay", "192.0.2.2" if flaw == "wrong name" else FAR, issuer)
    with Relay(FAR, 465 if flaw == "465" else 587, None if flaw == "no TLS" else tls) as relay:
        if flaw == "refused":
            relay.replies["STARTTLS"] = "454 not now"
        if flaw == "other root":
            trust(site, FAR, certify(site, "other", FAR)[0])
        site.control("smtproutes", f":{relay.route}|ann|{PASSWORD}")
        report = send(site)
        assert report.startswith("Z") and "(#4.7.5)" in report
        assert len(relay.sessions) == 1 and not relay.commands("AUTH") and not relay.commands("MAIL")


@pytest.mark.root
@pytest.mark.usefixtures("authority")
def test_tlshosts_trusts_a_private_root_or_the_certificate_itself(stopped_site: Site) -> None:
    private, _ = certify(stopped_site, "private", FAR)
    issued = private, certify(stopped_site, "relay", FAR, private)[1]
    for certificate, tls in (issued, certify(stopped_site, "self-signed", "192.0.2.2")):
        with Relay(FAR, tls=tls) as relay:
            stopped_site.control("smtproutes", f":{relay.route}|ann|{PASSWORD}")
            trust(stopped_site, FAR, certificate)
            assert send(stopped_site).startswith("K")


def test_tls_is_demanded_or_left_out_by_host(stopped_site: Site) -> None:
    site = stopped_site
    with Relay(tls=certify(site, "relay", "127.0.0.1")[1]) as relay:
        site.control("smtproutes", f":{relay.route}")
        send(site)
        (site.root / "control/notlshosts").mkdir()
        site.control("notlshosts/127.0.0.1")
        send(site)
        assert [mail.is_encrypted for mail in relay.mail] == [True, False]
        trust(site, "127.0.0.1", certify(site, "other", "127.0.0.1")[0])
        assert "(#4.7.5)" in send(site)


def test_mail_leaves_from_outgoingip(site: Site) -> None:
    with NextHop(replies={"MAIL": lambda session: f"550 from {session.connection.getpeername()[0]}"}) as hop:
        site.control("smtproutes", f":{hop.route}")
        site.control("outgoingip", "127.0.0.5")
        site.send("a@far.test")
        assert "from_127.0.0.5" in wait_for_verdicts(site)[0]
        for address, expected in [("0.0.0.0", "from 127.0.0.1"), ("::1", "no address of that family")]:
            site.control("outgoingip", address)
            assert expected in send(site)
