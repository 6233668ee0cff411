"""`nextmail adopt`: programs, services and policies, and what `check` says of them."""

import os
import shutil
import smtplib
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness.qmail import ALIAS, NOFILES, QMAIL, QMAILD, QMAILQ, QMAILR, QMAILS, QmailSite, put
from harness.site import MESSAGE, PASSWORD_HASH, PROGRAMS, SENDER, Site, wait_for_mail
from harness.system import is_listening, wait_for
from harness.users import Home, assign_homes, write_users

pytestmark = pytest.mark.root


@pytest.fixture
def old() -> Iterator[QmailSite]:
    with QmailSite() as site:
        yield site
        print(site.log())


def is_ours(site: Site, place: str, name: str = "") -> bool:
    return Path(site.program(place)).read_bytes() == (PROGRAMS / (name or place)).read_bytes()


def compile_rules(site: Site, name: str, text: str) -> Path:
    table = site.scratch / f"{name}.cdb"
    subprocess.run(["tcprules", table, site.scratch / "rules.tmp"], input=text, text=True, check=True)
    table.chmod(0o644)
    return table


def test_a_dry_run_tells_all_and_changes_nothing(old: QmailSite) -> None:
    old.add_unrouted("a@far.test")
    old.supervise_sending()
    before, sender = old.snapshot(), old.sender()
    said = old.admin("adopt", "--dry-run")
    for words in (
        "write control/databytes: 0",
        "now 1",
        f"service {old.root}/supervise/qmail-send",
        "would notice",
    ):
        assert words in said
    assert "this site runs qmail" in old.command("check").stderr
    assert (old.snapshot(), old.sender()) == (before, sender)


def test_a_broken_control_file_or_a_taken_name_stops_it_before_any_change(old: QmailSite) -> None:
    old.control("databytes", "# a limit", "25M")
    before = old.snapshot()
    done = old.command("adopt")
    assert done.returncode == 1 and "control/databytes:2:" in done.stderr and old.snapshot() == before
    old.control("databytes", "25")
    old.script("bin/smtpd", "another package's")
    before = old.snapshot()
    assert "bin/smtpd is not qmail's" in old.command("adopt").stderr and old.snapshot() == before


def test_a_supervised_site_is_taken_over_and_given_back_as_it_was(old: QmailSite) -> None:
    [alice] = assign_homes(old, "alice")
    old.control("maxrcpt", "77")
    old.patch("qmail-smtpd", "control/maxrcpt")
    old.supervise_sending()
    listener = f"tcpserver -HRl0 -u {QMAILD} -g {NOFILES} 127.0.0.1 25 {old.program('qmail-smtpd')}"
    old.launch(
        "supervise", old.script("supervise/smtpd/run", f"exec softlimit -m 30000000 {listener}").parent
    )
    wait_for(lambda: is_listening(25), "tcpserver")
    before = old.snapshot()
    with QmailSite() as neighbour:
        neighbour.supervise_sending()
        bystander = neighbour.sender()
        assert str(neighbour.root) not in old.admin("adopt")
        assert neighbour.sender() == bystander
    assert old.admin("check") == "No faults found.\n" and "adopted already" in old.admin("adopt")
    assert is_ours(old, "qmail-queue") and Path(f"/proc/{old.sender()}/exe").samefile(
        old.program("queue-manager")
    )
    assert old.snapshot()[old.root / "bin/qmail-pop3d"] == before[old.root / "bin/qmail-pop3d"]
    policies = [
        (old.root / "control" / name).read_text() for name in ("databytes", "maxrcpt", "maildirquota")
    ]
    assert policies == ["0\n", "77\n", "0\n"]
    ids = (old.root / "control/ids").read_text().split()
    assert {f"alias:{ALIAS}:{NOFILES}", f"qmailq:{QMAILQ}:{QMAIL}", f"qmailr:{QMAILR}:{NOFILES}"} <= set(ids)
    with smtplib.SMTP("127.0.0.1", 25, "client.test") as client:
        client.sendmail(SENDER, alice.address, MESSAGE)
    wait_for_mail(alice.maildir)

    old.admin("adopt", "--revert")
    assert old.snapshot() == before
    assert not Path(f"/proc/{old.sender()}/exe").samefile(old.program("qmail-send"))
    assert "has not been adopted" in old.command("adopt", "--revert").stderr


