"""qmail's tools for tables, the queue, the log and inetd."""

import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from harness.attempts import deliver, rcpt
from harness.commands import run, with_mounts
from harness.sending import wait_until_deferred
from harness.site import DOMAIN, HOST, SENDER, STRANGER, Site
from harness.system import free_port, wait_for
from harness.users import Home, assign_homes, write_users

ASSIGNMENTS = ["=Joe:joe:501:20:/home/joe:::", "+joe-:joe:501:20:/home/joe:-::", "+listS:l:7:7:/a b:-:P-:"]


@pytest.mark.parametrize(("start", "line_end"), [("", "\n"), ("\ufeff", "\r\n"), ("# users\r\r", " \r")])
def test_newu_writes_qmails_table_however_the_source_was_saved(
    stopped_site: Site, start: str, line_end: str
) -> None:
    table = write_users(stopped_site, ASSIGNMENTS)
    expected = table.read_bytes()
    table.unlink()
    table.with_name("assign").write_bytes((start + line_end.join([*ASSIGNMENTS, ".", "ignored"])).encode())
    assert run(stopped_site, "qmail-newu").returncode == 0
    # The order of the prefixes' last bytes does not matter.
    assert table.read_bytes().replace(b"s-", b"-s") == expected.replace(b"s-", b"-s")
    assert table.stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize(
    ("rest", "complaint"),
    [
        ("=a:a:1:1:/a::\n.\n", "assign:2: .*seven colons"),
        ("ann:a:1:1:/a:::\n.\n", "assign:2: .*neither"),
        ("\n=a:a:ann:1:/a:::\n.\n", "assign:3: the UID"),
        ("", "single dot"),
        ("\0", "NUL"),
    ],
)
def test_newu_names_the_fault_and_keeps_the_old_table(stopped_site: Site, rest: str, complaint: str) -> None:
    table = write_users(stopped_site, ASSIGNMENTS)
    before = table.read_bytes()
    table.with_name("assign").write_text(f"{ASSIGNMENTS[0]}\n{rest}")
    done = run(stopped_site, "qmail-newu")
    assert done.returncode == 111 and re.search(complaint, done.stderr.decode())
    assert (table.read_bytes(), sorted(os.listdir(table.parent))) == (before, ["assign", "cdb"])


def test_the_daemons_use_the_new_tables_at_once(site: Site) -> None:
    home = Home(site, "alice")
    home.write(".qmail-default", "./Maildir/\n")
    (site.root / "users/assign").write_text(f"{home.assignment('+ALICE', '-')}\n.\n")
    assert run(site, "qmail-newu").returncode == 0
    assert deliver(site, f"alicex@{HOST}").result == "success"

    assert run(site, "qmail-newmrh").returncode == 111
    (site.root / "control/morercpthosts").write_bytes(
        "\ufeffOne.TEST\r\n.two.test \r\nnot one\r\nпочта.test".encode()
    )
    done = run(site, "qmail-newmrh")
    assert done.returncode == 0 and b"morercpthosts:3: " in done.stderr
    domains = ["one.test", "a.two.test", "почта.test", "two.test"]
    assert [rcpt(site, f"x@{domain}", source=STRANGER)[:3] for domain in domains] == ["250"] * 3 + ["553"]


@pytest.mark.root
def test_getpw_needs_no_directory(stopped_site: Site) -> None:
    site = stopped_site
    shutil.rmtree(site.root / "directory")
    joe = Home(site, "joe")
    homes = {"joe": joe.path, "tenant": "/", "hidden": site.root / "queue/tmp/home"}
    passwd = site.scratch / "passwd"
    passwd.write_text("".join(f"{name}:x:{joe.uid}:9::{home}:\n" for name, home in homes.items()))
    passwd.chmod(0o644)

    def look_up(local: str) -> list[str]:
        command = ["setpriv", "--reuid=60999", site.program("qmail-getpw"), local]
        return subprocess.check_output(with_mounts({"/etc/passwd": str(passwd)}, *command), text=True).split(
            "\0"
        )

    assert look_up("joe") == ["joe", str(joe.uid), "9", str(joe.path), "", "", ""]
    assert look_up("JOE-A-b")[4:] == ["-", "A-b", ""]
    alias = (site.root / "alias").stat()
    for local in ("root", "tenant", "hidden", "No-one"):
        assert look_up(local) == [
            "alias",
            str(alias.st_uid),
            str(alias.st_gid),
            f"{site.root}/alias",
            "-",
            local,
            "",
        ]
    assert run(site, "qmail-getpw").returncode == 100


