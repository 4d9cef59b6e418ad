"""What an update costs on the simulated device, where counts are exact, beside a loop that is tuned by hand."""

import functools

import pytest
import torch
from torch import nn

import accel
from tests.cuda import loops
from tests.support.pool import CUDA_BACKENDS, on, simulated_only
from tests.support.simulated_cuda import meter

pytestmark = simulated_only

PRECISIONS = ["fp32", "bf16", "fp16", "bf16-true", "fp16-true"]
SGD = {"name": "SGD", "lr": 1e-3, "momentum": 0.9}
# For each, the section for `build_optimizer`, and the step that is tuned by hand.
OPTIMIZERS = {
    "AdamW": ({"name": "AdamW"}, loops.fused(torch.optim.AdamW)),
    "SGD": (SGD, loops.fused(torch.optim.SGD, momentum=0.9)),
    "LAMB": ({"name": "LAMB"}, loops.lamb),
    "decoupled": (SGD | {"weight_decay": 0.1, "decouple": True}, loops.fused(torch.optim.SGD, 1e-4, momentum=0.9)),
}
WIDTH = 128  # at which the biases and norms, which fsdp may leave whole, are 1% of the model


def costs(make, model_for, window, precision="fp32", optimizer="AdamW", updates=3, **options):
    """The cost of a loop through accel, and of the same by hand."""
    section, step_by_hand = OPTIMIZERS[optimizer]
    with make(precision=precision, max_loss_scale=4, accumulation_steps=len(window), clip_grad_norm=1) as acc:
        window = acc.to_device(window)

        def by_hand():
            return loops.by_hand(model_for(), step_by_hand, precision, sharded=acc.is_sharded, **options)

        def with_accel():
            return loops.with_accel(acc, model := model_for(), accel.optim.build_optimizer(model, section))

        return [loops.cost_of(build, window, updates) for build in (by_hand, with_accel)][::-1]


def assert_no_dearer(make, precision, optimizer, micro_batches=1, tokens=4):
    model_for = functools.partial(loops.transformer, 25, WIDTH)
    assert len(list(model_for().parameters())) == 300
    assert_level(*costs(make, model_for, loops.window_of(micro_batches, tokens, WIDTH), precision, optimizer))


def assert_level(ours, theirs):
    assert ours.reading.launches.total() <= 1.1 * theirs.reading.launches.total(), ours.reading.launches
    assert len(ours.reading.waits) == 1, ours.reading.waits
    assert ours.peak_bytes <= 1.03 * theirs.peak_bytes, ours.peak_bytes / theirs.peak_bytes


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("precision", PRECISIONS)
@on(2, backends=["ddp-cuda", "fsdp-cuda"])
def test_launches_waits_and_memory(make, precision, optimizer):
    assert_no_dearer(make, precision, optimizer)


@pytest.mark.parametrize(("precision", "tokens"), [("fp32", 4), ("bf16", 128)], ids=["mostly weights", "activations"])
@on(1, 2, backends=CUDA_BACKENDS)
def test_launches_waits_and_memory_under_accumulation(make, precision, tokens):
    assert_no_dearer(make, precision, "AdamW", micro_batches=2, tokens=tokens)


@on(1, 2, backends=["ddp-cuda"])
def test_the_unchanged_loop(make):
    with make() as acc:
        window = acc.to_device(loops.window_of(1, 4, WIDTH))
        theirs, ours = (
            loops.cost_of(lambda own=own: loops.usual_lines(loops.transformer(25, WIDTH), own), window, 3)
            for own in (None, acc)
        )
    assert_level(ours, theirs)


@on(2, backends=["ddp-cuda"])
def test_memory_where_ddp_starts_at_the_activations_peak(make):
    assert_no_dearer(make, "fp32", "AdamW", tokens=256)


@pytest.mark.parametrize("precision", PRECISIONS)
@on(1, 2, backends=CUDA_BACKENDS)
def test_one_wait_per_update_and_none_per_micro_batch(make, precision):
    for section in [*(section for section, _ in OPTIMIZERS.values()), {"name": "AdamW", "foreach": True}]:
        with make(precision=precision, max_loss_scale=4, accumulation_steps=2, clip_grad_norm=1) as acc:
            model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
            acc.set_up(model, accel.optim.build_optimizer(model, section))
            x, mask = acc.to_device((torch.ones(2, 4), torch.ones(2)))
            waits = []
            for _ in range(8):  # the first three updates settle the unit weight, check the replicas and build DDP
                with meter.measure() as reading:
                    acc.backward_step(model(x).square().mean(), weight=mask.sum())
                    acc.optimizer_step()
                waits.append(reading.waits)
        assert [len(wait) for wait in waits[-2:]] == [0, 1], (section, waits[-2:])


class Routed(nn.Module):
    """Layers of 4 MB, which run in `order`, and two heads of which updates use one in turn."""

    def __init__(self, order, has_heads):
        super().__init__()
        self.layers, self.order, self.calls = nn.ModuleList(nn.Linear(1024, 1024) for _ in order), order, 0
        self.heads = nn.ModuleList(nn.Linear(1024, 512) for _ in range(2 * has_heads))

    def forward(self, x):
        self.calls += 1
        for number in self.order:
            x = self.layers[number](x)
        return self.heads[self.calls % 2](x) if self.heads else x


def progress_at_reductions(reading, name):
    """How many of backward's matmuls had been launched as the first gradient, and then each tenth, began to travel."""
    started = [(size, launches["mm"]) for op, size, launches in reading.collectives if name in op and size > 10]
    sizes = torch.tensor([size for size, _ in started]).cumsum(0)
    return [started[index][1] for index in (0, *torch.searchsorted(sizes, sizes[-1] * torch.arange(0.05, 1, 0.1)))]


@pytest.mark.parametrize(
    ("order", "has_heads"),
    [(range(16), False), (range(15, -1, -1), False), (range(16), True)],
    ids=["as declared", "in reverse", "an unused head"],
)
@on(2, backends=["ddp-cuda"])
def test_ddp_reduces_as_early_as_torchs(make, order, has_heads):
    model_for, window = functools.partial(Routed, order, has_heads), loops.window_of(1, 2, 1024)
    both = costs(make, model_for, window, updates=6, find_unused_parameters=has_heads)
    ours, theirs = (progress_at_reductions(value.reading, "allreduce") for value in both)
    assert sum(ours[1:]) <= sum(theirs[1:]), (ours, theirs)
    assert ours[0] <= theirs[0] < theirs[-1]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@on(2, backends=["fsdp-cuda"])
def test_fsdp_makes_torchs_collectives_at_the_same_points(make, precision):
    def model_for():
        return nn.Sequential(loops.transformer(4, 8), nn.Linear(8, 8))  # whose head is outside the blocks

    ours, theirs = (
        [(op, launches["mm"]) for op, _, launches in batch.reading.collectives if "allreduce" not in op]
        for batch in costs(make, model_for, loops.window_of(1, 4, 8), precision)
    )
    assert ours == theirs, (ours, theirs)
