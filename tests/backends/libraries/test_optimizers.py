"""The optimizers of torch, timm, torchao and bitsandbytes on `fsdp`: each gives `ddp`'s weights, or an error."""

import functools
import importlib
import inspect
import sys
import warnings
from unittest.mock import MagicMock

import pytest
import torch
from torch import nn

from accel import AccelError
from tests.backends.test_fsdp import on_two
from tests.support.pool import on
from tests.support.toys import gap

X = torch.linspace(-1, 1, 8 * 64).view(8, 64).sin()


def wide():
    """The first weight is large enough for 8 bits, and its rows divide neither among processes nor into blocks."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 68), nn.Tanh(), nn.Linear(68, 5, bias=False))


def fit(model, optimizer, updates=3):
    """All have the same batch, so the gradients are one process's to the last bit."""
    with torch.compiler.set_stance("force_eager"):  # or torchao compiles its step for each shape
        getattr(optimizer, "train", bool)()
        for _ in range(updates):
            model(X.to(next(model.parameters()).device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def from_timm(name):
    """torchvision's wheels do not load beside torch's CPU build, and timm needs it only for images."""
    parts = ("", ".ops", ".ops.misc", ".datasets", ".transforms", ".transforms.functional")
    sys.modules.update(stand_ins := {f"torchvision{part}": MagicMock() for part in parts})
    try:
        return importlib.import_module(f"timm.{name}")
    finally:
        for module in stand_ins:
            del sys.modules[module]


def optimizers_of(library):
    if library == "timm":
        optim = from_timm("optim")
        names = optim.list_optimizers(exclude_filters=["fused*", "bnb*", "adahessian"])  # not timm's, or second-order
        return {name: functools.partial(optim.create_optimizer_v2, opt=name, lr=0.01) for name in names}
    module = importlib.import_module(f"{library}.optim")
    kinds = {
        name: kind
        for name, kind in vars(module).items()
        if inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer)
    }
    left_out = {"Optimizer", "LBFGS", "SparseAdam", "Muon", "CPUOffloadOptimizer"}  # they need other arguments
    options = {"SGD": {"momentum": 0.9}, "LARS": {"momentum": 0.9}, "Pytorch": {"momentum": 0.9}}
    return {
        name: functools.partial(
            kind, lr=0.01, **next((own for key, own in options.items() if name.startswith(key)), {})
        )
        for name, kind in kinds.items()
        if name not in left_out
    }


@pytest.mark.slow
@pytest.mark.parametrize("library", ["torch", "timm", "torchao", "bitsandbytes"])
@on_two
def test_every_optimizer_gives_ddps_weights_or_an_error(make, library):
    warnings.simplefilter("ignore")
    gaps, refused = {}, []
    for name, create in optimizers_of(library).items():
        weights = {}
        for backend in ("ddp", "fsdp"):
            with make(backend=backend, fused=False) as acc:
                try:
                    model, optimizer, _ = acc.set_up(model := wide(), create(model.parameters()))
                    fit(model, optimizer)
                except AccelError:
                    refused.append(name)
                    break
                except (NotImplementedError, ValueError, KeyError):
                    if backend == "fsdp":
                        raise
                    break  # the library has no such kernel for the CPU
                weights[backend] = acc.state_dict(model)
        if len(weights) == 2:
            gaps[name] = gap(*weights.values()) / gap(weights["ddp"], wide())
    assert {name: share for name, share in gaps.items() if not share < 1e-3} == {}
    assert refused == (["kron", "kronc", "kronw"] if library == "timm" else [])
    assert len(gaps) > 5


def eight_bit(library, parameters):
    return importlib.import_module(f"{library}.optim").AdamW8bit(parameters, lr=0.01)


def run_and_save(make, library, folder, *, resumes, config):
    acc = make(**config)
    model, optimizer, _ = acc.set_up(model := wide(), eight_bit(library, model.parameters()))
    if resumes:
        acc.load(folder)
    fit(model, optimizer, 2)
    acc.save(folder, sharded=acc.backend == "fsdp" and not resumes)
    state = optimizer.state_dict()
    optimizer.load_state_dict(state)
    fit(model, optimizer, 1)
    return acc.state_dict(model)


@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
def test_an_8_bit_run_goes_on_from_one_layout_to_the_next_as_one_plain_run(pools, tmp_path, library):
    plain = wide()
    optimizer = eight_bit(library, plain.parameters())
    fit(plain, optimizer, 1)
    for number, (count, backend) in enumerate([(2, "fsdp"), (1, "cpu"), (2, "fsdp"), (2, "ddp"), (2, "fsdp")]):
        arguments = {"library": library, "folder": tmp_path, "resumes": number > 0, "config": {}}
        weights = pools.run(count, __name__, "run_and_save", backend, arguments)[0]
        fit(plain, optimizer, 2)
        assert gap(weights, plain) == 0


@pytest.mark.parametrize(
    "config", [{"shard_size": 2}, {"tensor_parallel": 2, "tp_plan": {"0": "colwise", "2": "rowwise"}}]
)
@on(4, backends=["fsdp"])
def test_8_bits_on_a_mesh(make, tmp_path, config):
    plain = wide()
    fit(plain, eight_bit("bitsandbytes", plain.parameters()), 5)
    for resumes in (False, True):
        weights = run_and_save(make, "bitsandbytes", tmp_path, resumes=resumes, config=config)
    assert gap(weights, plain) < 1e-3 * gap(plain, wide())


@on_two
def test_each_process_has_only_its_share_of_an_8_bit_state_and_overrides_hold(make):
    from bitsandbytes.optim import GlobalOptimManager

    acc, model = make(), nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
    GlobalOptimManager.get_instance().register_module_override(model[1], "weight", {"optim_bits": 32})
    try:
        acc.set_up(model, optimizer := eight_bit("bitsandbytes", model.parameters()))
        fit(model, optimizer, 1)
    finally:
        GlobalOptimManager.get_instance().initialize()
    assert len(optimizer.state) == 2
    states = optimizer.state_dict()["state"].values()
    assert [next(own for own in state.values() if isinstance(own, dict))["state1"].dtype for state in states] == [
        torch.uint8,
        torch.float32,
        torch.uint8,
        torch.uint8,
    ]


@on_two
def test_bitwise_refuses_block_wise_state_on_shards(make):
    with pytest.raises(AccelError, match=r"bitwise on fsdp .*AdamW8bit"):
        make(bitwise=True, batches_per_update=2).set_up(model := wide(), eight_bit("bitsandbytes", model.parameters()))


@pytest.mark.slow
@on_two
def test_timms_moving_average(make):
    averages = []
    for acc in (None, make()):
        optimizer = torch.optim.SGD((model := wide()).parameters(), 0.1)
        if acc:
            acc.set_up(model, optimizer)
        averages.append(from_timm("utils").ModelEmaV3(model, decay=0.5, exclude_buffers=False))
        for _ in range(3):
            fit(model, optimizer, 1)
            averages[-1].update(model)
    assert gap(*averages) < 1e-7


@on_two
def test_a_later_group_resumes_and_a_hook_is_refused(make):
    state = None
    for steps in (2, 4, 6):
        with make() as acc:
            acc.set_up(model := wide(), optimizer := eight_bit("bitsandbytes", model[2].parameters()))
            optimizer.add_param_group({"params": [*model[0].parameters()]})
            if state:
                optimizer.load_state_dict(state)
            fit(model, optimizer, 2)
            state = optimizer.state_dict()
            assert {own["step"] for own in state["state"].values()} == {steps}
            optimizer.register_step_post_hook(print)
            with pytest.raises(AccelError, match="cannot have a step hook"):
                fit(model, optimizer, 1)