def test_pw2u_obeys_its_options_and_files(stopped_site: Site) -> None:
    site = stopped_site
    names = {"root": 0, "alias": 7, "joe": 8, "Ann": 9, "gone": 10}
    passwd = "".join(f"{name}:x:{uid}:5::/no/{name}:/bin/sh\r\n" for name, uid in names.items()).encode()
    files = {
        "exclude": "GONE",
        "mailnames": "joe:j:js",
        "subusers": "help:joe:h:",
        "append": "=z:z:1:1:/z:::",
    }
    for name, content in files.items():
        (site.root / "users" / name).write_text(content)
    assert run(site, "qmail-pw2u", "-HC", stdin=passwd).stdout.decode().splitlines() == [
        "+:alias:7:5:/no/alias:-::",
        "=alias:alias:7:5:/no/alias:::",
        "=j:joe:8:5:/no/joe:::",
        "=js:joe:8:5:/no/joe:::",
        "=help:joe:8:5:/no/joe:-:h:",
        "=z:z:1:1:/z:::",
        ".",
    ]
    lines = run(site, "qmail-pw2u", "-Hu/", "-c+", stdin=passwd).stdout.decode().splitlines()
    assert {"+Ann+:Ann:9:5:/no/Ann:-/::", "+help+:joe:8:5:/no/joe:-/:h-:"} <= set(lines)
    for option, code, complaint in [
        ("-o", 111, b"named alias"),
        ("-h", 111, b"line 2"),
        ("-x", 100, b"usage"),
    ]:
        done = run(site, "qmail-pw2u", option, stdin=passwd)
        assert (done.returncode, done.stdout) == (code, b"") and complaint in done.stderr


def counts(site: Site) -> tuple[int, int]:
    pattern = rb"messages in queue: (\d+)\nmessages in queue but not yet preprocessed: (\d+)\n"
    found = re.fullmatch(pattern, run(site, "qmail-qstat").stdout)
    assert found
    return int(found[1]), int(found[2])


def test_qstat_and_qread(site: Site) -> None:
    assert (counts(site), run(site, "qmail-qread").stdout) == ((0, 0), b"")
    [alice] = assign_homes(site, "alice")
    alice.write(".qmail-default", "|exit $DEFAULT\n")
    site.control("smtproutes", f":127.0.0.1:{free_port()}")
    number = site.send(["far@away.test", *(f"alice-{code}@{HOST}" for code in (0, 100, 111))])
    [message] = wait_until_deferred(site)
    expected = (
        f" GMT  #{number}  {message['size']}  <{SENDER}>  bouncing\n"
        f"  done\tlocal\talice-0@{HOST}\n  done\tlocal\talice-100@{HOST}\n\tlocal\talice-111@{HOST}\n"
        "\tremote\tfar@away.test\n"
    )
    pattern = r"[1-9]\d? \w{3} \d{4} \d\d:\d\d:\d\d" + re.escape(expected)
    wait_for(lambda: re.fullmatch(pattern, run(site, "qmail-qread").stdout.decode()), "the listing")
    assert counts(site) == (1, 0)


def test_mail_that_is_not_routed_yet_or_is_damaged_is_listed(stopped_site: Site) -> None:
    site = stopped_site
    variables = {"NEWSENDER": "a\x1b@b", "DTLINE": ""}
    assert run(site, "forward", "x@away.test", f"y@{DOMAIN}", "z", stdin=b"\n", **variables).returncode == 0
    assert counts(site) == (1, 1)
    listing = run(site, "qmail-qread").stdout.decode()
    assert listing.endswith(f"<a_@b> \n\tlocal\ty@{DOMAIN}\n\tlocal\tz@{DOMAIN}\n\tremote\tx@away.test\n")
    [file] = (site.root / "queue/new").iterdir()
    file.write_text("torn")
    assert run(site, "qmail-qread").stdout.startswith(f"warning: trouble with #{file.name}: ".encode())


