"""What each program cannot do, tried in the running program itself."""

import ctypes
import errno
import os
import platform
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness.frames import ask_as, frame, number, string
from harness.processes import inherited_descriptor, open_files
from harness.site import DOMAIN, MESSAGE, Site, wait_for_mail, write_as_owner
from harness.system import free_port, status_field, wait_for
from harness.tracing import call_in

pytestmark = pytest.mark.root
needs_tracing = pytest.mark.skipif(platform.machine() != "x86_64", reason="the tracer knows only x86-64")

ACCOUNTS = {
    "smtpd": "qmaild",
    "queue-submit": "qmailq",
    "queue-manager": "qmails",
    "remote-send": "qmailr",
    "directoryd": "qmailp",
    "local-deliver": "vpopmail",
}
SERVICES = ["qmaild", "qmailq", "qmails", "qmailr", "qmailp"]
ORDINARY_USER = 61234
ANN = f"ann@{DOMAIN}"


def ids(site: Site, account: str) -> tuple[int, int]:
    lines = (site.root / "control/ids").read_text().splitlines()
    _, uid, gid = next(line for line in lines if line.startswith(f"{account}:")).split(":")
    return int(uid), int(gid)


@pytest.fixture
def maildir(site: Site) -> Path:
    return site.add_user("ann")


@pytest.fixture
def busy_site(site: Site, maildir: Path) -> Site:
    """Every program has done some work, and one message is deferred."""
    write_as_owner(maildir.parent / ".qmail", "|true\n./Maildir/\n")
    site.control("smtproutes", f"far.test:127.0.0.1:{free_port()}")
    site.send([ANN, "someone@far.test"])
    wait_for_mail(maildir)
    site.wait_for_log("deferral", seconds=60)
    return site


@pytest.fixture
def confined(busy_site: Site) -> dict[str, int]:
    if "this kernel lacks" in busy_site.log():
        pytest.skip("needs Landlock and seccomp")
    return {program: busy_site.pids(program)[0] for program in ACCOUNTS}


def can_open(pid: int, path: Path, flags: int) -> bool:
    result = call_in(pid, "open", bytes(path), flags, 0o600)
    if result >= 0:
        call_in(pid, "close", result)
    assert result >= 0 or result == -errno.EACCES, f"{path}: {os.strerror(-result)}"
    return result >= 0


def test_each_program_has_its_own_user_and_no_privilege(site: Site, confined: dict[str, int]) -> None:
    assert len({ids(site, account)[0] for account in ACCOUNTS.values()} - {0}) == len(ACCOUNTS)
    for program, pid in confined.items():
        uid, gid = map(str, ids(site, ACCOUNTS[program]))
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            try:
                fields = [status_field(thread, name).split() for name in ("Uid", "Gid", "Groups")]
                locks = [status_field(thread, name) for name in ("Seccomp", "NoNewPrivs")]
                powers = [int(status_field(thread, f"Cap{kind}"), 16) for kind in ("Prm", "Eff", "Amb")]
            except (FileNotFoundError, ProcessLookupError):
                assert thread != pid
                continue
            assert (fields, locks, powers) == ([[uid] * 4, [gid] * 4, [gid]], ["2", "1"], [0, 0, 0]), program
        # The kernel gives these files to root when a process is not dumpable.
        assert Path(f"/proc/{pid}/mem").stat().st_uid == 0, program


@needs_tracing
def test_each_program_opens_only_its_own_files(site: Site, maildir: Path, confined: dict[str, int]) -> None:
    site.admin("domain", "add", "other.test", "--owner", f"{ORDINARY_USER}:{ORDINARY_USER}")
    neighbour = site.add_user("bob@other.test")
    # Open to every user, so that only Landlock can refuse them.
    public, public_directory = site.scratch / "public", site.scratch / "public-directory"
    public.touch()
    public.chmod(0o666)
    public_directory.mkdir()
    public_directory.chmod(0o777)
    root = site.root
    database = min((root / "directory").iterdir(), key=lambda path: len(path.name))
    # Who may read each, and who may write it.
    expected: dict[Path, tuple[set[str], set[str]]] = {
        next((root / "queue/new").iterdir()): ({"queue-submit", "queue-manager"}, {"queue-submit"}),
        root / "queue/journal": ({"queue-submit"}, {"queue-submit"}),
        wait_for(lambda: next((root / "queue/progress").iterdir(), None), "a progress file"): (
            # The group is let in for the sake of qmail-qstat.
            {"queue-submit", "queue-manager"},
            {"queue-manager"},
        ),
        next((maildir / "new").iterdir()): ({"local-deliver"}, {"local-deliver"}),
        database: ({"directoryd"}, {"directoryd"}),
        root / "control/servercert.pem": (set(), set()),
        root / f"control/domainkeys/{DOMAIN}/default": ({"directoryd"}, set()),
        root / "control/me": ({"smtpd", "remote-send", "directoryd", "local-deliver"}, set()),
        public: ({"local-deliver"}, {"local-deliver"}),
    }

    def who_opens(path: Path, flags: int) -> set[str]:
        return {program for program, pid in confined.items() if can_open(pid, path, flags)}

    for path, allowed in expected.items():
        assert (who_opens(path, os.O_RDONLY), who_opens(path, os.O_WRONLY)) == allowed, path
    create = os.O_WRONLY | os.O_CREAT
    assert who_opens(public_directory / "file", create) == {"local-deliver"}
    assert who_opens(root / "queue/new/file", create) == {"queue-submit"}
    assert who_opens(neighbour / "new", os.O_RDONLY) == set()


