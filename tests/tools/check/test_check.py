"""`accel check`: every backend passes its scenarios, and the scenarios catch backends that are wrong."""

import pytest
import torch

import accel
from accel.backends.base.engine import Engine
from accel.backends.choice import resolve
from accel.backends.xla import tpu_chips
from accel.tools.check import NOT_OFFERED, run_scenario
from accel.tools.cli import main
from accel.tools.scenarios import SCENARIOS
from tests.support.pool import ALL_BACKENDS, on


@pytest.mark.torch_version
@pytest.mark.parametrize("name", [scenario.name for scenario in SCENARIOS])
@on(1, 2, 3, backends=ALL_BACKENDS)
def test_conformance(make, name):
    result = run_scenario(next(scenario for scenario in SCENARIOS if scenario.name == name), make)
    assert result.passed, result
    if result.error == NOT_OFFERED:
        assert name.startswith("a mesh") or (name.startswith("bitwise") and make().backend in ("apex", "xla"))


class DropsItsReduction(Engine):
    def _all_reduce_dense(self, gradients):
        pass


class ClipsFirst(Engine):
    def _all_reduce_dense(self, gradients):
        if self.config.clip_grad_norm:  # each process's mean over its two micro-batches
            torch.nn.utils.clip_grad_norm_(list(gradients), 2 * self.config.clip_grad_norm)
        super()._all_reduce_dense(gradients)


@pytest.mark.parametrize(
    ("fault", "caught_by"), [("DropsItsReduction", ["big batch", "unequal token"]), ("ClipsFirst", ["clipping after"])]
)
@on(2, backends=["cpu"])
def test_a_faulty_backend_is_caught(make, fault, caught_by):
    class FaultyRuntime(accel.DistributedRuntime):
        def _accel_own_engine(self, context):
            return globals()[fault](context)

    class Faulty(accel.CPUAccelerator):
        def open_runtime(self, config, ranks):
            return FaultyRuntime(config, ranks)

    for start in (*caught_by, "evaluation"):
        (scenario,) = (scenario for scenario in SCENARIOS if scenario.name.startswith(start))
        result = run_scenario(scenario, lambda **config: Faulty({"timeout": 60, **config}))
        assert result.passed == (start not in caught_by)
        assert result.error is None or "drifted apart" in result.error


def test_a_key_that_is_refused_by_mistake_fails_its_scenario():
    def make(**config):
        return accel.get_accelerator("cpu", **config, compile="bitwise" in config)

    result = run_scenario(next(scenario for scenario in SCENARIOS if scenario.name.startswith("bitwise")), make)
    assert not result.passed
    assert "bitwise cannot work with compile" in result.error


def test_the_command_fails_when_the_named_backend_cannot_run(monkeypatch, capsys):
    monkeypatch.setattr(torch, "__version__", "1.0")
    assert main(["check", "--backend", "tpu"]) == 1
    assert "xla: not available. backend: xla needs torch_xla" in capsys.readouterr().out


def test_auto_finds_a_tpu_without_the_network(tmp_path, monkeypatch):
    for slot, ids in enumerate([("0x1ae0", "0x005e"), ("0x1ae0", "0x0042"), ("0x10de", "0x005e")]):
        (tmp_path / str(slot)).mkdir()
        for name, text in zip(("vendor", "device"), ids, strict=True):
            (tmp_path / str(slot) / name).write_text(f"{text}\n")
    assert tpu_chips(tmp_path) == 1
    monkeypatch.setattr("accel.backends.xla.tpu_chips", lambda: 4)
    monkeypatch.delenv("PJRT_DEVICE")
    monkeypatch.setattr("accel.backends.choice.available_type", lambda: "tpu")
    monkeypatch.setattr("accel.backends.choice.torch_xla_version", lambda: "2.9.0")
    assert [resolve(accel.Config(device=backend)) for backend in ("auto", "cpu", "tpu")] == ["xla", "cpu", "ddp"]
    monkeypatch.setattr("accel.backends.choice.torch_xla_version", lambda: None)
    assert [resolve(accel.Config(backend=backend)) for backend in ("auto", "tpu")] == ["ddp", "xla"]
    monkeypatch.setattr("accel.backends.choice.available_type", lambda: None)
    with pytest.warns(UserWarning, match="Install TorchTPU or torch_xla"):
        assert resolve(accel.Config()) == "cpu"
