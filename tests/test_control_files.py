"""Control files as people write them, and what `nextmail check` says of them."""

import subprocess

import pytest

from harness.attempts import deliver
from harness.site import DOMAIN, Site, mail_in
from harness.users import assign_homes

BAD_LINES = {
    "bouncehost": "admin@example.test",
    "concurrencylocal": "-1",
    "databytes": "25M",
    "defaultdelivery": "~/Maildir/",
    "envnoathost": '"example.test"',
    "listen": "smtp localhost:25",
    "locals": "a.test, b.test",
    "me": "two words",
    "percenthack": "a.test:alice",
    "queuelifetime": "7 days",
    "rcpthosts": "*.example.test",
    "relayclients": "10.0.0.0/33",
    "resolver": "dns.test",
    "smtproutes": "a.test:relay.test:smtp",
    "timeoutlocal": "1,200",
    "virtualdomains": "*.a.test:alice",
}


def findings(site: Site, kind: str) -> list[str]:
    done = site.command("check")
    assert done.returncode == int("fault: " in done.stderr), done.stderr
    return [line.split(": ", 1)[1] for line in done.stderr.splitlines() if line.startswith(f"{kind}: ")]


def test_check_names_every_broken_file_with_its_line(stopped_site: Site) -> None:
    assert findings(stopped_site, "fault") == []
    for name, line in BAD_LINES.items():
        stopped_site.control(name, "# a comment", "", line)
    places = [fault.split(": ")[0] for fault in findings(stopped_site, "fault")]
    assert places == [f"control/{name}:3" for name in BAD_LINES]


def test_check_finds_what_endangers_mail(stopped_site: Site) -> None:
    site = stopped_site
    site.control("relayclients", "0.0.0.0/0")
    site.control("virtualdomains", f"{DOMAIN}:alice")
    (site.root / "control/me").unlink()
    (site.root / "control/badmailfrom").write_text("a@b.test\n", "utf-16")
    (site.root / "control/servercert.pem").chmod(0o644)
    (site.root / "bin/smtpd").unlink()
    (site.root / "domains" / DOMAIN).chmod(0o777)
    faults = findings(site, "fault")
    causes = (
        "anyone relay",
        "get no mail",
        "me: is missing",
        "UTF-16",
        "holds a key",
        "bin/smtpd",
        "mode 700",
    )
    assert [sum(cause in fault for fault in faults) for cause in causes] == [1] * len(faults)


def test_warnings_alone_pass(stopped_site: Site) -> None:
    site = stopped_site
    site.control("rcpthost", DOMAIN)
    site.control("listen")
    site.control("virtualdomains", f"postmaster@{DOMAIN}:alice")
    (site.root / "users/assign").write_text(".\n")
    warnings = "\n".join(findings(site, "warning"))
    for cause in ("rcpthost is not read", "opens no port", "users/assign has not been compiled"):
        assert cause in warnings
    assert findings(site, "fault") == []


@pytest.mark.root
def test_check_reads_each_file_as_the_program_that_needs_it(stopped_site: Site) -> None:
    (stopped_site.root / "control/locals").chmod(0o600)
    [fault] = findings(stopped_site, "fault")
    assert fault.startswith("control/locals: cannot be read")


def test_a_broken_file_stops_run_from_starting(stopped_site: Site) -> None:
    stopped_site.control("listen", "smtp 25")
    done = subprocess.run(stopped_site.command_line("run"), capture_output=True, text=True, timeout=60)
    assert done.returncode and "control/listen:1: " in done.stdout + done.stderr


def test_marks_line_ends_blanks_and_comments_change_nothing(stopped_site: Site) -> None:
    site = stopped_site
    for name, content in {
        "locals": "\ufeffone.test\r\n  Two.test. # old\r\n\ufeffthree.test",
        "virtualdomains": "\ufeffshop.test : alice # the shop\rsale.test.:alice\r",
        "envnoathost": "# default\r\none.test.\r\n",
        "defaultdelivery": "\ufeff\r\n# usual\r\n  ./Maildir/ # not mbox\r\n",
    }.items():
        (site.root / "control" / name).write_bytes(content.encode())
    assert findings(site, "fault") == []
    site.start()
    [alice] = assign_homes(site, "alice")
    alice.write(".qmail-info", "")
    for address in ("alice", "alice@two.test", "alice@three.test", "info@shop.test", "info@sale.test"):
        assert deliver(site, address).result == "success", address
    assert len(mail_in(alice.maildir)) == 5


def test_a_defaultdelivery_of_only_comments_does_not_discard_mail(stopped_site: Site) -> None:
    stopped_site.control("defaultdelivery", "# ./Maildir/")
    stopped_site.start()
    [alice] = assign_homes(stopped_site, "alice")
    assert deliver(stopped_site, alice.address).result == "success"
    assert (alice.path / "Mailbox").read_text().endswith("Hello.\n\n")


def test_check_warns_of_a_password_that_everyone_can_read(stopped_site: Site) -> None:
    def exposed() -> list[str]:
        return [line.split()[0] for line in findings(stopped_site, "warning") if "holds a password" in line]

    stopped_site.control("smtproutes", ":127.0.0.1:1")
    assert exposed() == []
    for name in ("authsenders", "smtproutes"):
        stopped_site.control(name, ":127.0.0.1:1|ann|s3cret")
    assert exposed() == ["control/authsenders", "control/smtproutes"]
    (stopped_site.root / "control/authsenders").chmod(0o600)
    assert exposed() == ["control/smtproutes"]


def test_check_opens_the_tables_that_tcprules_names(stopped_site: Site) -> None:
    stopped_site.control("tcprules", f"smtp {stopped_site.scratch}/missing.cdb")
    [fault] = findings(stopped_site, "fault")
    assert fault.startswith(f"control/tcprules: {stopped_site.scratch}/missing.cdb: No such file")
