"""Numbered mail from several clients at once, with a record of what was acknowledged."""

import base64
import itertools
import random
import smtplib
import threading
from typing import Self

from harness.sink import FAR_DOMAIN
from harness.site import DOMAIN, Site
from harness.system import wait_for

LOCAL = [f"{name}@{DOMAIN}" for name in ("ann", "bob", "cat")]
RELAYED = f"dan@{FAR_DOMAIN}"
# A bounce would go to the next hop too, and be noticed there.
SENDER = f"sender@{FAR_DOMAIN}"
CLIENTS = 6

LINE_BYTES = 77
TEXT = base64.encodebytes(random.Random(0).randbytes(1 << 20))


def is_large(number: int) -> bool:
    """Large messages bypass the journal, and travel between the programs in several pieces."""
    return number % 7 == 0


def message(number: int) -> bytes:
    """With LF line ends, as it is stored."""
    choose = random.Random(number).randrange
    first, lines = choose(10_000), choose(1800, 4000) if is_large(number) else choose(1, 1200)
    body = TEXT[first * LINE_BYTES : (first + lines) * LINE_BYTES]
    return b"Subject: drill %d\n\n%bend of %d\n" % (number, body, number)


def recipients(number: int) -> list[str]:
    return [LOCAL[:1], LOCAL[1:2], [RELAYED], LOCAL, [LOCAL[2], RELAYED]][number % 5]


class Traffic:
    """It flows inside a `with` block. A message that fails is not sent again."""

    def __init__(self, site: Site, first_number: int) -> None:
        self.site = site
        self.numbers = itertools.count(first_number)
        # The queue's id for each number.
        self.acknowledged: dict[int, str] = {}
        self.refusals: list[str] = []
        self.stopping = threading.Event()
        self.clients = [threading.Thread(target=self.keep_sending) for _ in range(CLIENTS)]

    def __enter__(self) -> Self:
        for client in self.clients:
            client.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stopping.set()
        for client in self.clients:
            client.join()

    def wait_for_more(self, count: int) -> None:
        goal = len(self.acknowledged) + count
        wait_for(lambda: len(self.acknowledged) >= goal, f"{count} more acknowledgements", 120, 0.005)

    def keep_sending(self) -> None:
        while not self.stopping.is_set():
            try:
                with self.site.smtp() as client:
                    client.ehlo()
                    while not self.stopping.is_set():
                        self.send(client, next(self.numbers))
            except OSError:
                self.stopping.wait(0.02)

    def send(self, client: smtplib.SMTP, number: int) -> None:
        replies = [client.mail(SENDER), *map(client.rcpt, recipients(number))]
        if all(code == 250 for code, _ in replies):
            replies.append(client.data(message(number).replace(b"\n", b"\r\n")))
        for code, text in replies:
            if code >= 500:
                self.refusals.append(f"message {number} was refused for good: {code} {text!r}")
            if code != 250:
                raise smtplib.SMTPResponseException(code, text)
        self.acknowledged[number] = replies[-1][1].split()[-1].decode()
