"""Kills and power cuts under load, each followed by an audit of all the mail."""

import contextlib
import os
import re
import signal
from collections import Counter
from collections.abc import Iterator

from harness.disk import LoopDisk
from harness.sink import Sink
from harness.site import Site
from harness.system import is_listening, wait_for
from harness.traffic import LOCAL, RELAYED, Traffic, is_large, message, recipients

PROGRAMS = [
    "smtpd",
    "queue-submit",
    "queue-manager",
    "local-deliver",
    "remote-send",
    "directoryd",
    "supervisor",
]
JOURNAL_BYTES = 32 << 20

# Enough to show that mail flows again, and so that the queue has been recovered.
MESSAGES_AFTERWARDS = 10


class Drill:
    """Each round raises AssertionError if mail was lost, torn or needlessly repeated."""

    def __init__(self, site: Site, sink: Sink, disk: LoopDisk | None) -> None:
        self.site, self.sink, self.disk = site, sink, disk
        self.maildirs = {address: site.add_user(address) for address in LOCAL}
        self.totals: Counter[str] = Counter()
        self.next_number = 0
        # The ids that had left the queue before the fault, and so were not in flight.
        self.finished: set[str] = set()
        site.control("smtproutes", sink.route)
        self.hold_deliveries(False)
        site.start()

    def kill(self, program: str, after_messages: int) -> None:
        with self.round() as traffic:
            traffic.wait_for_more(after_messages)
            victims = self.site.pids(program)
            self.note_fault(traffic)
            for pid in victims:
                os.kill(pid, signal.SIGKILL)
            if program == "supervisor":
                self.site.stop()
                self.start_again()
            traffic.wait_for_more(MESSAGES_AFTERWARDS)
        self.totals["kills"] += 1

    def cut_power(self, after_messages: int, held: bool = False) -> None:
        """With deliveries `held`, the queue has the only copy of every message."""
        assert self.disk
        if held:
            self.site.stop()
            self.hold_deliveries(True)
            self.site.start()
        with self.round(most_copies=1 if held else 2) as traffic:
            traffic.wait_for_more(after_messages)
            self.note_fault(traffic)
            self.disk.cut_power()
            self.site.kill()
            self.disk.unmount()
            self.disk.mount()
            self.hold_deliveries(False)
            self.start_again()
            traffic.wait_for_more(MESSAGES_AFTERWARDS)
        self.totals["power cuts"] += 1

    def hold_deliveries(self, held: bool) -> None:
        for name in ("concurrencylocal", "concurrencyremote"):
            self.site.control(name, "0" if held else "20")
        if self.disk:
            self.disk.sync()

    def start_again(self) -> None:
        wait_for(lambda: not is_listening(self.site.port), "the SMTP port to close")
        # Complaints from before this are of a disk that had no power.
        os.truncate(self.site.log_path, 0)
        self.site.start()

    def note_fault(self, traffic: Traffic) -> None:
        self.finished = set(re.findall(r"end msg (\d+)", self.site.log()))
        journaled = sum(len(message(number)) for number in list(traffic.acknowledged) if not is_large(number))
        self.totals["rounds that wrapped the journal"] += journaled > JOURNAL_BYTES

    @contextlib.contextmanager
    def round(self, most_copies: int = 2) -> Iterator[Traffic]:
        os.truncate(self.site.log_path, 0)
        with Traffic(self.site, self.next_number) as traffic:
            yield traffic
        self.next_number = next(traffic.numbers)
        assert not traffic.refusals, traffic.refusals
        self.empty_the_queue()
        self.audit(traffic.acknowledged, most_copies)
        assert not re.search("internal error|panicked", self.site.log())
        if self.disk:
            # What the audit has removed must not come back in the next round.
            self.disk.sync()

    def empty_the_queue(self) -> None:
        def retry_what_is_left() -> bool:
            damage = re.findall("cannot read queue/.*", self.site.log())
            assert not damage, f"{len(damage)} complaints of damage, such as: {damage[0]}"
            if not os.listdir(self.site.root / "queue/new"):
                return True
            self.site.signal(signal.SIGALRM)
            return False

        wait_for(retry_what_is_left, "an empty queue", 120, 0.3)

    def take_delivered(self) -> Iterator[tuple[str, bytes]]:
        yield from ((RELAYED, stored) for stored in self.sink.take())
        for address, maildir in self.maildirs.items():
            for path in (maildir / "new").iterdir():
                yield address, path.read_bytes()
                path.unlink()

    def audit(self, acknowledged: dict[int, str], most_copies: int) -> None:
        copies: Counter[tuple[int, str]] = Counter()
        for address, stored in self.take_delivered():
            subject = re.search(rb"^Subject: drill (\d+)$", stored, re.MULTILINE)
            assert subject, f"{address} got a torn or stray message: {stored[:500]!r}"
            number = int(subject[1])
            assert stored[subject.start() :] == message(number), f"message {number} to {address} is torn"
            assert address in recipients(number), f"message {number} was not for {address}"
            copies[number, address] += 1
        owed = [(number, address) for number in acknowledged for address in recipients(number)]
        lost = [copy for copy in owed if copy not in copies]
        assert not lost, f"{len(lost)} of {len(owed)} copies were lost, such as {lost[:5]}"
        for (number, address), count in copies.items():
            allowed = 1 if acknowledged.get(number) in self.finished else most_copies
            assert count <= allowed, f"message {number} reached {address} {count} times"
        self.totals["messages acknowledged"] += len(acknowledged)
        self.totals["copies delivered"] += len(copies)
        self.totals["copies repeated"] += copies.total() - len(copies)


@contextlib.contextmanager
def drill_on(file_system: str | None) -> Iterator[Drill]:
    """On a loop mount of that kind, or else in the temporary directory."""
    with contextlib.ExitStack() as stack:
        disk = stack.enter_context(LoopDisk(file_system, 2048)) if file_system else None
        site = stack.enter_context(Site(disk.path if disk else None))
        try:
            yield Drill(site, stack.enter_context(Sink()), disk)
        except Exception:
            print(site.log()[-5000:])
            raise