@needs_tracing
def test_only_two_programs_can_make_network_sockets(confined: dict[str, int]) -> None:
    def who_makes(family: int, kind: int) -> set[str]:
        return {program for program, pid in confined.items() if call_in(pid, "socket", family, kind, 0) >= 0}

    assert who_makes(socket.AF_UNIX, socket.SOCK_STREAM) == set(confined)
    for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
        assert who_makes(socket.AF_INET, kind) == {"remote-send", "directoryd"}
        assert who_makes(socket.AF_INET6, kind) <= {"remote-send", "directoryd"}


@needs_tracing
def test_smtpd_cannot_dial_out_on_a_socket_that_it_was_given(confined: dict[str, int]) -> None:
    if tuple(map(int, platform.release().split(".")[:2])) < (6, 7):
        pytest.skip("Landlock does not guard TCP before Linux 6.7")
    smtpd = confined["smtpd"]
    given = inherited_descriptor(smtpd, "smtp")
    with socket.create_server(("127.0.0.1", 0)) as target:
        host, port = target.getsockname()
        address = struct.pack("=H", socket.AF_INET) + struct.pack("!H4s8x", port, socket.inet_aton(host))
        assert call_in(smtpd, "connect", given, address, len(address)) == -errno.EACCES
        fast_open = (given, b"x", 1, socket.MSG_FASTOPEN, address, len(address))
        assert call_in(smtpd, "sendto", *fast_open) == -errno.ENOSYS


@needs_tracing
def test_no_program_can_start_another_change_user_or_signal(site: Site, confined: dict[str, int]) -> None:
    for program, pid in confined.items():
        results = [
            call_in(pid, "execve", b"/bin/true", 0, 0),
            call_in(pid, "fork"),
            call_in(pid, "setuid", 0),
            call_in(pid, "kill", pid, 0),
        ]
        assert results == [-errno.ENOSYS] * 4, program
    # The same tracer sees these succeed where nothing forbids them.
    runner = site.pids("runner")[0]
    assert call_in(runner, "kill", runner, 0) == 0
    assert call_in(runner, "socket", socket.AF_INET, socket.SOCK_STREAM, 0) >= 0
    assert call_in(runner, "setuid", 0) == -errno.EPERM


def test_a_dot_qmail_program_is_unconfined_and_holds_only_a_private_copy(site: Site, maildir: Path) -> None:
    home = maildir.parent
    write_as_owner(
        home / ".qmail", "|cat /proc/self/status >status; ls -l /proc/self/fd/ >files\n./Maildir/\n"
    )
    site.send(ANN)
    wait_for_mail(maildir)
    status = dict(line.partition(":\t")[::2] for line in (home / "status").read_text().splitlines())
    assert status["Uid"].split() == [str(ids(site, "vpopmail")[0])] * 4
    # Whatever confines the test itself is inherited.
    for name in ("Seccomp", "NoNewPrivs"):
        assert status[name] == status_field(site.pids("runner")[0], name) == status_field(os.getpid(), name)
    files = (home / "files").read_text()
    assert " 0 -> " in files and f"{site.root}/queue" not in files and "socket:" not in files


def test_no_queue_descriptor_reaches_an_owner_or_root_during_a_delivery(site: Site, maildir: Path) -> None:
    home = maildir.parent
    write_as_owner(home / ".qmail", "|touch begun; until test -e go; do sleep 0.05; done\n./Maildir/\n")
    site.send(ANN, MESSAGE + b"A long message.\r\n" * 20_000)
    try:
        wait_for((home / "begun").exists, "the delivery")
        held = {
            program: [file for pid in site.pids(program) for file in open_files(pid).values()]
            for program in [*ACCOUNTS, "runner", "supervisor"]
        }
    finally:
        (home / "go").touch()
    in_queue = {name for name, files in held.items() if any(f"{site.root}/queue" in file for file in files)}
    assert in_queue == {"queue-submit", "queue-manager"}
    own_files = [file for file in held["supervisor"] if file.startswith(str(site.root))]
    assert own_files == [f"{site.root}/run/supervisor.lock"]
    assert not any(str(site.log_path) in held[program] for program in ("local-deliver", "runner"))
    wait_for_mail(maildir)


