"""As root, each test has a network of its own, and so can use port 25 and reach nothing else."""

from collections.abc import Iterator

import pytest

from harness.site import Site
from harness.system import IS_ROOT, enter_private_network


@pytest.fixture(autouse=True)
def private_network(request: pytest.FixtureRequest) -> None:
    if IS_ROOT:
        enter_private_network()
    elif request.node.get_closest_marker("root"):
        pytest.skip("needs root")


@pytest.fixture
def stopped_site() -> Iterator[Site]:
    with Site() as site:
        yield site
        # pytest shows it if the test has failed.
        print(site.log()[-10_000:])
        assert "internal error" not in site.log() and "panicked" not in site.log()


@pytest.fixture
def site(stopped_site: Site) -> Site:
    stopped_site.start()
    stopped_site.wait_until_ready()
    return stopped_site
