import gc
import importlib.util
import logging
import os
import signal
import sys

import psutil
import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # before torch loads: processes already outnumber the cores
os.environ["GLOO_SOCKET_IFNAME"] = next(
    name for name, entries in psutil.net_if_addrs().items() if any(entry.address == "127.0.0.1" for entry in entries)
)
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")  # or torch_xla asks a cloud metadata server for TPUs
os.environ["USE_TORCH_XLA"] = "0"  # or transformers imports torch_xla, which replaces torch's GRU and clip_grad_norm_
if importlib.util.find_spec("apex") is None:
    sys.path.append(os.path.join(os.path.dirname(__file__), "support", "apex_double"))
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as in a shell's background job, whose children inherit that
    signal.signal(signal.SIGINT, signal.default_int_handler)
logging.getLogger("accel").addHandler(logging.NullHandler())


def pytest_addoption(parser):
    parser.addoption("--one-process", action="store_true", help="leave out what Wine cannot run: several, and S3")


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        is_alone = hasattr(item.function, "__wrapped__") and item.callspec.params.get("processes") == 1  # @on(1)
        return ("pools" in item.fixturenames and not is_alone) or "s3_server" in item.fixturenames

    if config.getoption("--one-process"):
        config.hook.pytest_deselected(items=[*filter(is_left_out, items)])
        items[:] = [item for item in items if not is_left_out(item)]


def pytest_collection_finish():
    gc.freeze()  # or each full collection would look through torch's million objects


@pytest.fixture(scope="session")
def pools():
    from tests.support.pool import Pools

    pools = Pools()
    yield pools
    pools.close()


@pytest.fixture(scope="session")
def s3_server():
    pytest.importorskip("moto")
    from tests.support.s3 import Server

    server = Server()
    yield server
    server.kill()


@pytest.fixture
def bucket(s3_server):
    """A new bucket on loopback, at which this process's `s3://` points. A pool's worker calls `in_use` itself."""
    with (bucket := s3_server.new_bucket()).in_use():
        yield bucket