def who_is_answered(site: Site, server: str, request: bytes) -> set[str]:
    users = {account: ids(site, account)[0] for account in [*SERVICES, "vpopmail", "alias"]}
    users["ordinary"] = ORDINARY_USER
    return {
        name for name, uid in users.items() if ask_as(uid, site.root / "run" / server, request) is not None
    }


def test_each_request_is_answered_only_for_its_own_program(site: Site) -> None:
    worker = b"".join(map(number, [*ids(site, "vpopmail"), 0]))
    recipient, place, connect_worker, reload = b"\0" + string(ANN.encode()), b"\1\0", b"\3" + worker, b"\4"
    assert who_is_answered(site, "directoryd", recipient) == {"qmaild", "vpopmail"}
    for request in (place, b"\2\0" + string(ANN.encode()), connect_worker, reload):
        assert who_is_answered(site, "directoryd", request) == {"qmails"}
    assert ask_as(0, site.root / "run/directoryd", recipient)
    assert ask_as(0, site.root / "run/directoryd", connect_worker) is None

    retry_nothing, follow = b"\0\0", b"\1"
    assert who_is_answered(site, "queue-manager", retry_nothing) == {"qmails"}
    assert ask_as(ORDINARY_USER, site.root / "run/queue-submit", follow) is None
    site.wait_for_log("only queue-manager may follow")
    remote = (site.root / "run/remote-send").stat()
    assert (remote.st_uid, remote.st_mode & 0o077) == (ids(site, "qmails")[0], 0)


def test_an_origin_is_believed_only_from_the_program_that_could_know(site: Site, maildir: Path) -> None:
    def submission(origin: bytes) -> bytes:
        envelope = string(b"") + b"\1" + string(ANN.encode()) + bytes(5)
        return b"\0" + origin + string(b"Subject: hello\n\n") + b"\1" + envelope

    trusted_network, bounce, local = b"\0\0\x7f\0\0\1\1", b"\1", b"\3"
    assert who_is_answered(site, "queue-submit", submission(trusted_network)) == {"qmaild"}
    assert who_is_answered(site, "queue-submit", submission(bounce)) == {"qmails"}
    assert ask_as(ORDINARY_USER, site.root / "run/queue-submit", submission(local))
    site.wait_for_empty_queue()
    ways = sorted(mail.split(b" invoked ")[1].split(b")")[0].decode() for mail in wait_for_mail(maildir, 3))
    assert ways == [f"by uid {ORDINARY_USER}", "for bounce", "from network"]


@pytest.fixture
def line_to_supervisor(site: Site) -> Iterator[socket.socket]:
    """directoryd's end. It would not itself ask for a forbidden owner."""
    directoryd, pidfd_getfd = site.pids("directoryd")[0], 438
    process = os.pidfd_open(directoryd)
    copy = ctypes.CDLL(None).syscall(pidfd_getfd, process, inherited_descriptor(directoryd, "parent"), 0)
    os.close(process)
    with socket.socket(fileno=copy) as line:
        yield line


def test_the_supervisor_refuses_root_and_services_as_owners(
    site: Site, line_to_supervisor: socket.socket
) -> None:
    def start(role: int, uid: int, gid: int) -> socket.socket:
        near, far = socket.socketpair()
        with far:
            socket.send_fds(
                line_to_supervisor, [frame(b"".join(map(number, (role, uid, gid))))], [far.fileno()]
            )
        return near

    user, unchanged = ORDINARY_USER, 2**32 - 1
    forbidden = [
        (0, 0),
        (0, user),
        (user, ids(site, "qmailq")[1]),
        (unchanged, user),
        (user, unchanged),
    ]
    forbidden += [(ids(site, account)[0], user) for account in SERVICES]
    local_deliver, runner = 0, 1
    for role in (local_deliver, runner):
        for uid, gid in forbidden:
            with start(role, uid, gid) as near:
                assert near.recv(1) == b""
            site.wait_for_log(f"(refused to start a program|cannot start .*) as {uid}:{gid}", role + 1)
    with start(runner, user, user):
        assert [status_field(pid, "Uid").split() for pid in site.pids("runner")] == [[str(user)] * 4]
