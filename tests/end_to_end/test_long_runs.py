"""`bitwise` over hundreds of updates, at a rate at which rounding would grow into another run."""

import pytest

from tests.backends.exact.runs import assert_same_on, outcomes

LONG = {"epochs": 25}


@pytest.mark.parametrize(
    ("name", "splits"),
    [
        ("fp32", [(2, "fsdp", {}), (3, "cpu", {}), (4, "ddp", {})]),
        ("bf16", [(2, "cpu", {"shard_optimizer": True}), (3, "fsdp", {})]),
        ("fp16", [(2, "ddp", {}), (4, "cpu", {"shard_optimizer": True})]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_hundreds_of_updates(pools, name, splits):
    assert len(assert_same_on(pools, splits, name, LONG, batches_per_update=3)["steps"]) == 200


def test_without_bitwise_that_recipe_parts(pools):
    one, two = (outcomes(pools, count, "cpu", "fp32", LONG, batches_per_update=3, bitwise=False)[0] for count in (1, 2))
    assert (one["embed.weight"] - two["embed.weight"]).abs().max() > 1e-2
