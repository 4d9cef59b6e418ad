"""Long-lived worker processes, so that a test on several real processes does not pay for starting them.

@on(2)
def test_something(make):   # runs in both workers, once per backend
    acc = make(accumulation_steps=2)
"""

import faulthandler
import functools
import gc
import importlib.util
import inspect
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import sys
import time
import traceback
import warnings

import pytest
import torch

import accel
from accel.comm.stores import serve_on_loopback
from tests.support import simulated_cuda

REPLICATED = ("cpu", "ddp", "apex")
BACKENDS = (*REPLICATED, "fsdp")
# XLA compiles each new graph, so it runs only the tests that name it. "xla-spmd" is one process with four devices.
ALL_BACKENDS = (*BACKENDS, "xla", "xla-spmd") if importlib.util.find_spec("torch_xla") else BACKENDS
# These run on a GPU for each process, or where there is no GPU at all, on the simulated device.
CUDA_BACKENDS = ("ddp-cuda", "apex-cuda", "fsdp-cuda")
# These run on the simulation under another device type, on which accel may not touch torch.cuda.
CHIP_BACKENDS = ("ddp-chip", "fsdp-chip")
GPUS = torch.cuda.device_count()
simulated_only = pytest.mark.skipif(bool(GPUS), reason="counts on the simulated CUDA device")
gpu_only = pytest.mark.skipif(not GPUS, reason="needs a GPU")
TEST_SECONDS = 240
CAN_FORK = sys.platform != "win32"
# Workers are forked from a server that has imported these, which would take each of them seconds.
PRELOADED = [__name__, "torch._dynamo", "accel.backends.fsdp.runtime"]


def layouts(counts, backends=None):
    """The (processes, backend) pairs to run, as pytest's parameters.

    On one process the backends share `cpu`'s code, except that `apex` has its own 16-bit precisions. So by default
    only `cpu` runs there. SPMD is always one process, and fsdp needs several.
    """
    pairs = [(count, backend) for count in counts for backend in backends or (BACKENDS if count > 1 else ["cpu"])]
    possible = [pair for pair in pairs if not pair[1].startswith("xla-spmd" if pair[0] > 1 else "fsdp")]
    return [pytest.param(count, backend, marks=marks_for(backend, count)) for count, backend in possible]


def marks_for(backend, count=1):
    if backend in CHIP_BACKENDS and (reason := simulated_cuda.why_unavailable("chip")):
        return [pytest.mark.skip(reason=reason)]
    if backend in CUDA_BACKENDS:
        reason = (f"needs {count} GPUs" if count > GPUS else None) if GPUS else simulated_cuda.why_unavailable()
        return [pytest.mark.skip(reason=reason)] if reason else []
    return [pytest.mark.xla] if backend.startswith("xla") else [pytest.mark.slow] if count > 2 else []


def on(*counts, backends=None):
    """Runs the test in every process of a job of each size, with `make(**config)` giving its accelerator."""

    def decorate(test):
        @functools.wraps(test)
        def run_in_pool(pools, processes, backend, **arguments):
            pools.run(processes, test.__module__, test.__name__, backend, arguments)

        own = list(inspect.signature(test).parameters.values())[1:]
        added = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD)
            for name in ("pools", "processes", "backend")
        ]
        run_in_pool.__signature__ = inspect.Signature([*added, *own])
        return pytest.mark.parametrize(("processes", "backend"), layouts(counts, backends))(run_in_pool)

    return decorate


class _Skipped(str):
    pass


class Pools:
    def __init__(self):
        self._pools = {}
        if CAN_FORK:
            multiprocessing.set_forkserver_preload(PRELOADED)
            multiprocessing.forkserver.ensure_running()  # now, before a test changes the environment

    def run(self, count, module, name, backend, arguments):
        simulated = "chip" if backend in CHIP_BACKENDS else "cuda" if backend in CUDA_BACKENDS and not GPUS else None
        key = count, {"xla": 1, "xla-spmd": 4}.get(backend), simulated
        if key not in self._pools:
            if simulated:
                simulated_cuda.build(simulated)  # here, where its failure is the test's
            self._pools[key] = _Pool(*key)
        try:
            results = self._pools[key].run((module, name, backend.removesuffix("-spmd"), arguments))
        except BaseException:
            self._pools.pop(key).close()  # its other workers may still be waiting
            raise
        if isinstance(results[0], _Skipped):
            pytest.skip(results[0])
        return results

    def close(self):
        for pool in self._pools.values():
            pool.close()


