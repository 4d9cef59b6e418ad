"""Every name, signature, key and flag that has been released. Add to these lists, and never take away."""

import ast
import inspect
import operator
import types
from pathlib import Path

import pytest
import torch

import accel
from accel.tools import cli

RELEASED_NAMES = Path(__file__).with_name("released_names.txt").read_text().splitlines()

# By key: its default, and a value that it takes.
KEYS = {
    "backend": ("auto", "fsdp"),
    "device": ("auto", "cuda:1"),
    "precision": ("fp32", "bf16"),
    "opt_level": (None, "O2"),
    "loss_scale": ("dynamic", 128),
    "min_loss_scale": (1, 2),
    "max_loss_scale": (2**24, 1024),
    "loss_scale_growth_interval": (2000, 7),
    "accumulation_steps": (1, 4),
    "global_batch_size": (None, 256),
    "batches_per_update": (None, 8),
    "bitwise": (False, True),
    "threads": (None, 1),
    "shard_optimizer": (False, True),
    "offload": (None, "optimizer"),
    "record": (None, "run.record"),
    "clip_grad_norm": (None, 0.5),
    "clip_grad_value": (None, 0.5),
    "on_nonfinite": ("skip", "raise"),
    "max_skipped_steps": (100, 3),
    "seed": (None, 7),
    "sync_batchnorm": (False, True),
    "fused": (True, False),
    "compile": (False, {"mode": "reduce-overhead"}),
    "activation_checkpointing": (False, True),
    "fsdp_blocks": ((), ("Block",)),
    "shard_size": (None, 1),
    "tensor_parallel": (1, 2),
    "tp_plan": (None, {"up": "colwise"}),
    "find_unused_parameters": (True, False),
    "gradient_compression": (None, "bf16"),
    "xla_barrier": (True, False),
    "trackers": (None, {"jsonl": "metrics.jsonl"}),
    "handle_signals": (None, True),
    "timeout": (600, 5),
}
SPELLINGS = {
    "backend": ["accelerator"],
    "precision": ["mixed_precision", "AUTO_CAST", "USE_AMP"],
    "opt_level": ["FP16_OPT_LEVEL"],
    "loss_scale": ["FP16_LOSS_SCALE"],
    "min_loss_scale": ["FP16_MIN_LOSS_SCALE"],
    "max_loss_scale": ["FP16_MAX_LOSS_SCALE"],
    "accumulation_steps": [
        "GRAD_ACCUMULATE_STEPS",
        "ACCUMULATE_STEP",
        "gradient_accumulation_steps",
        "accumulate_grad_batches",
    ],
    "clip_grad_norm": ["GRADIENT_CLIP", "grad_clip", "max_grad_norm", "gradient_clip_val"],
    "seed": ["RNG_SEED"],
    "sync_batchnorm": ["SYNCBN"],
}
CHOICES = {
    "backend": ["auto", "cpu", "ddp", "apex", "xla", "fsdp"],
    "device": ["auto", "cpu", "cuda", "cuda:0", "mps"],
    "precision": ["fp32", "bf16", "fp16", "mixed", "bf16-true", "fp16-true"],
    "opt_level": ["O0", "O1", "O2", "O3"],
    "on_nonfinite": ["skip", "raise", "ignore"],
    "gradient_compression": ["bf16", "fp16"],
}
BACKEND_NAMES = {"ddp": ["NativeDDP", "TorchAMPDDP", "nccl", "gloo"], "apex": ["ApexDDP"], "xla": ["XlaDDP", "tpu"]}
COMMANDS = [
    "config",
    "inspect runs/first",
    "check --backend cpu --nproc 2 --import mine --json",
    "diff a b --json",
    "run --nproc 2 --config run.yaml --set seed=1 --set backend=ddp -m train --its-own-flag",
    "run --nnodes 2 --node-rank 0 --master-addr host0 --master-port 29500 --max-restarts 3 train.py",
    "run --rdzv-backend c10d --rdzv-endpoint host0:1 --rdzv-id job --rdzv-conf a=b --local-addr host1 train.py",
]


def signature_of(text):
    """That of a function which is declared with the parameters in `text`."""
    function = ast.parse(f"lambda {text}: None", mode="eval")
    return inspect.signature(eval(compile(function, "released_names.txt", "eval")))


