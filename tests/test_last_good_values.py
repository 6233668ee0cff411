"""A broken control file stops a start, but never a running system."""

import os
import signal

from harness.site import DOMAIN, Site, wait_for_mail
from harness.system import free_port, is_listening, wait_for


def test_run_refuses_to_start_and_names_the_line(stopped_site: Site) -> None:
    stopped_site.control("databytes", "# the limit", "25M")
    done = stopped_site.command("run")
    assert done.returncode == 1
    assert "control/databytes:2: " in done.stderr


def test_restarted_programs_get_the_last_good_values(site: Site) -> None:
    maildir = site.add_user("alice")
    site.control("databytes", "5000")
    site.send(f"alice@{DOMAIN}")
    site.wait_for_empty_queue()
    for name in ("databytes", "concurrencylocal", "timeoutremote"):
        site.control(name, "25M")
    site.control("virtualdomains", "example.org:two words")
    for program in ("smtpd", "directoryd", "queue-manager", "remote-send"):
        os.kill(site.pids(program)[0], signal.SIGKILL)
    site.wait_for_log("keeping the last good value", 4)
    with site.smtp() as client:
        client.ehlo()
        assert client.esmtp_features["size"] == "5000"
    site.send(f"alice@{DOMAIN}")
    wait_for_mail(maildir, 2)


def test_a_session_outlives_a_change_of_ports(site: Site) -> None:
    maildir, port = site.add_user("alice"), free_port()
    with site.smtp() as client:
        client.ehlo()
        site.control("listen", f"smtp 127.0.0.1:{port}")
        site.signal(signal.SIGHUP)
        wait_for(lambda: is_listening(port) and not is_listening(site.port), "the new port alone")
        client.sendmail("", [f"alice@{DOMAIN}"], b"\r\n")
    wait_for_mail(maildir)
    wait_for(lambda: len(site.pids("smtpd")) == 1, "the old smtpd to exit")