def test_without_a_supervisor_it_is_started_as_before_or_the_command_is_given(old: QmailSite) -> None:
    said = old.admin("adopt")
    assert said.endswith(f"until you run: {old.root}/rc &\n") and "taken over" not in said
    assert "nothing delivers mail" in old.command("check").stderr
    first = old.launch(old.root / "rc")
    old.wait_for_log("^status: ")
    assert "nothing delivers mail" not in old.command("check").stderr
    said = old.admin("adopt", "--revert")
    assert first.wait(10) == 0 and old.sender() != first.pid and "until you run" not in said
    assert Path(f"/proc/{old.sender()}/fd/1").samefile(old.log_path)


def test_commit_ends_the_way_back_and_allows_domains(old: QmailSite) -> None:
    old.add_unrouted("a@far.test")
    old.admin("adopt")
    additions = [
        ("domain", "add", "new.test"),
        ("user", "add", "a@new.test", "--password-hash", PASSWORD_HASH),
    ]
    for command in additions:
        assert "adopt --commit" in old.command(*command).stderr
    old.admin("adopt", "--commit")
    assert (
        sorted(os.listdir(old.root / "queue")) == ["cur", "new", "progress", "tmp"] and len(old.queue()) == 1
    )
    assert not list(old.root.glob("bin/.*"))
    for command in [*additions, ("check",)]:
        old.admin(*command)
    assert old.command("adopt", "--revert").returncode == old.command("adopt").returncode == 1


def test_wrappers_stay_in_front_and_an_edited_policy_survives_a_revert(old: QmailSite) -> None:
    for name in ("qmail-queue", "qmail-remote"):
        os.rename(old.program(name), old.program(f"{name}.orig"))
        old.script(f"bin/{name}", f"touch {old.scratch}/seen/{name}; exec {old.program(name)}.orig")
    seen, before = put(old.scratch / "seen", None, 0, 0o777), old.snapshot()
    old.admin("adopt")
    old.admin("check")
    for name in ("qmail-queue", "qmail-remote"):
        assert is_ours(old, f"{name}.orig", name)
        assert (old.root / "control" / name.replace("-", "")).read_text() == old.program(name) + "\n"
    subprocess.run([old.program("sendmail"), "a@far.test"], input=b"Hello.\n", user=ALIAS, check=True)
    assert os.listdir(seen) == ["qmail-queue"] and len(old.queue()) == 1
    old.admin("queue", "delete", "--all")
    old.control("databytes", "5000")
    assert "control/databytes has been edited" in old.admin("adopt", "--revert")
    (old.root / "control/databytes").unlink()
    assert old.snapshot() == before


def test_the_directories_may_be_links(old: QmailSite) -> None:
    for name in ("bin", "control", "queue", "users"):
        (old.root / name).symlink_to((old.root / name).rename(old.scratch / f"real-{name}"))
    old.add_unrouted("a@far.test")
    assert "make /var/qmail a link" in old.command("adopt").stderr
    nextmail = PROGRAMS / "nextmail"
    steps = f"""mount -t tmpfs -o mode=755 none /var; ln -s {old.root} /var/qmail
        {nextmail} adopt; {nextmail} check
        echo Hello | setpriv --reuid {ALIAS} /var/qmail/bin/sendmail b@far.test; {nextmail} adopt --revert"""
    subprocess.run(["unshare", "--mount", "sh", "-ec", steps], check=True)
    assert len(list(old.scratch.glob("real-queue/info/*/*"))) == 2


