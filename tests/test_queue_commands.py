"""`nextmail queue`."""

import itertools
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.next_hop import END_OF_DATA, GREETING, NextHop
from harness.sending import route_all, start_again, wait_for_verdicts, wait_until_deferred
from harness.site import DOMAIN, MESSAGE, SENDER, TRUSTED, Site, mail_in
from harness.system import wait_for

BOB = "bob@far.test"


@pytest.fixture
def hop(site: Site) -> Iterator[NextHop]:
    with NextHop(replies={"RCPT": "450 4.2.1 later\x1b[2J"}) as hop:
        route_all(site, hop)
        yield hop


@pytest.fixture
def ids(site: Site, hop: NextHop) -> list[str]:
    """Three deferred messages, whose next attempt will succeed."""
    envelopes = [("ann@one.test", BOB), ("eve@two.test", BOB), ("", "cy@other.test")]
    ids = [site.send(recipient, sender=sender) for sender, recipient in envelopes]
    wait_until_deferred(site, 3)
    hop.replies.clear()
    return ids


def listed(site: Site, *selection: str) -> list[str]:
    return [str(message["id"]) for message in site.queue(*selection)]


def file_of(site: Site, id: str) -> Path:
    return site.root / "queue/new" / id


def wait_until_gone(site: Site, *ids: str) -> None:
    parts = [site.root / "queue" / part / id for id in ids for part in ("new", "progress")]
    wait_for(lambda: not any(path.exists() for path in parts), f"the files of {ids} to go")


def test_list_and_show_tell_how_each_recipient_stands(site: Site, hop: NextHop) -> None:
    assert site.admin("queue", "list") == ""
    id = site.send([f"postmaster@{DOMAIN}", BOB])
    wait_for(lambda: site.queue()[0]["recipients"][0]["state"] == "delivered", "the local delivery")
    [message] = wait_until_deferred(site)
    assert (message["sender"], message["origin"], message["client"]) == (SENDER, "trusted", TRUSTED)
    reason = "127.0.0.1 does not like recipient. Remote host said: 450 4.2.1 later [2J"
    remote = {"address": BOB, "channel": "remote", "state": "deferred", "reason": reason}
    assert message["recipients"][1] == remote

    summary, raw = site.admin("queue", "list"), site.admin("queue", "show", "--raw", id)
    assert summary.startswith(f"{id}  ") and summary.endswith(f"deferred  <{BOB}>  {reason}\n")
    assert raw.endswith(MESSAGE.decode().replace("\r", "")) and len(raw) == message["size"]
    assert site.admin("queue", "show", id) == f"{summary}    origin    trusted, {TRUSTED}\n\n{raw}"


def test_messages_are_chosen_by_id_sender_and_domain(site: Site, ids: list[str]) -> None:
    assert listed(site) == ids
    assert listed(site, ids[2], ids[0]) == [ids[0], ids[2]]
    assert listed(site, "--sender", "ANN@one.test") == [ids[0]]
    assert listed(site, "--sender", "two.test") == [ids[1]]
    assert listed(site, "--sender", "<>") == [ids[2]]
    assert listed(site, "--domain", "FAR.test") == ids[:2]
    assert listed(site, "--domain", "cy@other.test") == [ids[2]]
    assert listed(site, "--domain", "far.test", "--sender", "@two.test") == [ids[1]]
    assert listed(site, "--domain", "test") == []


def test_an_unclear_choice_deletes_nothing(site: Site, ids: list[str]) -> None:
    for selection in (
        [],
        ["--sender", ""],
        ["--sender", "@"],
        ["--sender", " "],
        [ids[0], "1"],
        ["--all", "1"],
    ):
        done = site.command("queue", "delete", *selection)
        assert done.returncode and done.stderr, selection
    assert listed(site) == ids


def test_retry_tries_only_what_was_chosen(site: Site, hop: NextHop, ids: list[str]) -> None:
    assert site.admin("queue", "retry", "--domain", "far.test") == "2 messages to be tried now\n"
    wait_until_gone(site, *ids[:2])
    assert (listed(site), hop.recipients()) == ([ids[2]], [BOB] * 2)


def test_a_held_message_waits_through_everything_but_release(
    site: Site, hop: NextHop, ids: list[str]
) -> None:
    assert site.admin("queue", "hold", "--sender", "eve@two.test") == "1 message held\n"
    assert "is held" in site.command("queue", "retry", ids[1]).stderr
    site.kill()
    start_again(site)
    site.signal(signal.SIGALRM)
    wait_until_gone(site, ids[0], ids[2])
    assert [message["state"] for message in site.queue()] == ["held"]
    assert site.admin("queue", "release", "--all") == "1 message released\n"
    site.wait_for_empty_queue()
    assert [mail.sender for mail in hop.mail[2:]] == ["eve@two.test"]


