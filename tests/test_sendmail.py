"""sendmail and its relatives, called as other programs call them, with mail arriving in a Maildir."""

import email
import email.utils
import os
import shutil
import subprocess
import time
from datetime import timedelta
from pathlib import Path

import pytest

from harness.next_hop import NextHop
from harness.sending import route_all
from harness.site import DOMAIN, Site, wait_for_mail
from harness.system import IS_ROOT

NOBODY = 65534
ALICE, APP, OWN = f"alice@{DOMAIN}", f"app@{DOMAIN}", f"carol@{DOMAIN}"
VARIABLES = {"PATH": "/usr/bin:/bin", "LOGNAME": "carol", "QMAILHOST": DOMAIN}

# The command line of each, and the sender that results.
CALLERS = {
    "debian-cron": (f"-FCronDaemon -i -B8BITMIME -oem {ALICE}", OWN),
    "vixie-cron": ("-FCronDaemon -odi -oem -oi -or0s -t", OWN),
    "cronie": (f"-FCronDaemon -i -odi -oem -oi -t -f {APP}", APP),
    "php": (f"-t -i -f{APP}", APP),
    "mutt": (f"-oem -oi -B8BITMIME -f {APP} -N failure,delay -R hdrs -- {ALICE}", APP),
    "git": (f"-i -f {APP} {ALICE}", APP),
    "mailx": (f"-i -r {APP} -- {ALICE}", APP),
    "vacation": (f"-f <> <{ALICE}>", ""),
    "qmail": (f"-bm -vmx -e m -p SMTP -E -Jx -o i {ALICE}", OWN),
}


def run(
    site: Site, name: str, *words: str, message: bytes = b"", **variables: str
) -> subprocess.CompletedProcess[bytes]:
    """As an ordinary user."""
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if IS_ROOT else {}
    command, env = [site.program(name), *words], VARIABLES | variables
    return subprocess.run(command, input=message, capture_output=True, env=env, cwd="/", check=False, **user)


def send(site: Site, name: str, *words: str, message: bytes = b"", **variables: str) -> None:
    done = run(site, name, *words, message=message, **variables)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


@pytest.mark.parametrize("is_running", [True, False])
def test_each_callers_options(stopped_site: Site, is_running: bool) -> None:
    site, maildir = stopped_site, stopped_site.add_user("alice")
    if is_running:
        site.start()
        site.wait_until_ready()
    for caller, (words, _) in CALLERS.items():
        message = f"To: {ALICE}\r\nSubject: {caller}\r\n\r\nПривет\r\n.\r\n你好".encode()
        send(site, "sendmail", *words.split(), message=message)
    if not is_running:
        site.start()
    wait_for_mail(maildir, len(CALLERS))
    site.wait_for_empty_queue()
    delivered = wait_for_mail(maildir)
    assert all(message.endswith("\n\nПривет\n.\n你好\n".encode()) for message in delivered)
    headers = [email.message_from_bytes(message) for message in delivered]
    senders = sorted((header["Subject"], header["Return-Path"]) for header in headers)
    assert senders == sorted((caller, f"<{sender}>") for caller, (_, sender) in CALLERS.items())
    authors = {header["Subject"]: header["From"] for header in headers}
    assert (authors["debian-cron"], authors["cronie"]) == (f'"CronDaemon" <{OWN}>', APP)


def test_git_send_email(site: Site, tmp_path: Path) -> None:
    git = shutil.which("git")
    if not git or b"send-email" not in subprocess.check_output([git, "--list-cmds=main"]).split():
        pytest.skip("needs git send-email")
    maildir = site.add_user("alice")
    (tmp_path / "file").write_text("text\n")
    for words in (
        ["init"],
        ["add", "file"],
        ["commit", "-m", "Add a file"],
        ["send-email", "-1", "--confirm=never", "--suppress-cc=all", f"--to={ALICE}"],
    ):
        settings = {
            "user.name": "Иван Петров",
            "user.email": APP,
            "sendemail.from": APP,
            "sendemail.envelopeSender": "auto",
            "sendemail.smtpServer": site.program("sendmail"),
        }
        options = [word for name, value in settings.items() for word in ("-c", f"{name}={value}")]
        variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "GIT_CONFIG_NOSYSTEM": "1"}
        subprocess.run([git, *options, *words], cwd=tmp_path, env=variables, input=b"", check=True)
    [delivered] = wait_for_mail(maildir)
    header = email.message_from_bytes(delivered)
    assert (header["Return-Path"], header["Subject"]) == (f"<{APP}>", "[PATCH] Add a file")
    assert b"\n+text\n" in delivered


def test_notification_options_reach_the_next_host(stopped_site: Site) -> None:
    with NextHop() as hop:
        route_all(stopped_site, hop)
        stopped_site.start()
        stopped_site.wait_until_ready()
        send(stopped_site, "sendmail", "-N", "success,delay", "-R", "hdrs", "-V", "id 7", "bob@far.test")
        stopped_site.wait_for_empty_queue()
        [mail] = hop.mail
    assert {"RET=HDRS", "ENVID=id+207"} <= set(mail.mail_command.split())
    assert "NOTIFY=SUCCESS,DELAY" in mail.rcpt_commands[0].split()