@pytest.mark.root
def test_only_the_queues_reader_reads_it(stopped_site: Site) -> None:
    for name in ("qmail-qstat", "qmail-qread"):
        done = run(stopped_site, name, user=60999)
        assert (done.returncode, done.stdout) == (111, b"") and b"needs root" in done.stderr
    # Root itself would get in.
    (stopped_site.root / "queue/new").chmod(0o700)
    assert run(stopped_site, "qmail-qstat").returncode == 111


@pytest.mark.root
@pytest.mark.parametrize(
    ("arguments", "tag", "facility"), [([], "splogger", 2), (["qmail", "19"], "qmail", 19)]
)
def test_splogger(stopped_site: Site, arguments: list[str], tag: str, facility: int) -> None:
    devices = stopped_site.scratch / "dev"
    devices.mkdir()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as log:
        log.bind(str(devices / "log"))
        log.settimeout(30)
        command = with_mounts({"/dev": str(devices)}, stopped_site.program("splogger"), *arguments)
        subprocess.run(command, input=b"a %s\0\n\nwarning: b\nalert: " + b"c" * 800 + b"\nend", check=True)
        records = [
            re.fullmatch(rf"<(\d+)>.* {tag}: \d+\.\d{{6}}(.*)", log.recv(2000).decode()) for _ in range(5)
        ]
    assert [found and (int(found[1]) - 8 * facility, found[2]) for found in records] == [
        (6, " a %s?"),
        (4, " warning: b"),
        (1, " alert: " + "c" * 792),
        (1, "+" + "c" * 8),
        (6, " end"),
    ]


@pytest.mark.root
@pytest.mark.parametrize(
    ("option", "answer"), [("-r", b"1 , 2 : USERID : UNIX : joe\r\n"), ("-t1", b""), ("-R", None)]
)
def test_tcp_env_describes_the_connection(
    stopped_site: Site, tmp_path: Path, option: str, answer: bytes | None
) -> None:
    files = {"hosts": "127.0.0.1 Server.TEST\n", "nsswitch.conf": "hosts: files\n"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    mounts = {f"/etc/{name}": str(tmp_path / name) for name in files}
    command = with_mounts(mounts, stopped_site.program("tcp-env"), option, "env", "-0")
    with (
        socket.create_server(("127.0.0.1", 25)) as server,
        socket.create_server((STRANGER, 113)) as ident,
        socket.create_connection(("127.0.0.1", 25), source_address=(STRANGER, 4000)),
        server.accept()[0] as connection,
    ):
        stale = {"PATH": os.environ["PATH"], "TCPREMOTEHOST": "stale", "TCPREMOTEINFO": "stale"}
        program = subprocess.Popen(command, stdin=connection, stdout=subprocess.PIPE, env=stale, text=True)
        if answer:
            ident.settimeout(30)
            with ident.accept()[0] as question:
                assert question.recv(100) == b"4000 , 25\r\n"
                question.sendall(answer)
        variables = program.communicate(timeout=60)[0].split("\0")
    assert {variable for variable in variables if "TCP" in variable} == {
        *("PROTO=TCP", "TCPLOCALIP=127.0.0.1", "TCPLOCALPORT=25", "TCPLOCALHOST=server.test"),
        *(f"TCPREMOTEIP={STRANGER}", "TCPREMOTEPORT=4000", *(["TCPREMOTEINFO=joe"] if answer else [])),
    }


def test_tcp_env_needs_a_connection_unless_one_is_described(stopped_site: Site) -> None:
    assert run(stopped_site, "tcp-env", "true").returncode == 111
    assert run(stopped_site, "tcp-env", "sh", "-c", "exit 7", PROTO="TCP").returncode == 7


@pytest.mark.root
def test_the_queues_group_may_count_it(stopped_site: Site) -> None:
    site = stopped_site
    site.control("smtproutes", ":127.0.0.1:1")
    site.start()
    site.send("a@far.test")
    site.wait_for_log("deferral")
    site.stop()
    monitor = {"user": 65534, "group": 65534, "extra_groups": [(site.root / "queue").stat().st_gid]}
    output = subprocess.check_output([site.program("qmail-qstat")], text=True, **monitor)
    assert output.splitlines()[0] == "messages in queue: 1"