def test_what_is_ignored_or_unsafe_is_named_by_adopt_and_by_check(old: QmailSite) -> None:
    smtp = compile_rules(old, "smtp", '10.:allow,RCPTCHECK="/x",DATABYTES="9"\n:allow,RELAYCLIENT=""\n')
    qmqp = compile_rules(old, "qmqp", "10.:allow\n")
    old.script("rc", f"QMAILLOCAL=/x exec {old.program('qmail-start')}")
    old.script(
        "supervise/smtpd/run",
        f"""# ENABLE_SPP=1
        BIN={old.root}/bin; export SPFBEHAVIOR=3 SMTPAUTH="" FORCETLS=0
        MFCHECK=1 # and more
        export MFCHECK DKIMSIGN=/x LC_ALL=C TZ=UTC; PRIVATE=1
        exec env GREETDELAY=5 envdir ./env tcpserver -v -x{smtp} 0 25 \\
            $BIN/qmail-smtpd /bin/checkpassword /bin/true 2>&1""",
    )
    (old.root / "supervise/smtpd/env").mkdir()
    (old.root / "supervise/smtpd/env/CHKUSER_START").write_text("ALWAYS\n")
    (old.root / "supervise/smtpd/env/DENY_TLS").write_text("1\n")
    old.script(
        "supervise/qmqpd/run", f"exec tcpserver -Rx {qmqp} -u {QMAILD} 0 628 {old.program('qmail-qmqpd')}"
    )
    (old.root / "control/rcpthosts").unlink()
    for name in ("spfbehavior", "concurrencyincoming", "qmqpservers"):
        old.control(name, "127.0.0.1" if name == "qmqpservers" else "3")
    for command in ("adopt", "check"):
        done = old.command(command)
        assert done.returncode == 0
        for words in [
            *(
                f"sets {name}, which this"
                for name in ("QMAILLOCAL", "SPFBEHAVIOR", "CHKUSER_START", "RCPTCHECK")
            ),
            *(f"sets {name}, which" for name in ("MFCHECK", "DKIMSIGN", "GREETDELAY", "DENY_TLS")),
            "control/spfbehavior is not read",
            "runs qmail-smtpd as root",
            "runs qmail-qmqpd unconfined",
            "RELAYCLIENT for everyone",
            "everyone connect to QMQP",
            "AUTH without TLS",
            "control/rcpthosts is missing",
        ]:
            assert words in done.stderr
        for words in ("ENABLE_SPP", "DATABYTES", "concurrencyincoming", "qmqpservers", "defaultdomain"):
            assert words not in done.stderr
        assert not any(f"sets {name}," in done.stderr for name in ("BIN", "PRIVATE", "LC_ALL", "TZ"))
    assert "advice: control/databytes is 0" in done.stderr and "is not read" not in done.stderr.replace(
        "spfbehavior is not read", ""
    )
    assert (old.root / "control/tcprules").read_text() == f"qmqp {qmqp}\n"


def as_user(uid: int) -> list[str]:
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]


def test_an_ordinary_users_processes_are_not_taken_for_the_sites(old: QmailSite) -> None:
    joe, rules = Home(old, "joe"), compile_rules(old, "joe", ":allow\n")
    sleep = shutil.copy("/bin/sleep", joe.path / "qmail-send")
    namesake = old.launch(*as_user(joe.uid), "env", "-C", old.root, sleep, "600")
    service = old.script("../service/run", f"exec {old.program('qmail-qmqpd')} -x {rules}").parent
    old.launch(*as_user(joe.uid), "env", "-C", service, shutil.copy(sleep, joe.path / "supervise"), "600")
    old.launch(*as_user(joe.uid), "tcpserver", "-x", rules, "127.0.0.1", "6280", old.program("qmail-qmqpd"))
    wait_for(lambda: old.sender() and is_listening(6280), "joe's programs")
    for option in ([], ["--revert"]):
        done = old.command("adopt", *option)
        assert done.stdout.endswith(f"until you run: {old.root}/rc &\n") and namesake.poll() is None
        assert str(service) not in done.stdout and not (old.root / "control/tcprules").exists()
        assert option or "its settings are passed over" in done.stderr


@pytest.mark.parametrize("is_link", [False, True])
def test_only_a_fifo_is_taken_for_a_services_control(old: QmailSite, is_link: bool) -> None:
    state = old.script("supervise/send/run", f"exec {old.root}/rc").parent / "supervise"
    state.mkdir()
    (state / "status").write_bytes(bytes(17) + b"u")
    victim = put(old.scratch / "victim", b"kept", 0, 0o600)
    (os.symlink if is_link else os.link)(victim, state / "control")
    assert "leave you to start it" in old.admin("adopt") and victim.read_bytes() == b"kept"


@pytest.mark.parametrize(("redirection", "plan"), [("0>>", "as it was started"), ("0<", "YOUR-LOGGER")])
def test_a_log_is_reused_only_if_it_was_open_for_writing(old: QmailSite, redirection: str, plan: str) -> None:
    spawner = shutil.copy("/bin/sleep", old.scratch / "qmail-lspawn")
    sender = " ".join([*as_user(QMAILS), shutil.copy("/bin/sleep", str(old.scratch / "qmail-send"))])
    old.launch("sh", "-c", f"cd {old.root}; {spawner} 600 & exec {sender} 600 {redirection}{old.log_path}")
    wait_for(lambda: {"qmail-send", "qmail-lspawn"} <= set(old.residents().values()), "qmail")
    assert plan in old.admin("adopt", "--dry-run")