@pytest.fixture
def acc():
    with accel.get_accelerator("cpu") as acc:
        yield acc


NEW_DEFAULTS = {("accel.Accelerator.backward_step", "reduction"): None}  # each with its upgrade step in CHANGELOG.md


@pytest.mark.parametrize("line", RELEASED_NAMES)
def test_every_released_call_still_means_the_same(acc, line):
    path, bracket, parameters = line.partition("(")
    found = operator.attrgetter(path)(types.SimpleNamespace(accel=accel, loader=acc.set_up_loader([1])))
    if not bracket:
        return
    today = {name: parameter for name, parameter in inspect.signature(found).parameters.items() if name != "self"}
    released = signature_of(parameters.removesuffix(")")).parameters
    for name, then in released.items():
        assert (today[name].kind, today[name].default) == (then.kind, NEW_DEFAULTS.get((path, name), then.default)), (
            name
        )
    by_position = [name for name, value in released.items() if value.kind == value.POSITIONAL_OR_KEYWORD]
    assert list(today)[: len(by_position)] == by_position
    assert [name for name, value in today.items() if name not in released and value.default is value.empty] == []


def test_every_public_name_is_pinned():
    pinned = {line.partition("(")[0] for line in RELEASED_NAMES}
    exported = {
        f"{package.__name__}.{name}" for package in (accel, accel.runner, accel.optim) for name in package.__all__
    }
    members = {f"accel.Accelerator.{name}" for name in vars(accel.Accelerator) if not name.startswith("_")}
    assert (exported | members) - pinned == set()


def test_the_classes_keep_their_bases_and_names():
    assert issubclass(accel.AccelError, Exception)
    assert all(issubclass(kind, accel.AccelError) for kind in (accel.ConfigError, accel.BackendUnavailableError))
    backends = ["CPU", "NativeDDP", "ApexDDP", "XLA", "FSDP"]
    classes = [getattr(accel, f"{name}Accelerator") for name in backends]
    assert [kind.backend for kind in classes if issubclass(kind, accel.Accelerator)] == CHOICES["backend"][1:]
    hooks = ["EMA", "Profiler", "Metrics", "Progress", "Hook", "EmptyCache", "EarlyStopping", "Checkpoint"]
    assert [getattr(accel.runner, name).priority for name in hooks] == [10, 20, 30, 40, 50, 60, 70, 90]


def test_what_a_hook_may_read_of_its_runner(acc):
    model = torch.nn.Linear(1, 1)
    runner = accel.Runner(acc, model, torch.optim.SGD(model.parameters()), step=lambda model, x: model(x).mean())
    history = runner.fit([torch.ones(1)] * 2, epochs=1)
    assert (runner.acc, runner.model, runner.evaluated_model, runner.history) == (acc, model, model, history)
    assert (runner.loader.epoch, runner.epoch, runner.updates, runner.total_updates) == (1, 0, 2, 2)
    assert [step.index for step in runner.steps] == [2]


@pytest.mark.parametrize("key", KEYS)
def test_every_key_keeps_its_default_its_spellings_and_its_variable(monkeypatch, tmp_path, key):
    default, value = KEYS[key]
    monkeypatch.chdir(tmp_path)
    assert getattr(accel.Config(), key) == default
    for spelling in (key, *SPELLINGS.get(key, ())):
        assert getattr(accel.Config(**{spelling: value}), key) == value
    for choice in CHOICES.get(key, ()):
        assert getattr(accel.Config(**{key: choice}), key) == choice
    monkeypatch.setenv(f"ACCEL_{key.upper()}", "Block" if key == "fsdp_blocks" else str(value))
    with accel.CPUAccelerator({"batches_per_update": 1} if key == "bitwise" else {}) as acc:
        assert getattr(acc.config, key) == value


def test_every_key_is_pinned_and_backends_keep_their_other_names():
    assert list(accel.Config.model_fields) == list(KEYS)
    for backend, names in BACKEND_NAMES.items():
        assert {accel.Config(backend=name).backend for name in names} == {backend}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_still_taken(command):
    assert callable(cli._parser().parse_args(command.split()).command)


def test_the_version_flag(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out[0].isdecimal()
