import pytest

from tests.end_to_end.resumable import final_weights
from tests.support import hosts as test_hosts


@pytest.fixture(scope="session")
def unbroken(pools, tmp_path_factory):
    """The weights on which the script in resumable.py ends, if nothing stops it."""
    return final_weights(pools, tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def hosts(tmp_path_factory):
    """host0 and host1, at 10.77.0.1 and 10.77.0.2 on a cable. Each item is the prefix that runs a command on one."""
    with test_hosts.two_hosts(tmp_path_factory.mktemp("hosts")) as prefixes:
        yield prefixes