def refusal(site: QmailSite) -> str:
    """What adoption says as it stops, having changed nothing."""
    before, dry, done = site.snapshot(), site.command("adopt", "--dry-run"), site.command("adopt")
    assert (dry.returncode, done.returncode, dry.stderr) == (1, 1, done.stderr) and site.snapshot() == before
    return done.stderr


def test_a_table_out_of_reach_stops_it_and_an_ignored_line_does_not(old: QmailSite) -> None:
    assign_homes(old, "alice")
    old.control("virtualdomains", "no colon")
    (old.root / "users/cdb").chmod(0o600)
    assert "users/cdb: Permission denied (os error 13); qmailp (" in refusal(old)
    (old.root / "users/cdb").chmod(0o644)
    done = old.command("adopt")
    assert done.returncode == 0 and "warning: control/virtualdomains:1" in done.stderr
    assert "fault:" not in done.stderr


def test_owners_that_cannot_be_served_stop_it_and_group_0_is_served(old: QmailSite) -> None:
    operator, manager = Home(old, "operator"), Home(old, "manager")
    operator.gid = 0
    served = operator.assignment("=operator")
    refused = [f"=a:a:{QMAILD}:{NOFILES}:/a:::", f"+b-:b:{manager.uid}:{QMAIL}:/b:-::"]
    write_users(old, [served, *refused])
    said = refusal(old)
    assert f'"a" cannot be delivered as {QMAILD}:{NOFILES}: one of the mail services' in said
    assert f'"b-" cannot be delivered as {manager.uid}:{QMAIL}: its group is the queue' in said

    write_users(old, [served])
    passwd = old.scratch / "passwd"
    passwd.write_text(f"manager:x:{manager.uid}:{QMAIL}::{manager.path}:\nhomeless:x:61999:{QMAIL}::/:\n")
    passwd.chmod(0o644)
    steps = f'mount --bind {passwd} /etc/passwd; exec "$@"'
    command = ["unshare", "--mount", "sh", "-ec", steps, "sh", *old.command_line("adopt")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and '/etc/passwd: mail for "manager"' in done.stderr
    assert "homeless" not in done.stderr

    old.add_unrouted(operator.address)
    old.supervise_sending()
    old.admin("adopt")
    wait_for_mail(operator.maildir)
    write_users(old, refused)
    assert old.command("check").returncode == 1


@pytest.mark.parametrize("had_patterns", [False, True])
def test_badmailfrom_keeps_its_meaning(old: QmailSite, had_patterns: bool) -> None:
    [alice] = assign_homes(old, "alice")
    old.control("badmailfrom", "!offer@spam.test")
    old.patch("qmail-smtpd", "regcomp" if had_patterns else "")
    old.supervise_sending()
    old.admin("adopt")
    old.launch("tcpserver", "-HRl0", "127.0.0.1", "2525", old.program("qmail-smtpd"))
    wait_for(lambda: is_listening(2525), "tcpserver")
    for sender, verdict in [("!offer@spam.test", 553), (SENDER, 553 if had_patterns else 250)]:
        with smtplib.SMTP("127.0.0.1", 2525, "client.test") as client:
            client.helo()
            client.mail(sender)
            assert client.rcpt(alice.address)[0] == verdict


@pytest.mark.parametrize("words", ["", "250-AUTH LOGIN", "250-AUTH LOGIN SMTPAUTH"])
def test_auth_is_offered_unasked_only_where_it_was(old: QmailSite, words: str) -> None:
    old.patch("qmail-smtpd", words)
    old.admin("adopt")
    command = [old.program("qmail-smtpd"), "/bin/false", "/bin/true"]
    replies = subprocess.check_output(command, input=b"EHLO client.test\r\nQUIT\r\n")
    assert (b"AUTH" in replies) == words.endswith("LOGIN")


def test_a_file_that_qmail_never_read_stops_it(old: QmailSite) -> None:
    old.control("badhelo", "oldpc")
    old.control("outgoingip", "127.0.0.1")
    assert "never read control/badhelo, control/outgoingip, and" in refusal(old)
    old.patch("qmail-remote", "control/outgoingip")
    assert "never read control/badhelo, and NextMail would; remove or rename" in refusal(old)
    (old.root / "control/badhelo").unlink()
    old.admin("adopt")
