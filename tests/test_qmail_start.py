"""qmail-start, by itself and under daemontools."""

import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from harness.next_hop import END_OF_DATA, NextHop
from harness.processes import is_alive
from harness.sending import route_all, wait_for_verdicts
from harness.site import SENDER, Site, mail_in, wait_for_mail
from harness.system import descendants, status_field, wait_for
from harness.users import Home, assign_homes

Process = subprocess.Popen[bytes]
Launch = Callable[..., Process]


@pytest.fixture
def launch(stopped_site: Site) -> Iterator[Launch]:
    """Runs a command with the site's programs on its path, and its output in the site's log."""
    started: list[Process] = []

    def start(*command: str, **variables: str) -> Process:
        path = {"PATH": f"{stopped_site.root}/bin:{os.environ['PATH']}"}
        with stopped_site.log_path.open("ab") as log:
            started.append(subprocess.Popen(command, stdout=log, stderr=log, env=path | variables))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            for pid in [process.pid, *descendants(process.pid)]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.wait()


@pytest.fixture
def home(stopped_site: Site) -> Home:
    return assign_homes(stopped_site, "ann")[0]


def queue(site: Site, *recipients: str) -> None:
    path = site.scratch / "envelope"
    path.write_text(f"F{SENDER}\0" + "".join(f"T{one}\0" for one in recipients) + "\0")
    with path.open("rb") as envelope:
        subprocess.run([site.program("qmail-queue")], input=b"Subject: hi\n\n", stdout=envelope, check=True)


def wait_until_gone(processes: dict[int, str], seconds: float = 30) -> None:
    wait_for(lambda: not any(map(is_alive, processes)), f"the end of {processes}", seconds)


def test_it_becomes_qmail_send_and_a_second_one_gives_up(
    stopped_site: Site, launch: Launch, home: Home
) -> None:
    first = launch("qmail-start")
    stopped_site.wait_for_log(r"^status: local 0/\d+ remote 0/\d+$")
    assert status_field(first.pid, "Name") == "qmail-send"
    assert status_field(first.pid, "Uid").split()[0] != "0"
    assert launch("qmail-start").wait(30) == 111
    stopped_site.wait_for_log("^alert: .*already running")
    queue(stopped_site, home.address)
    assert wait_for_verdicts(stopped_site) == ["success: did_1+0+0/"]
    assert (home.path / "Mailbox").read_text().startswith(f"From {SENDER} ")
    assert "smtpd" not in descendants(first.pid).values()


def test_a_default_delivery_of_several_lines_sees_the_environment(
    stopped_site: Site, launch: Launch, home: Home
) -> None:
    lines = '# the default\n|echo "$COLOUR $(grep SigBlk /proc/self/status)" >seen\n./Maildir/'
    launch("qmail-start", lines, COLOUR="green")
    queue(stopped_site, home.address)
    wait_for_mail(home.maildir)
    assert re.fullmatch(r"green SigBlk:\s0+\n", (home.path / "seen").read_text())


@pytest.mark.root
def test_the_logger_is_qmaill_and_hears_the_last_line(stopped_site: Site, launch: Launch) -> None:
    script = "id -u; id -G; grep SigBlk /proc/self/status; exec sed -u 's/^/logged /'"
    send = launch("qmail-start", "./Maildir/", "bash", "-c", script)
    stopped_site.wait_for_log("^logged status: ")
    [(uid, gid)] = re.findall(r"qmaill:(\d+):(\d+)", (stopped_site.root / "control/ids").read_text())
    assert re.match(rf"{uid}\n{gid}\nSigBlk:\s0+\n", stopped_site.log())
    family = descendants(send.pid)
    send.terminate()
    stopped_site.wait_for_log("^logged status: exiting$")
    wait_until_gone(family)
    assert launch("qmail-start", "./Maildir/", "no-such-logger").wait(30) == 111


def test_hup_rereads_locals_and_alrm_retries(stopped_site: Site, launch: Launch, home: Home) -> None:
    site, send = stopped_site, launch("qmail-start", "|test -e ready || exit 111\n./Maildir/")
    queue(site, home.address)
    site.wait_for_log("deferral")
    wait_for(lambda: site.queue()[0]["state"] == "deferred", "a retry time")
    home.write("ready", "")
    send.send_signal(signal.SIGALRM)
    wait_for_mail(home.maildir)

    site.control("locals", "new.test")
    send.send_signal(signal.SIGHUP)

    def is_local() -> bool:
        queue(site, "ann@new.test")
        return "to local ann@new.test" in site.log()

    wait_for(is_local, "the new domain", pause=0.2)