class _Pool:
    def __init__(self, count, *devices):
        self._store = serve_on_loopback(0, TEST_SECONDS)
        port, context = self._store.port, multiprocessing.get_context("forkserver" if CAN_FORK else "spawn")
        self._pipes, self._workers = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            self._workers.append(context.Process(target=_serve, args=(theirs, rank, count, port, *devices)))
            self._workers[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def run(self, request):
        for pipe in self._pipes:
            pipe.send(request)
        results, deadline = {}, time.monotonic() + TEST_SECONDS
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"no answer within {TEST_SECONDS} s"
            for pipe in ready:
                failure, results[pipe] = pipe.recv()
                if failure:
                    pytest.fail(f"rank {self._pipes.index(pipe)}:\n{failure}", pytrace=False)
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for worker in self._workers:
            worker.kill()
            worker.join(10)


def _serve(pipe, rank, count, port, xla_devices, simulated):
    # For loader workers. Spawning each takes seconds.
    multiprocessing.set_start_method("fork" if CAN_FORK and "LIKE_MACOS" not in os.environ else "spawn", force=True)
    torch.set_num_threads(1)
    os.environ["CPU_NUM_DEVICES"] = str(xla_devices or 1)
    if xla_devices:
        os.environ["USE_TORCH_XLA"] = "1"  # transformers' default, which conftest.py turns off for other backends
    if count > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")

    if simulated:
        simulated_cuda.install(simulated)
    gc.freeze()

    class Server:
        def pytest_collection(self):  # inside pytest, so that a failed assert shows its values
            while True:
                modules = len(sys.modules)
                pipe.send(_answer(*pipe.recv()))
                if len(sys.modules) > modules:
                    _freeze_garbage_collector()

    pytest.main(
        ["-q", "-s", "-p", "no:cacheprovider", "-p", "no:hypothesispytest", "-p", "no:timeout"], plugins=[Server()]
    )
    sys.exit()


def _freeze_garbage_collector():
    """Hides the libraries' million objects from the collector, so that a full collection is quick."""
    gc.collect()
    gc.freeze()


def _answer(module, name, backend, arguments):
    made = []
    backend, _, device = backend.partition("-")
    faulthandler.dump_traceback_later(TEST_SECONDS - 5, file=sys.__stderr__)  # where it hangs, if it does

    def make(cfg=None, **config):
        config = {"backend": backend, "device": device or "cpu", "timeout": 60, **config}
        if backend == "xla" and "RANK" in os.environ:
            made.append(importlib.import_module("tests.support.xla_over_gloo").XLAOverGloo(config))
        else:
            try:
                made.append(accel.get_accelerator(cfg, **config))
            except accel.ConfigError as error:
                if "needs torch 2.13 or later" in str(error) and torch.__version__ < "2.13":
                    pytest.skip("accel refuses this mesh on this torch, as tests/backends/mesh/test_errors.py shows")
                raise
        return made[-1]

    try:
        if backend == "xla" and "torch_xla" not in sys.modules:
            make().close()  # before a test runs a plain backward, after which autograd would have no thread for XLA
        function = getattr(importlib.import_module(module), name)
        with warnings.catch_warnings():
            result = getattr(function, "__wrapped__", function)(make, **arguments)
        for accelerator in reversed(made):
            accelerator.close()
        assert not torch.distributed.is_initialized(), "the test has left a process group, which would fail a later one"
    except pytest.skip.Exception as skipped:
        for accelerator in reversed(made):
            accelerator.close()
        return None, _Skipped(skipped.msg)
    except BaseException:
        return traceback.format_exc(), None
    finally:
        faulthandler.cancel_dump_traceback_later()
    return None, result
