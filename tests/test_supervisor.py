"""Starting, restarting, reloading and stopping."""

import contextlib
import os
import signal
import socket
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness.processes import is_alive
from harness.site import DOMAIN, MESSAGE, SENDER, Site, mail_in, wait_for_mail, write_as_owner
from harness.system import free_port, is_listening, wait_for

DAEMONS = ["smtpd", "queue-submit", "queue-manager", "remote-send", "directoryd"]
ANN = f"ann@{DOMAIN}"


@pytest.fixture
def maildir(stopped_site: Site) -> Path:
    return stopped_site.add_user("ann")


@contextlib.contextmanager
def delivery_in_flight(site: Site, maildir: Path) -> Iterator[None]:
    """Its program adds a line to `runs`, and waits for the end of the block."""
    home = maildir.parent
    program = "trap '' TERM; echo >>runs; while test -e wait; do sleep 0.05; done"
    write_as_owner(home / ".qmail", f"|{program}\n./Maildir/\n")
    (home / "wait").touch()
    site.send(ANN)
    wait_for((home / "runs").exists, "the delivery")
    yield
    (home / "wait").unlink()


def test_each_dead_program_is_started_again(site: Site, maildir: Path) -> None:
    for count, program in enumerate(DAEMONS, 1):
        (dead,) = site.pids(program)
        os.kill(dead, signal.SIGKILL)
        site.wait_for_log(f"{program} was killed by SIGKILL; starting it again")
        assert site.pids(program) != [dead]
        site.send(ANN)
        wait_for_mail(maildir, count)
        site.wait_for_empty_queue()


def test_a_program_that_keeps_failing_waits_longer_each_time(stopped_site: Site, maildir: Path) -> None:
    site = stopped_site
    program = site.root / "bin/queue-manager"
    working = program.rename(program.with_name("working"))
    program.symlink_to("/bin/false")
    site.start()
    waits = site.wait_for_log(r"queue-manager exited with 1; starting it again in (\S+)", 4)
    assert [wait[1] for wait in waits[:4]] == ["50ms", "100ms", "200ms", "400ms"]
    site.send(ANN)
    working.replace(program)
    assert len(wait_for_mail(maildir)) == 1


def test_nothing_starts_unless_every_listener_can_be_bound(stopped_site: Site) -> None:
    site = stopped_site
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        site.control("listen", f"smtp 127.0.0.1:{site.port}", f"smtp {address}")
        done = site.command("run")
    assert done.returncode == 111 and f"cannot listen on {address}" in done.stdout
    assert not (site.root / "run/queue-submit").exists() and not is_listening(site.port)


def test_a_service_that_is_not_built_is_skipped_with_a_warning(stopped_site: Site, maildir: Path) -> None:
    site, port = stopped_site, free_port()
    site.control("listen", f"ftp 127.0.0.1:{port}", f"smtp 127.0.0.1:{site.port}")
    site.start()
    site.send(ANN)
    assert f"skipping ftp 127.0.0.1:{port}" in site.log() and not is_listening(port)


def test_a_second_run_is_refused_and_disturbs_nothing(site: Site, maildir: Path) -> None:
    done = site.command("run")
    assert done.returncode == 111 and "already running" in done.stdout
    site.send(ANN)
    assert len(wait_for_mail(maildir)) == 1


def test_hangup_changes_ports_without_dropping_a_session(site: Site, maildir: Path) -> None:
    old_port, new_port = site.port, free_port()
    with contextlib.closing(site.smtp()) as client:
        client.ehlo()
        client.mail(SENDER)
        site.control("listen", f"smtp 127.0.0.1:{new_port}")
        site.signal(signal.SIGHUP)
        wait_for(lambda: is_listening(new_port) and not is_listening(old_port), "the ports to change")
        site.port = new_port
        site.send(ANN)
        assert (client.rcpt(ANN)[0], client.data(MESSAGE)[0]) == (250, 250)
    assert len(wait_for_mail(maildir, 2)) == 2


def test_hangup_keeps_the_old_ports_if_a_new_one_is_taken(site: Site, maildir: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as taken:
        site.control("listen", f"smtp 127.0.0.1:{taken.getsockname()[1]}")
        site.signal(signal.SIGHUP)
        site.wait_for_log("keeping the ports that are open")
    site.send(ANN)
    assert len(wait_for_mail(maildir)) == 1


@pytest.mark.parametrize(
    "receivers",
    [
        pytest.param(["supervisor"], id="supervisor"),
        pytest.param(["supervisor", "local-deliver", *DAEMONS], id="all but the runner"),
        pytest.param(
            ["supervisor", "local-deliver", "runner", "sh", *DAEMONS],
            id="all",
        ),
    ],
)
def test_term_lets_a_delivery_finish(site: Site, maildir: Path, receivers: list[str]) -> None:
    assert site.supervisor
    with delivery_in_flight(site, maildir):
        processes = site.processes()
        for pid in [pid for pid, name in processes.items() if name in receivers]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        wait_for(lambda: not is_listening(site.port), "the SMTP port to close")
        site.wait_for_log("exitasap")
        assert site.supervisor.poll() is None
    assert site.supervisor.wait(30) == 0
    assert (len(mail_in(maildir)), site.queue()) == (1, [])
    assert (maildir.parent / "runs").read_text() == "\n"
    wait_for(lambda: not any(map(is_alive, processes)), "every process to end")


def test_term_lets_an_incoming_message_finish(site: Site, maildir: Path) -> None:
    assert site.supervisor
    with contextlib.closing(site.smtp()) as client:
        client.ehlo()
        client.mail(SENDER)
        site.signal(signal.SIGTERM)
        wait_for(lambda: not is_listening(site.port), "the SMTP port to close")
        assert (client.rcpt(ANN)[0], client.data(MESSAGE)[0]) == (250, 250)
    assert site.supervisor.wait(30) == 0
    site.start()
    assert len(wait_for_mail(maildir)) == 1


def test_killing_the_supervisor_leaves_no_orphans(site: Site, maildir: Path) -> None:
    write_as_owner(maildir.parent / ".qmail", "|true\n./Maildir/\n")
    site.send(ANN)
    wait_for_mail(maildir)
    processes = site.processes()
    assert set(processes.values()) == {"supervisor", "local-deliver", "runner", *DAEMONS}
    site.signal(signal.SIGKILL)
    # Sooner than an idle worker would leave by itself.
    wait_for(lambda: not any(map(is_alive, processes)), "every process to end", 20)