def test_a_slow_job_outlasts_a_restart(site: Site) -> None:
    maildir = site.add_user("alice")
    with subprocess.Popen([site.program("sendmail"), ALICE], stdin=subprocess.PIPE) as job:
        assert job.stdin
        # More than a pipe holds, so it has begun.
        job.stdin.write(b"Subject: job\n\n" + b"working\n" * 20_000)
        job.stdin.flush()
        site.stop()
        site.start()
        job.stdin.write(b"done\n")
    assert job.returncode == 0
    assert wait_for_mail(maildir)[0].endswith(b"working\ndone\n")


def test_a_large_message_arrives_whole(site: Site) -> None:
    maildir, body = site.add_user("alice"), b"".join(b"%d\r\n" % number for number in range(1_000_000))
    send(site, "sendmail", ALICE, message=b"\r\n" + body)
    assert wait_for_mail(maildir)[0].partition(b"\n\n")[2] == body.replace(b"\r", b"")


def test_bad_usage_queues_nothing(stopped_site: Site) -> None:
    for words in (
        [],
        ["-t"],
        ["-Z", ALICE],
        ["-bd"],
        ["-N", "sometimes", ALICE],
        ["-R", "half", ALICE],
        ["-V", "a\nb", ALICE],
        ["-f", "a\nEvil: b", ALICE],
        ["-f", "a@b\nEvil: c", ALICE],
        ["a" * 1003],
    ):
        done = run(stopped_site, "sendmail", *words, message=b"Subject: s\n\n")
        assert done.returncode == 100 and b"sendmail: fatal: " in done.stderr, words
    assert run(stopped_site, "mailsubj", "subject").returncode == 100
    assert run(stopped_site, "newaliases").returncode == 100
    assert stopped_site.queue() == []


def test_smtp_on_the_standard_input_may_relay(stopped_site: Site) -> None:
    dialog = (
        f"HELO a\r\nMAIL FROM:<{APP}>\r\nRCPT TO:<bob@far.test>\r\nDATA\r\n\r\nhi\r\n.\r\nQUIT\r\n".encode()
    )
    replies = run(stopped_site, "sendmail", "-bs", message=dialog).stdout.splitlines()
    assert [int(reply[:3]) for reply in replies] == [220, 250, 250, 250, 354, 250, 221]
    stranger = run(stopped_site, "sendmail", "-bs", message=dialog, PROTO="TCP", TCPREMOTEIP="127.0.0.9")
    assert stranger.stdout.splitlines()[3].startswith(b"553")
    assert len(stopped_site.queue()) == 1


def test_mailq_lists_the_queue(stopped_site: Site) -> None:
    send(stopped_site, "sendmail", "-f", APP, "bob@far.test")
    for name, *words in (["mailq"], ["sendmail", "-bp"]):
        assert f"<{APP}>".encode() in subprocess.check_output([stopped_site.program(name), *words])


def test_no_argument_adds_a_field(site: Site) -> None:
    maildir, text = site.add_user("alice"), "Тема\r\nEvil: x\n\ny"
    send(site, "sendmail", "-F", text, ALICE, message=b"\nTo: body\n")
    send(site, "mailsubj", text, ALICE, message=b"To: body\n")
    for message in wait_for_mail(maildir, 2):
        header, _, body = message.partition(b"\n\n")
        assert "Тема  Evil: x  y".encode() in header and body == b"To: body\n"


def test_mailsubj_reaches_every_recipient(site: Site) -> None:
    maildirs = [site.add_user(name) for name in ("alice", "app", "carol")]
    send(site, "mailsubj", "-s", ALICE, APP, f"Carol C <{OWN}>", message=b"text")
    for maildir in maildirs:
        wanted = f"\nSubject: -s\nTo: {ALICE}, {APP}, Carol C <{OWN}>\n\ntext\n"
        assert wait_for_mail(maildir)[0].endswith(wanted.encode())


def test_datemail_dates_in_local_time(site: Site) -> None:
    maildir = site.add_user("alice")
    send(site, "datemail", "-t", message=f"To: {ALICE}\n\n".encode(), TZ="NST3:30")
    [field] = email.message_from_bytes(wait_for_mail(maildir)[0]).get_all("Date", [])
    date = email.utils.parsedate_to_datetime(field)
    assert date.utcoffset() == -timedelta(hours=3, minutes=30)
    assert abs(date.timestamp() - time.time()) < 600


def test_predate_feeds_a_program_and_exits_as_it_does(stopped_site: Site) -> None:
    done = run(stopped_site, "predate", "sh", "-c", "cat; exit 7", message=b"a\r\nb", TZ="CST-8")
    assert (
        done.returncode == 7 and done.stdout.startswith(b"Date: ") and done.stdout.endswith(b" +0800\na\r\nb")
    )
    statuses = {("true",): 0, (): 100, ("/no/such/program",): 111, ("sh", "-c", "kill $$"): 111}
    for words, status in statuses.items():
        assert run(stopped_site, "predate", *words, message=b"x" * 1_000_000).returncode == status


def test_input_that_cannot_be_read_queues_nothing(stopped_site: Site) -> None:
    sendmail, directory = [stopped_site.program("sendmail"), ALICE], os.open("/", os.O_RDONLY)
    for command in (sendmail, [stopped_site.program("predate"), *sendmail]):
        assert subprocess.run(command, stdin=directory, check=False).returncode == 111
    os.close(directory)
    assert stopped_site.queue() == []
