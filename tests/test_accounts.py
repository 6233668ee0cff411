"""Mail for the domains and accounts that `nextmail` makes."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

from harness.attempts import deliver, deliver_unchecked, rcpt
from harness.site import DOMAIN, SENDER, STRANGER, Site, mail_in, wait_for_mail, write_as_owner
from harness.users import make_maildir


def test_an_extension_names_a_folder_or_else_the_inbox(site: Site) -> None:
    inbox = site.add_user("alice")
    folders = (".Lists", ".Lists.Rust", ".to-do", ".&BCAEMAQxBD4EQgQw-", ".&XeVPXA-", ".R&-D")
    for folder in folders:
        make_maildir(inbox / folder)
    site.add_user("bob")
    expected = {
        "ALICE": "",
        "alice-lists": ".Lists",
        "Alice+LISTS.rust": ".Lists.Rust",
        "alice+to-do": ".to-do",
        "alice-работа": ".&BCAEMAQxBD4EQgQw-",
        "alice+工作": ".&XeVPXA-",
        "alice+r&d": ".R&-D",
        **dict.fromkeys(("alice-other", "alice+", "alice+new", "alice+.", "alice+./../bob/Maildir"), ""),
        **dict.fromkeys(("alice+Lists/", "alice+/../../bob/Maildir"), ""),
    }
    for local, folder in expected.items():
        assert deliver(site, f'"{local}"@{DOMAIN}').result == "success"
        line = f"Delivered-To: {local}@{DOMAIN}\n".encode()
        assert any(line in mail for mail in mail_in(inbox / folder)), local
    assert sorted(os.listdir(inbox)) == sorted([*folders, "cur", "new", "tmp"])


def test_the_longest_account_name_wins(site: Site) -> None:
    ann, ann_marie = site.add_user("ann"), site.add_user("ann-marie")
    for local in ("ann-marie", "ann-marie+x", "ann-maria"):
        assert deliver(site, f"{local}@{DOMAIN}").result == "success"
    assert (len(mail_in(ann)), len(mail_in(ann_marie))) == (1, 2)
    for local in ("anna", "ann.marie", "-ann", "../ann", "ann/Maildir"):
        assert rcpt(site, f'"{local}"@{DOMAIN}') == "550 5.1.1"


def test_international_names_match_in_any_spelling(site: Site) -> None:
    site.admin("domain", "add", "Пример.test")
    inbox = site.add_user("Андрей@xn--e1afmkfd.test")
    for address in ("андрей@пример.test", "АНДРЕЙ@XN--E1AFMKFD.test", "андреи\u0306+x@ПРИМЕР.test"):
        assert rcpt(site, address, source=STRANGER).startswith("250")
        assert deliver(site, address).result == "success"
    assert len(mail_in(inbox)) == 3


def test_a_domains_files_come_before_accounts_and_its_catch_all_after(site: Site) -> None:
    home = site.add_user("alice").parent.parent
    site.add_user("bob")
    site.add_user("carol")
    assert rcpt(site, f"info@{DOMAIN}") == "550 5.1.1"
    assert deliver_unchecked(site, f"info@{DOMAIN}").result == "failure 5.1.1"
    for name in ("bob", "info", "list-default", "default"):
        write_as_owner(home / f".qmail-{name}", f'|echo "{name},$DEFAULT"\n')
    write_as_owner(home / ".qmail-carol", "")
    expected = {
        "alice": "did_1+0+0",
        "alice-x": "did_1+0+0",
        "carol": "did_1+0+0",
        "bob": "bob,",
        "Info": "info,",
        "list-Join": "list-default,Join",
        "who-else": "default,who-else",
    }
    assert {local: deliver(site, f"{local}@{DOMAIN}").text.split("/")[0] for local in expected} == expected


def test_an_accounts_own_files_direct_its_mail(site: Site) -> None:
    inbox = site.add_user("alice")
    folder = make_maildir(inbox / ".Lists")
    write_as_owner(inbox.parent / ".qmail", "|echo own\n./Maildir/\n")
    write_as_owner(inbox.parent / ".qmail-shop", "|echo shop\n")
    texts = [deliver(site, f"alice{end}@{DOMAIN}").text for end in ("", "+lists", "-shop", "+Shop")]
    assert texts == ["own/did_1+0+1/"] * 2 + ["shop/did_0+0+1/"] * 2
    assert (len(mail_in(inbox)), len(mail_in(folder))) == (1, 1)


def test_adding_and_deleting_show_at_once(site: Site) -> None:
    address = "alice@new.test"
    assert rcpt(site, address, source=STRANGER) == "553 5.7.1"
    site.admin("domain", "add", "new.test")
    assert rcpt(site, address, source=STRANGER) == "550 5.1.1"
    inbox = site.add_user(address)
    assert deliver(site, address).result == "success"
    site.admin("user", "delete", address)
    assert rcpt(site, address) == "550 5.1.1"
    assert site.add_user(address) == inbox and not mail_in(inbox)
    assert rcpt(site, address, source=STRANGER).startswith("250")
    site.admin("domain", "delete", "new.test", "--force")
    assert rcpt(site, address, source=STRANGER) == "553 5.7.1"


def test_a_missing_home_defers(site: Site) -> None:
    home = site.add_user("alice").parent
    home.rename(home.with_name("elsewhere"))
    assert rcpt(site, f"alice@{DOMAIN}") == "451 4.3.0"
    assert deliver_unchecked(site, f"alice@{DOMAIN}").result == "deferral 4.3.0"


def test_a_burst_for_one_mailbox_arrives_once_each(site: Site) -> None:
    inbox = site.add_user("alice", "--quota", "100M")
    folder = make_maildir(inbox / ".Lists")

    def send_from(first: int) -> None:
        with site.smtp() as client:
            for number in range(first, first + 40):
                local = "alice+lists" if number % 4 == 0 else "alice"
                body = "filler\r\n" * (20_000 if number % 50 == 0 else 1)
                client.sendmail(SENDER, f"{local}@{DOMAIN}", f"Subject: {number}\r\n\r\n{body}end\r\n")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(send_from, range(0, 320, 40)))
    wait_for_mail(inbox, 240)
    site.wait_for_empty_queue()
    stored = mail_in(inbox) + mail_in(folder)
    assert sorted(int(re.findall(rb"Subject: (\d+)", mail)[0]) for mail in stored) == list(range(320))
    assert all(mail.endswith(b"end\n") for mail in stored) and len(mail_in(folder)) == 80
