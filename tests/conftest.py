import importlib.util
import logging
import os
import sys

import pytest

from tests.support.pool import Pools

os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")  # or torch_xla asks a cloud metadata server for TPUs
if importlib.util.find_spec("apex") is None:
    sys.path.append(os.path.join(os.path.dirname(__file__), "support", "apex_double"))
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
logging.getLogger("accel").addHandler(logging.NullHandler())


@pytest.fixture(scope="session")
def pools():
    pools = Pools()
    yield pools
    pools.close()