def test_orders_given_while_stopped_are_obeyed_at_the_start(site: Site, hop: NextHop, ids: list[str]) -> None:
    site.stop()
    for order, id in zip(("retry", "hold", "delete"), ids, strict=True):
        site.admin("queue", order, id)
    assert listed(site) == ids[:2]
    site.start()
    wait_until_gone(site, ids[0], ids[2])
    assert (listed(site), [mail.sender for mail in hop.mail]) == ([ids[1]], ["ann@one.test"])


def test_delete_sends_no_bounce_and_spares_other_recipients(site: Site, hop: NextHop) -> None:
    hop.replies = {"RCPT TO:<gone": "550 5.1.1 who?", **hop.replies}
    alone, shared = site.send([BOB, "gone@far.test"]), site.send([BOB, "cy@other.test"])
    wait_until_deferred(site, 2)
    done = site.command("queue", "delete", "--domain", "far.test")
    assert done.returncode and shared in done.stderr
    wait_until_gone(site, alone)
    assert listed(site) == [shared] and "bounce msg" not in site.log()


def test_orders_reach_messages_that_wait_behind_a_hung_host(site: Site, hop: NextHop) -> None:
    hop.replies.clear()
    hop.stall_at(GREETING)
    for _ in range(2):
        site.send(BOB)
    spam = [site.send(BOB, sender="spam@two.test") for _ in range(5)]
    held = site.send(BOB, sender="held@two.test")
    site.send(BOB)
    site.wait_for_log("^new msg", 9)
    site.admin("queue", "hold", held)
    site.admin("queue", "delete", "--sender", "spam@two.test")
    wait_until_gone(site, *spam)
    hop.resume()
    wait_for(lambda: listed(site) == [held], "the rest to leave")
    site.admin("queue", "release", held)
    site.wait_for_empty_queue()
    assert [mail.sender for mail in hop.mail] == [SENDER] * 3 + ["held@two.test"]


def test_a_message_deleted_in_flight_leaves_without_a_bounce(site: Site, hop: NextHop) -> None:
    hop.replies = {END_OF_DATA: lambda _: "554 5.7.1 spam" if hop.resumed.wait() else None}
    id = site.send(BOB)
    hop.wait_for_command("DATA")
    site.admin("queue", "delete", id)
    hop.resume()
    wait_until_gone(site, id)
    assert "bounce msg" not in site.log()


def test_a_storm_of_orders_loses_and_repeats_nothing(site: Site, hop: NextHop) -> None:
    maildir = site.add_user("ann")
    turns = itertools.cycle(["450 4.2.1 later", "450 4.2.1 not yet", None])
    hop.replies = {"RCPT": lambda _: next(turns)}
    groups = [[f"user{number}@far{domain}.test" for domain in range(3)] for number in range(150)]
    site.wait_for_log("^status: ")
    with ThreadPoolExecutor(3) as senders:
        sent = [senders.submit(site.send, [f"ann@{DOMAIN}", *group]) for group in groups]
        while not all(one.done() for one in sent):
            for order in ("hold", "release", "retry"):
                site.admin("queue", order, "--all")
                site.signal(signal.SIGALRM)
    hop.replies.clear()

    # An attempt that is running when the order comes may still be deferred.
    def are_all_settled() -> bool:
        return all(message["state"] == "deferred" for message in site.queue())

    wait_for(are_all_settled, "the attempts to end")
    site.admin("queue", "retry", "--all")
    wait_until_gone(site, *(one.result() for one in sent))
    assert hop.recipients() == sorted(itertools.chain(*groups))
    assert len(mail_in(maildir)) == len(groups)


def test_a_damaged_file_is_named_and_stops_no_other(site: Site, hop: NextHop, ids: list[str]) -> None:
    site.stop()
    whole = [file_of(site, id).read_bytes() for id in ids]
    for id in ids[:2]:
        file_of(site, id).write_bytes(b"Subject: cut short")
    site.admin("queue", "retry", "--all")
    site.start()
    site.wait_for_log(rf"^alert: .*cannot read .*/{ids[0]}, ")
    wait_until_gone(site, ids[2])
    assert [message["state"] for message in site.queue()] == ["damaged"] * 2
    assert "is damaged" in site.command("queue", "show", ids[0]).stderr

    site.admin("queue", "delete", ids[0])
    file_of(site, ids[1]).write_bytes(whole[1])
    site.admin("queue", "retry", ids[1])
    wait_until_gone(site, *ids)
    assert [mail.sender for mail in hop.mail] == ["", "eve@two.test"]


def test_content_that_changed_on_disk_is_never_sent(site: Site, hop: NextHop) -> None:
    id = site.send(BOB, MESSAGE + b"filler\r\n" * 50_000)
    wait_until_deferred(site)
    hop.replies.clear()
    file_of(site, id).write_bytes(file_of(site, id).read_bytes().replace(b"Hello.", b"Jello."))
    site.admin("queue", "retry", id)
    assert "fails_its_checksum" in wait_for_verdicts(site, 2)[1]
    assert listed(site) == [id] and not hop.mail
