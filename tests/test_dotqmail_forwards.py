"""Forwards, list owners and loops."""

from harness.attempts import deliver, first_attempt
from harness.next_hop import NextHop
from harness.sending import route_all
from harness.site import DOMAIN, HOST, MESSAGE, SENDER, Site, mail_in, wait_for_mail, write_as_owner
from harness.users import assign_homes


def test_forwards_leave_as_one_message(site: Site) -> None:
    alice, bob, carol = assign_homes(site, "alice", "bob", "carol")
    dave = site.add_user("dave")
    alice.write(".qmail", f"&{bob.address}\n{carol.address}\n&dave\n./Maildir/\n")
    attempt = deliver(site, alice.address)
    assert attempt.text.startswith("did_1+3+0/qp_")
    site.wait_for_log(f"msg {attempt.forwarded_id} to local", 3)

    original = mail_in(alice.maildir)[0].split(b"\n", 1)[1]
    copies = {bob.address: bob.maildir, carol.address: carol.maildir, f"dave@{DOMAIN}": dave}
    for address, maildir in copies.items():
        [mail] = wait_for_mail(maildir)
        assert mail.startswith(f"Return-Path: <{SENDER}>\nDelivered-To: {address}\n".encode())
        assert mail.endswith(original) and mail.count(b"Return-Path") == 1


def test_a_path_without_its_dot_is_an_address(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    alice.write(".qmail", "Maildir/\n")
    assert first_attempt(site, deliver(site, alice.address).forwarded_id).address == f"Maildir/@{DOMAIN}"


def test_forwards_are_sent_after_exit_99_but_not_after_a_failure(site: Site) -> None:
    alice, bob, carol = assign_homes(site, "alice", "bob", "carol")
    alice.write(".qmail-default", f"&{bob.address}\n|exit $DEFAULT\n&{carol.address}\n")
    alice.write(".qmail-x", f"&{bob.address}\n./Maildir/\n", 0o700)
    alice.write(".qmail-y", f"&{bob.address}\n|true\n", 0o700)
    results = [deliver(site, f"alice-{end}@{HOST}").result for end in ("100", "111", "x", "y")]
    assert results == ["failure", "deferral", "deferral 4.7.0", "deferral 4.7.0"]
    assert deliver(site, f"alice-99@{HOST}").text.startswith("did_0+1+1/")
    [mail] = wait_for_mail(bob.maildir)
    assert b"Delivered-To: alice-99@" in mail and not mail_in(carol.maildir)


def test_owner_files_replace_the_sender(site: Site) -> None:
    alice, bob = assign_homes(site, "alice", "bob")
    alice.write(".qmail-list", f"&{bob.address}\n", 0o700)
    bob.write(".qmail", '|echo "<$SENDER>"\n')

    def sender_seen(sender: str) -> str:
        forwarded = deliver(site, f"alice-List@{HOST}", sender=sender).forwarded_id
        return first_attempt(site, forwarded).text.split("/")[0]

    alice.write(".qmail-default", "#\n")
    assert sender_seen(SENDER) == f"<{SENDER}>"
    alice.write(".qmail-list-owner", "#\n")
    assert sender_seen(SENDER) == f"<alice-List-owner@{HOST}>"
    alice.write(".qmail-list-owner-default", "#\n")
    assert sender_seen(SENDER) == f"<alice-List-owner-bob={HOST}@{HOST}>"
    assert f"from <alice-List-owner-@{HOST}-@[]>" in site.log()
    assert sender_seen("") == "<>"


def test_a_verp_bounce_goes_to_the_list_owner(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    alice.write(".qmail-list", f'|echo "$NEWSENDER"\n&gone@{HOST}\n')
    alice.write(".qmail-list-owner", "#\n")
    alice.write(".qmail-list-owner-default", "./Maildir/\n")
    assert deliver(site, f"alice-list@{HOST}").text.startswith(f"alice-list-owner-@{HOST}-@[]/")
    [bounce] = wait_for_mail(alice.maildir)
    assert bounce.startswith(f"Return-Path: <>\nDelivered-To: alice-list-owner-@{HOST}\n".encode())
    assert f"<gone@{HOST}>:".encode() in bounce


def test_only_the_same_delivered_to_in_the_header_is_a_loop(site: Site) -> None:
    [alice] = assign_homes(site, "alice")
    line = f"Delivered-To: {alice.address}\r\n".encode()
    assert deliver(site, alice.address, line + MESSAGE).result == "failure 5.4.6"
    for message in (line.title() + MESSAGE, line.replace(b"\r", b".org\r") + MESSAGE, MESSAGE + line):
        assert deliver(site, alice.address, message).result == "success"


def test_a_ring_of_forwards_ends_in_one_bounce(site: Site) -> None:
    alice, bob, carol = assign_homes(site, "alice", "bob", "carol")
    alice.write(".qmail", f"./Maildir/\n&{bob.address}\n")
    bob.write(".qmail", f"./Maildir/\n&{alice.address}\n")
    site.send(alice.address, sender=carol.address)
    assert b"5.4.6" in wait_for_mail(carol.maildir)[0]
    site.wait_for_empty_queue()
    assert [len(mail_in(home.maildir)) for home in (alice, bob, carol)] == [1, 1, 1]


def test_an_alias_keeps_dsn_wishes_and_a_list_does_not(stopped_site: Site) -> None:
    site = stopped_site
    domain = site.root / "domains" / DOMAIN
    write_as_owner(domain / ".qmail-alias", "&a@far.test\n")
    write_as_owner(domain / ".qmail-list", "&b@far.test\n")
    write_as_owner(domain / ".qmail-list-owner", "#\n")
    with NextHop() as hop:
        route_all(site, hop)
        site.start()
        for count, name in enumerate(["alias", "list"], 1):
            options = ["SMTPUTF8", "RET=HDRS", "ENVID=x1"]
            site.send(f"{name}@{DOMAIN}", mail_options=options, rcpt_options=["NOTIFY=NEVER"])
            hop.wait_for_mail(count)
        as_alias, as_list = (line.split()[3:] for line in hop.commands("MAIL"))
        assert (as_alias, as_list) == (["SMTPUTF8", "RET=HDRS", "ENVID=x1"], ["SMTPUTF8"])
        assert hop.commands("RCPT") == ["RCPT TO:<a@far.test> NOTIFY=NEVER", "RCPT TO:<b@far.test>"]
