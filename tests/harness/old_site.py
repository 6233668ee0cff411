"""A copy of a real, installed notqmail as /var/qmail, in private mount, network and process namespaces."""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from harness.system import IS_ROOT
from harness.users import make_maildir

ROOT, HOMES, SERVICES = Path("/var/qmail"), Path("/var/homes"), Path("/var/service")
HOST = "old.example.test"
FIRST_ID = 61_000

RUN_SCRIPTS = {
    "qmail/rc": """exec env - PATH="/var/qmail/bin:$PATH" \\
    qmail-start "`cat /var/qmail/control/defaultdelivery`"
""",
    "service/qmail-send/run": "exec /var/qmail/rc",
    "service/qmail-smtpd/run": """QMAILDUID=`id -u qmaild`
NOFILESGID=`id -g qmaild`
exec softlimit -m 30000000 tcpserver -v -H -R -l 0 -x /var/qmail/tcp.smtp.cdb -c 20 \\
    -u "$QMAILDUID" -g "$NOFILESGID" 127.0.0.1 25 /var/qmail/bin/qmail-smtpd 2>&1""",
}


def run(*command: str | Path, stdin: str = "") -> None:
    subprocess.run(command, input=stdin, text=True, check=True)


def install(tree: Path, scratch: Path, users: list[str]) -> None:
    """Gives this namespace a /var with the site in it, and the accounts that own the tree."""
    run("cp", "-a", tree, scratch / "qmail")
    owners = {"alias": "alias", "qmailq": "queue", "qmailr": "queue/lock/tcpto", "qmails": "queue/info"}
    uids = dict(zip([*users, "qmaild", "qmaill", "qmailp"], itertools.count(FIRST_ID)))
    uids |= {name: (tree / path).stat().st_uid for name, path in owners.items()}
    queue_gid = (tree / "queue").stat().st_gid
    lines = ["root:x:0:0::/:/bin/sh", "nobody:x:65534:65534::/:/bin/false"]
    for name, uid in uids.items():
        gid = queue_gid if name in ("qmailq", "qmailr", "qmails") else FIRST_ID
        lines.append(f"{name}:x:{uid}:{gid}::{(HOMES if name in users else ROOT) / name}:/bin/false")
    (scratch / "passwd").write_text("\n".join(lines) + "\n")
    (scratch / "group").write_text(f"root:x:0:\nqmail:x:{queue_gid}:\nnofiles:x:{FIRST_ID}:\n")
    run("mount", "--bind", scratch / "passwd", "/etc/passwd")
    run("mount", "--bind", scratch / "group", "/etc/group")
    run("mount", "--bind", scratch, "/var")
    run("ip", "link", "set", "lo", "up")

    for name in users:
        (HOMES / name).mkdir(parents=True)
        os.chown(HOMES / name, uids[name], FIRST_ID)
        make_maildir(HOMES / name / "Maildir")
    controls = {"me": HOST, "locals": HOST, "rcpthosts": HOST, "defaultdelivery": "./Maildir/"}
    for name, value in controls.items():
        (ROOT / "control" / name).write_text(value + "\n")
    run("tcprules", ROOT / "tcp.smtp.cdb", ROOT / "tcp.tmp", stdin='127.:allow,RELAYCLIENT=""\n:allow\n')
    for name, text in RUN_SCRIPTS.items():
        script = Path("/var", name)
        script.parent.mkdir(parents=True, exist_ok=True)
        script.write_text(f"#!/bin/sh\n{text}\n")
        script.chmod(0o755)


def in_private_namespaces(
    parser: argparse.ArgumentParser, work: Callable[[argparse.Namespace], bool]
) -> None:
    """Runs this script again there, with a `scratch` directory. `parser` must take a `tree`."""
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not IS_ROOT or not (options.tree / "bin/qmail-start").exists():
        parser.error("this needs root, and a tree with bin/qmail-start in it")
    os.umask(0o022)
    os.environ.pop("NEXTMAIL_ROOT", None)
    if options.scratch:
        if os.getpid() != 1:
            parser.error("--scratch is for the script's own use")
        sys.exit(0 if work(options) else 1)
    scratch = tempfile.mkdtemp(prefix="old-site-", dir="/tmp")
    os.chmod(scratch, 0o755)
    # When the first process of the namespace ends, so do all the others.
    private = ["unshare", "--mount", "--net", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*private, sys.executable, *sys.argv, "--scratch", scratch], check=False).returncode:
        sys.exit(f"It failed. The site and its log are in {scratch}.")
    run("rm", "-r", scratch)
