"""retry_on_oom() against the device's allocator."""

import pytest

from tests.recovery import memory
from tests.recovery.jobs import assert_same_bits
from tests.support.pool import on

ROWS = 2**13
NEEDED = memory.activation_bytes(ROWS)


@pytest.mark.parametrize(
    ("long", "kind", "place"),
    [([4], "blocks", "forward"), ([7], "flat", "forward"), ([7], "blocks", "backward"), ([8, 9], "flat", "backward")],
)
@on(1, 2, backends=["ddp-cuda", "fsdp-cuda"])
def test_a_long_batch_has_the_bits_of_a_run_that_had_the_memory(make, long, kind, place):
    """In a forward it needs three times what is free. In backward, the forward has just fitted."""
    free, greed = (NEEDED // 3, 0) if place == "forward" else (2 * NEEDED, int(1.2 * NEEDED))
    with make(batches_per_update=4) as acc:
        wanted, _ = memory.train(acc, long, ROWS, kind=kind, greed=greed)
    acc = make(batches_per_update=4)
    weights, places = memory.train(acc, long, ROWS, free=free, kind=kind, greed=greed)
    assert_same_bits(weights, wanted)
    assert set(places) == ({place} if any(batch % acc.world_size == acc.rank for batch in long) else set())
