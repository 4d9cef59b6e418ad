import gc
import importlib.util
import logging
import os
import sys

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # before torch loads: processes already outnumber the cores
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")  # or torch_xla asks a cloud metadata server for TPUs
if importlib.util.find_spec("apex") is None:
    sys.path.append(os.path.join(os.path.dirname(__file__), "support", "apex_double"))
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
logging.getLogger("accel").addHandler(logging.NullHandler())


def pytest_collection_finish():
    gc.freeze()  # or every set_up would look through torch's million objects for schedulers


@pytest.fixture(scope="session")
def pools():
    from tests.support.pool import Pools

    pools = Pools()
    yield pools
    pools.close()
