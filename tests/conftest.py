import logging
import os
import sys

import pytest
from pool import Pools

os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
logging.getLogger("accel").addHandler(logging.NullHandler())


@pytest.fixture(scope="session")
def pools():
    pools = Pools()
    yield pools
    pools.close()
