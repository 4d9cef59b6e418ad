"""Planted faults, and honest splits, against one process's record."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import accel
from tests.support.pool import ALL_BACKENDS, on
from tests.support.toys import forbid_warnings, mlp, samples
from tests.tools.record.runs import FAULT_AT, UPDATES, alone, diff, finding, is_main, lines_of, run, train_on

FAULTS = {
    "shuffle": (FAULT_AT, "data", None),
    "draw": (FAULT_AT, "random draws", None),
    "rate": (FAULT_AT, "learning rate", None),
    "decay": (FAULT_AT, "optimizer", None),
    "scaled": (FAULT_AT, "gradient", "3.weight"),
    "negated": (FAULT_AT, "gradient", "3.weight"),
    "permuted": (FAULT_AT, "gradient", "3.weight"),
    "weights": (FAULT_AT, "weights", "0.weight"),
    "overflow": (FAULT_AT, "skip", None),
    "initial weights": (1, "initial weights", mock.ANY),
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    run(alone, path := tmp_path_factory.mktemp("record") / "reference")
    return path


@pytest.fixture
def reference_without_dropout(tmp_path):
    run(alone, tmp_path / "reference", dropout=0)
    return tmp_path / "reference"


@on(2, backends=["ddp", "fsdp"])
def test_each_fault_is_named_at_its_update(make, reference, tmp_path):
    for fault, expected in FAULTS.items():
        run(make, tmp_path / fault, fault=fault)
        if is_main():
            found = finding(reference, tmp_path / fault)
            assert (found["verdict"], found["update"], found["what"], found["parameter"]) == ("different", *expected)
    for precision in ("bf16", "fp16"):
        run(make, tmp_path / precision, precision=precision, loss_scale=128)
        if is_main():
            found = finding(reference, tmp_path / precision)
            assert (found["verdict"], found["update"], found["what"]) == ("different", 1, "gradient")
            assert found["settings"]["precision"] == ["fp32", precision]


@on(2, 3)
def test_a_split_is_the_same_run(make, reference, tmp_path):
    forbid_warnings()
    run(make, tmp_path / "split")
    if is_main():
        found = finding(reference, tmp_path / "split")
        assert (found["verdict"], found["updates_compared"]) == ("rounding", UPDATES)
        assert found["gap"] < 1e-5
        assert found["settings"]["processes"][0] == 1


@pytest.mark.skipif("xla" not in ALL_BACKENDS, reason="needs torch_xla: make test-xla")
@on(1, 2, backends=["xla", "xla-spmd"])
def test_on_xla(make, reference_without_dropout, tmp_path):
    with pytest.raises(accel.ConfigError, match="xla_barrier"):
        make(record=tmp_path / "no", xla_barrier=False)
    for name, fault in [("a", None), ("b", "overflow"), ("c", "scaled")]:
        run(make, tmp_path / name, fault=fault, dropout=0)
    if is_main():
        assert [finding(reference_without_dropout, tmp_path / value)["what"] for value in "abc"] == [
            None,
            "skip",
            "gradient",
        ]
        assert [line["update"] for line in lines_of(tmp_path / "b")] == [1, 2, 3, 4, 4, 5]


def test_what_it_prints(reference, tmp_path):
    run(alone, tmp_path / "again")
    assert diff(reference, tmp_path / "again") == (0, "The runs are the same to the last bit, over 6 updates.\n")
    run(alone, tmp_path / "rate", fault="rate", timeout=5)
    assert diff(reference, tmp_path / "rate") == (
        1,
        "The runs part at update 4: the learning rate of parameter group 0 is 0.00729 in A and 0.006561 in B.\n"
        "settings that differ (A, B):\n  timeout: 600.0, 5.0\n",
    )


def test_pythons_draws_count_only_under_bitwise(tmp_path):
    for bitwise, what in [(False, None), (True, "random draws")]:
        for fault in (None, "python draw"):
            run(alone, tmp_path / f"{bitwise}-{fault}", fault=fault, bitwise=bitwise)
        assert finding(tmp_path / f"{bitwise}-None", tmp_path / f"{bitwise}-python draw")["what"] == what


def test_another_batch_size_is_compared_as_far_as_it_can_be(tmp_path):
    for name, size, fault in [("a", 4, None), ("b", 12, None), ("c", 12, "shuffle")]:
        run(alone, tmp_path / name, batch_size=size, dropout=0, fault=fault)
    status, text = diff(tmp_path / "a", tmp_path / "b")
    assert status == 0
    assert "batch sizes differ, so only the count of samples was compared" in text
    assert [finding(tmp_path / "a", tmp_path / "c")[key] for key in ("update", "what")] == [FAULT_AT, "gradient"]
    run(alone, tmp_path / "d", global_batch_size=12, dropout=0)
    assert "part at update 1: the data differs: A has 24 samples, and B 12" in diff(tmp_path / "a", tmp_path / "d")[1]


def grown(tmp_path, name, errors):
    """A run whose gradients are off by these relative errors, beside the one where they are not."""
    generator = torch.Generator().manual_seed(0)
    pairs = [torch.randn(2, 500, generator=generator) for _ in errors]
    for path, sizes in ((f"{name}-exact", [0] * len(errors)), (name, errors)):
        updates = [[true + size * noise] for (true, noise), size in zip(pairs, sizes, strict=True)]
        train_on(alone, tmp_path / path, [torch.ones(500)], updates)
    return finding(tmp_path / f"{name}-exact", tmp_path / name)


def test_slow_growth_is_told_from_a_jump(tmp_path):
    slowly = [1e-6 * 1.5**number for number in range(36)]
    found = grown(tmp_path, "small", slowly[:20])
    assert (found["verdict"], "growing gradually" in found["notes"][-2]) == ("rounding", True)
    found = grown(tmp_path, "large", slowly)
    assert (found["verdict"], found["same"], "but so can a small fault" in found["summary"]) == ("drifted", False, True)
    found = grown(tmp_path, "jump", [*slowly[:16], 0.2])
    assert (found["verdict"], found["update"], found["what"]) == ("different", 17, "gradient")
    found = grown(tmp_path, "kink", [1e-6, 1e-6, 3e-3, 1e-6])
    assert (found["verdict"], "The gap jumps at update 3" in found["notes"][1]) == ("rounding", True)
    found = grown(tmp_path, "from nothing", [0, 0, 3e-3])
    assert (found["verdict"], found["update"]) == ("different", 3)


def test_a_gap_from_before_the_records_begin_is_pointed_out(reference, tmp_path):
    run(alone, None, saves=tmp_path / "saves", save_at=[FAULT_AT], clip_grad_value=0.05)
    run(alone, tmp_path / "late", saves=tmp_path / "saves", loads=True, clip_grad_value=0.05)
    assert "already over the tolerance at update 5" in diff(reference, tmp_path / "late")[1]


def test_a_gradient_that_is_only_noise_is_no_fault(tmp_path):
    """A shift of all logits has a true gradient of 0, on whose rounding Adam takes whole steps."""
    for size in (24, 8):
        with alone(record=tmp_path / str(size), global_batch_size=24, seed=0) as acc:
            model = nn.ModuleList([mlp(), nn.Linear(6, 1)])
            acc.set_up(model, torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-12))
            for x, y in acc.set_up_loader(DataLoader(samples(96), batch_size=size)):
                acc.backward_step(F.cross_entropy(model[0](x) + model[1](x), y))
                acc.optimizer_step()
            acc.save(tmp_path / f"{size}-saves")
    for suffix in ("", "-saves"):
        status, text = diff(tmp_path / f"24{suffix}", tmp_path / f"8{suffix}")
        assert (status, "were not judged" in text) == (0, True), text


def test_adam_may_amplify_the_rounding_in_attentions_key_bias(tmp_path):
    for size in (24, 8):
        with alone(record=tmp_path / str(size), global_batch_size=24, seed=0) as acc:
            model = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, activation="gelu", batch_first=True)
            acc.set_up(model, torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-9))
            for x in acc.set_up_loader(DataLoader(torch.randn(72, 5, 8), batch_size=size)):
                acc.backward_step((model(x) - x.flip(1)).square().mean())
                acc.optimizer_step()
    status, text = diff(tmp_path / "24", tmp_path / "8")
    assert (status, "jumps at update 1: the weights of self_attn.in_proj_bias" in text) == (0, True), text


def two_groups(make, record, steps, slip=1.0):
    """With no loader, and in fp16, whose first updates overflow."""
    with make(record=record, accumulation_steps=steps, precision="fp16", max_loss_scale=2**16, seed=0) as acc:
        models = mlp(), mlp(seed=1)
        optimizers = [acc.set_up(module, torch.optim.SGD(module.parameters(), lr=0.01))[1] for module in models]
        x, y = samples(8).tensors
        for update in range(6):
            for rows in torch.arange(8).chunk(2)[acc.rank :: acc.world_size]:
                for model, optimizer, factor in zip(models, optimizers, (1, slip if update == 4 else 1), strict=True):
                    size = 1e3 if update == 1 else 1e-2
                    acc.backward_step(F.cross_entropy(model(x[rows]), y[rows]) * size * factor, optimizer)
                    acc.optimizer_step(optimizer)


def split_two_groups(make, folder):
    two_groups(make, folder / "split", 1)
    two_groups(make, folder / "slipped", 1, slip=2)


def test_two_groups_with_no_loader_and_a_skipped_update(pools, tmp_path):
    two_groups(alone, tmp_path / "alone", 2)
    lines = [(line["update"], line["skipped"]) for line in lines_of(tmp_path / "alone") if line["group"] == 2]
    assert lines == [(1, False), (2, True), (2, False), (3, False), (4, False), (5, False)]
    pools.run(2, __name__, "split_two_groups", "ddp", {"folder": tmp_path})
    status, text = diff(tmp_path / "alone", tmp_path / "split")
    assert (status, "data was not compared" in text, "draws were not compared" in text) == (0, True, True), text
    assert "part at update 4 of update group 2: the gradient" in diff(tmp_path / "alone", tmp_path / "slipped")[1]
