"""`qmail-showctl`."""

import subprocess

from harness.site import HOST, Site


def show(site: Site) -> list[str]:
    return subprocess.check_output([site.program("qmail-showctl")], text=True).splitlines()


def test_installers_find_their_lines(stopped_site: Site) -> None:
    fields = dict(line.rstrip(".").split(": ") for line in show(stopped_site)[:5])
    alias, queue, progress = (
        (stopped_site.root / name).stat() for name in ("alias", "queue", "queue/progress")
    )
    uids = [int(uid) for uid in fields["user ids"].split(", ")]
    assert fields["qmail home directory"] == str(stopped_site.root)
    assert (uids[0], uids[3], uids[5], uids[7]) == (alias.st_uid, 0, queue.st_uid, progress.st_uid)
    assert fields["group ids"].endswith(f", {queue.st_gid}")


def test_each_value_in_force_is_shown_with_any_fault(stopped_site: Site) -> None:
    stopped_site.control("badmailfrom", "# spam", "a@b.test\r", "@c.test")
    stopped_site.control("timeoutremote", "5m")
    stopped_site.control("surprise", "1")
    stopped_site.control("smtproutes", ":relay.test:587|me|secret")
    lines = show(stopped_site)
    assert "relay.test:587" in str(lines) and "secret" not in str(lines)
    about = {line.split(":")[0]: line for line in lines}
    assert not [line for line in lines if "Its value" in line], "a setting is not described"
    assert about["queuelifetime"].startswith("queuelifetime: (Default.)")
    assert about["queuelifetime"].endswith(": 604800.") and about["helohost"].endswith(f": {HOST}.")
    assert lines[lines.index(about["badmailfrom"]) + 1 :][:2] == ["  a@b.test", "  @c.test"]
    assert (
        about["Fault"].startswith("Fault: control/timeoutremote:1:") and "Not a setting" in about["surprise"]
    )