def test_term_finishes_running_deliveries_and_leaves_nothing(
    stopped_site: Site, launch: Launch, home: Home
) -> None:
    site = stopped_site
    with NextHop() as hop:
        hop.stall_at(END_OF_DATA)
        route_all(site, hop)
        send = launch("qmail-start", "./Maildir/")
        queue(site, home.address, "a@far.test")
        hop.wait_for_command("DATA")
        wait_for_mail(home.maildir)
        family = descendants(send.pid)
        send.terminate()
        site.wait_for_log(r"remote 1/\d+ exitasap$")
        queue(site, home.address)
        hop.resume()
        assert send.wait(30) == 0
    wait_until_gone(family)
    assert site.log().endswith("status: exiting\n") and "accepted_message" in site.log()
    assert len(mail_in(home.maildir)) == len(site.queue()) == 1


@pytest.mark.parametrize("victim", ["qmail-send", "supervisor"])
def test_a_kill_leaves_nothing_and_the_next_start_delivers(
    stopped_site: Site, launch: Launch, victim: str
) -> None:
    with NextHop() as hop:
        hop.stall_at("DATA")
        route_all(stopped_site, hop)
        send = launch("qmail-start")
        queue(stopped_site, "a@far.test")
        hop.wait_for_command("DATA")
        family = {send.pid: "qmail-send", **descendants(send.pid)}
        os.kill(next(pid for pid, name in family.items() if name == victim), signal.SIGKILL)
        assert send.wait(30) == (111 if victim == "supervisor" else -signal.SIGKILL)
        del hop.replies["DATA"]
        launch("qmail-start")
        wait_until_gone(family)
        # The dying manager may have had time to record a deferral.
        stopped_site.admin("queue", "retry", "--all")
        hop.wait_for_mail()


def test_softlimit_binds_the_sites_programs_but_not_many_deliveries(
    stopped_site: Site, launch: Launch, home: Home
) -> None:
    domains = [f"d{number}.test" for number in range(120)]
    stopped_site.control("concurrencyremote", "200")
    stopped_site.control("concurrencyhost", "200")
    with NextHop() as hop:
        hop.stall_at(END_OF_DATA)
        route_all(stopped_site, hop)
        launch("softlimit", "-m", "16000000", "qmail-start", "|ulimit -v")
        queue(stopped_site, home.address, *(f"a@{domain}" for domain in domains))
        hop.wait_for_command("DATA", len(domains))
        hop.resume()
        hop.wait_for_mail(len(domains))
    stopped_site.wait_for_log(rf"success: {(16_000_000 + (256 << 20)) // 1024}/")
    assert "alert" not in stopped_site.log()


@pytest.mark.parametrize("limit", ["", "softlimit -m 30000000"])
def test_a_classic_service_under_daemontools(
    stopped_site: Site, launch: Launch, home: Home, limit: str
) -> None:
    site, service = stopped_site, stopped_site.scratch / "service/qmail-send"
    scripts = {
        site.root / "rc": f'exec env - PATH="{site.root}/bin:$PATH" \\\n'
        f'qmail-start "`cat {site.root}/control/defaultdelivery`"',
        service / "run": f"exec {limit} {site.root}/rc",
        service / "log/run": "exec multilog t ./main",
    }
    for path, script in scripts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
    site.control("defaultdelivery", "./Maildir/")
    launch("svscan", str(service.parent))

    def logged(text: str) -> int:
        log = Path(service, "log/main/current")
        return len(re.findall(f"(?m)^@[0-9a-f]{{24}} {text}", log.read_text())) if log.exists() else 0

    def status() -> str:
        return subprocess.check_output(["svstat", service], text=True)

    pids = [0]

    def new_pid() -> int:
        found = [int(pid) for pid in re.findall(r"pid (\d+)", status()) if int(pid) not in pids]
        return found[0] if found else 0

    for count, options in enumerate(["-t", "-k", "-d"], 1):
        pids.append(wait_for(new_pid, "a new qmail-send"))
        queue(site, home.address)
        wait_for(lambda count=count: logged("end msg") == count, "a delivery in the log")
        family = {pids[-1]: status_field(pids[-1], "Name"), **descendants(pids[-1])}
        assert family[pids[-1]] == "qmail-send"
        subprocess.run(["svc", "-ha", options, service], check=True)
        wait_until_gone(family)
    wait_for(lambda: logged("status: exiting") == 2 and "down" in status(), "the service to be down")
    assert len(mail_in(home.maildir)) == 3 and not logged("alert")
