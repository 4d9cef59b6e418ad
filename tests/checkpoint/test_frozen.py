"""With `frozen=False` a checkpoint lacks the frozen parameters, and knows them again by their fingerprint."""

import json
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import accel
from accel import AccelError
from accel.runner import Checkpoint, Progress
from accel.tools.cli import main
from tests.support.pool import ALL_BACKENDS, marks_for, on
from tests.support.toys import forbid_warnings, gap, mlp, samples, told, train, train_plainly

pytestmark = pytest.mark.torch_version


def tuned():
    """A frozen base, with a tied weight, below a head."""
    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(6, 70), nn.Linear(70, 70), nn.Tanh(), nn.Linear(70, 70)).requires_grad_(False)
    base[3].weight = base[1].weight
    return nn.Sequential(base, nn.Linear(70, 3))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def fit(make, directory, epochs, sharded):
    with make(global_batch_size=12) as acc, mock.patch("accel.checkpoint.frozen._PORTION", 1000 * acc.world_size):
        model, hook = tuned(), Checkpoint(directory, initial=True, best="loss", sharded=sharded, frozen=False)
        hooks = [hook, Progress(enabled=False)]
        runner = accel.Runner(acc, model, adamw(model), step=lambda m, b: F.cross_entropy(m(b[0]), b[1]), hooks=hooks)
        runner.fit(DataLoader(samples(24), batch_size=2), epochs=epochs)
        return {key: tensor.tolist() for key, tensor in acc.state_dict(model).items()}


@pytest.mark.parametrize(
    ("sharded", "backend"),
    [
        (False, "ddp"),
        (True, "ddp"),
        *(pytest.param(True, backend, marks=marks_for(backend)) for backend in ALL_BACKENDS[4:5]),
    ],
)
def test_a_run_goes_on_as_plain_pytorch_on_any_layout(pools, tmp_path, sharded, backend):
    for epochs, (processes, value) in enumerate([(3, "fsdp"), (2, backend), (2, "fsdp"), (1, "cpu")], 1):
        weights = pools.run(
            processes, __name__, "fit", value, {"directory": tmp_path, "epochs": epochs, "sharded": sharded}
        )
    train_plainly(plain := tuned(), adamw(plain), samples(24), 12, 4)
    assert gap({key: torch.tensor(tensor) for key, tensor in weights[0].items()}, plain) < 1e-5
    for checkpoint in (tmp_path / "initial", tmp_path / "best", max(tmp_path.glob("ckpt-*"))):
        if sharded:
            saved = json.loads((checkpoint / "index.json").read_text())["model.safetensors"]
        else:
            saved = safetensors.torch.load_file(checkpoint / "model.safetensors")
        assert sorted(saved) == ["1.bias", "1.weight"]


@torch.no_grad()
def nudge(weight):
    weight[-1, -1] = weight[-1, -1].nextafter(torch.tensor(9.0))


def swap_rows(weight):
    weight[[0, 69]] = weight[[69, 0]]


@on(1, 3, backends=["cpu", "fsdp"])
def test_other_frozen_values_are_an_error_that_changes_nothing(make, tmp_path):
    forbid_warnings()

    def set_up(change=id, **config):
        acc, model = make(**config), tuned()
        change(model[0][1].weight)
        acc.set_up(model, adamw(model))
        return acc, model

    acc, model = set_up()
    train(acc, model, acc.set_up_loader(DataLoader(samples(6))), 1)
    acc.save(tmp_path, frozen=False)
    for change in (nudge, swap_rows, torch.Tensor.neg_):
        other, other_model = set_up(change)
        before = other.state_dict(other_model)
        with pytest.raises(AccelError, match=r"this run's 0\.1\.weight differ from those that it was trained with"):
            other.load(tmp_path)
        assert gap(other.state_dict(other_model), before) == 0
    with told("precision"):
        assert set_up(precision="bf16-true")[0].load(tmp_path) == {}
    with pytest.raises(AccelError, match=r"this run's 0\.1\.weight differ"):
        set_up(swap_rows, precision="bf16-true")[0].load(tmp_path)
    smaller = make()
    smaller.set_up(head := nn.Sequential(nn.Identity(), nn.Linear(70, 3)), adamw(head))
    with pytest.raises(AccelError, match=r"unexpected: 0\.0\.weight"):
        smaller.load(tmp_path)


def test_what_the_run_has_changed_is_saved_though_it_is_frozen(tmp_path):
    def saved(acc):
        return sorted(safetensors.torch.load_file(acc.save(tmp_path, frozen=False) / "model.safetensors"))

    with accel.get_accelerator("cpu") as acc:
        model = mlp()
        model[0].requires_grad_(False)
        acc.set_up(model, torch.optim.SGD(model.parameters(), 0.1))  # which has no state to tell by
        train(acc, model, acc.set_up_loader(DataLoader(samples(2))), 1)
        model[3].bias.requires_grad_(False)
        assert saved(acc) == ["3.bias", "3.weight"]
        model[0].bias.data.add_(1)
        assert saved(acc) == ["0.bias", "3.bias", "3.weight"]
    with accel.get_accelerator("cpu") as acc:
        (resumed := mlp())[0].requires_grad_(False)
        acc.set_up(resumed, torch.optim.SGD(resumed.parameters(), 0.1))
        acc.load(tmp_path)
        assert (gap(resumed, model), saved(acc)) == (0, ["0.bias", "3.bias", "3.weight"])


@on(1, 2, backends=["cpu", "fsdp"])
def test_a_frozen_teacher_that_the_run_updates_is_in_the_first_save(make, tmp_path):
    forbid_warnings()

    def start():
        acc, student, teacher, base = make(), mlp(), mlp().requires_grad_(False), mlp(seed=1).requires_grad_(False)
        acc.set_up(student, adamw(student))
        acc.set_up([teacher, base])
        base.load_state_dict(mlp(seed=2).state_dict())  # a resume does that too
        return acc, student, teacher

    def check(path, expected):
        saved = [sorted(safetensors.torch.load_file(path / f"model-{number}.safetensors")) for number in (2, 3)]
        assert saved == [["0.bias", "0.weight"], []]
        acc, _, teacher = start()
        acc.load(path)
        assert gap(teacher, expected) == 0

    acc, student, teacher = start()
    train(acc, student, acc.set_up_loader(DataLoader(samples(acc.world_size))), 1)
    teacher[0].weight.data.lerp_(student[0].weight.data, 0.5)
    with torch.no_grad():
        teacher[0].bias.lerp_(student[0].bias, 0.5)
    expected = acc.state_dict(teacher)
    check(acc.save(tmp_path, frozen=False), expected)
    whole = acc.save(tmp_path)
    acc, _, _ = start()
    acc.load(whole)  # which changes the teacher too
    check(acc.save(tmp_path, frozen=False), expected)


def test_accel_diff_compares_the_fingerprints(tmp_path, capsys):
    for name, change, frozen in [("a", id, False), ("whole", id, True), ("b", nudge, False)]:
        with accel.get_accelerator("cpu") as acc:
            change((model := tuned())[0][1].weight)
            acc.set_up(model)
            acc.save(tmp_path, name=name, frozen=frozen)
    pairs = [("a", "a"), ("whole", "a"), ("a", "b"), ("b", "whole")]
    assert [main(["diff", *(str(tmp_path / module) for module in pair)]) for pair in pairs] == [0, 0, 1, 1]
    assert capsys.readouterr().out.count("the frozen 0.1.weight, 0.3.weight have different fingerprints") == 2
