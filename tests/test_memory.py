"""Messages stream: no process holds a large one whole. `pytest -s` shows the figures."""

from collections.abc import Iterator

import pytest

from harness.processes import peak_kilobytes
from harness.sink import FAR_DOMAIN, Sink
from harness.site import DOMAIN, MESSAGE, Site, write_as_owner

MESSAGE_BYTES = 50_000_000
MOST_GROWTH_KILOBYTES = 5_000_000 // 1024
LINE = b"x" * 998 + b"\r\n"

# The .qmail file that sends mail each way, and where it must then be, under the home.
WAYS = {
    "maildir": ("./Maildir/", "Maildir/new/*"),
    "mbox": ("./mbox", "mbox"),
    "program": ("|cat >copy", "copy"),
    "forward": (f"&bob@{DOMAIN}", "../bob/Maildir/new/*"),
    "bounce": ("|exit 100", "../bob/Maildir/new/*"),
}


@pytest.fixture
def sink(site: Site) -> Iterator[Sink]:
    with Sink() as sink:
        site.control("smtproutes", sink.route)
        yield sink


def send_large_message(site: Site, to: str, way: str) -> None:
    def deliver(message: bytes) -> dict[int, tuple[str, int]]:
        site.send(to, message, sender=f"bob@{DOMAIN}")
        site.wait_for_empty_queue(120)
        return {pid: (name, peak_kilobytes(pid)) for pid, name in site.processes().items()}

    # A small message first starts every process that the large one needs.
    before = deliver(MESSAGE)
    after = deliver(MESSAGE + LINE * (MESSAGE_BYTES // len(LINE)))
    growth: dict[str, int] = {}
    for pid, (name, peak) in after.items():
        growth[name] = max(growth.get(name, 0), peak - before.get(pid, (name, 0))[1])
    print(f"\npeak growth in KiB, {way}: {growth}")
    assert max(growth.values()) < MOST_GROWTH_KILOBYTES


@pytest.mark.parametrize("way", WAYS)
def test_a_large_local_delivery_takes_little_memory(site: Site, way: str) -> None:
    home, (instruction, place) = site.add_user("ann").parent, WAYS[way]
    site.add_user("bob")
    write_as_owner(home / ".qmail", f"{instruction}\n")
    send_large_message(site, f"ann@{DOMAIN}", way)
    sizes = [path.stat().st_size for path in home.glob(place)]
    assert len(sizes) == 2 if way == "bounce" else max(sizes) > MESSAGE_BYTES * 0.99


def test_a_large_relay_takes_little_memory(site: Site, sink: Sink) -> None:
    send_large_message(site, f"dan@{FAR_DOMAIN}", "relay")
    assert max(map(len, sink.take())) > MESSAGE_BYTES * 0.99
