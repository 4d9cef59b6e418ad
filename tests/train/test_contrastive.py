"""`backward_joint` and `gather(grad=True)` against one plain process on the whole batch."""

import contextlib
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import accel
from accel import AccelError
from tests.support.pool import ALL_BACKENDS, on
from tests.support.toys import Toy, forbid_warnings, gap, near, toy
from tests.train.towers import PAIRS, Towers, by_gather, by_joint, plainly, sgd, with_accel

pytestmark = pytest.mark.torch_version
WHOLE = {"global_batch_size": 12, "clip_grad_norm": 1, "seed": 0}


def assert_matches_plain(make, backward, batch_size, tolerance=1e-5, norm=nn.Identity, **config):
    with make(**WHOLE | config) as acc:
        model, plain = Towers(norm=norm), Towers(norm=norm)
        history = with_accel(acc, model, backward, batch_size)
        assert history == pytest.approx(plainly(plain), rel=10 * tolerance)
        assert gap(acc.state_dict(model), plain) < tolerance < gap(Towers(norm=norm), plain) / 5


@on(1, 2, 3, backends=ALL_BACKENDS)
def test_the_whole_batchs_gradient(make):
    forbid_warnings()
    with make() as first:
        batch_size = 12 // first.world_size
    assert_matches_plain(make, by_joint, 2)
    assert_matches_plain(make, by_gather, batch_size)  # whose last turn has fillers


@pytest.mark.slow
@on(2)
def test_other_settings(make):
    for config in [
        {"precision": "bf16", "tolerance": 2e-2},
        {"precision": "fp16", "tolerance": 2e-3, "max_loss_scale": 256},
        {"activation_checkpointing": True, "find_unused_parameters": False},
        {"shard_optimizer": True},
    ]:
        assert_matches_plain(make, by_joint, 2, **config)
        assert_matches_plain(make, by_gather, 6, **config)
    for backward in (by_joint, by_gather):
        assert_matches_plain(make, backward, 6, norm=nn.BatchNorm1d, sync_batchnorm=True)


@pytest.mark.parametrize("layout", [{"shard_size": 2}, {"tensor_parallel": 2}], ids=["hybrid", "tensor"])
@on(4, backends=["fsdp"])
def test_on_a_mesh(make, layout):
    plan = {"tp_plan": {"towers.*.0": "colwise", "towers.*.4": "rowwise"}}
    assert_matches_plain(make, by_joint, 2, **layout, **plan)
    assert_matches_plain(make, by_gather, 3 * layout.get("tensor_parallel", 1), **layout, **plan)


def noisy_run(make, **config):
    with make(**WHOLE | config) as acc:
        model = Towers(dropout=0.3, norm=nn.BatchNorm1d if config.get("bitwise") else nn.Identity)
        return with_accel(acc, model, by_joint, 3, epochs=4), acc.state_dict(model)


def alone(**config):
    return accel.get_accelerator("cpu", rank=0, world_size=1, **config)


@on(2, 3, backends=["cpu", "ddp", "fsdp"])
def test_splits_match_with_dropout_and_to_the_bit_with_bitwise(make):
    torch.testing.assert_close(noisy_run(make), noisy_run(alone), atol=1e-5, rtol=0)
    for precision in ("fp32", "bf16"):
        runs = (noisy_run(maker, bitwise=True, precision=precision) for maker in (make, alone))
        torch.testing.assert_close(*runs, atol=0, rtol=0)


@on(1, backends=[backend for backend in ALL_BACKENDS if backend in ("cpu", "xla")])
def test_each_forward_counts_once_and_has_the_same_draws(make):
    """The plain run keeps every micro-batch's graph, and takes the masks that accel's first forwards drew."""
    acc, masks = make(accumulation_steps=3, clip_grad_norm=1), []
    model, plain = (Towers(norm=nn.BatchNorm1d) for _ in range(2))
    acc.set_up(model, sgd(model))

    def forward(pair):
        masks.append(torch.rand(4, 6, device=acc.device) > 0.3)
        return model(*(module * masks[-1] for module in pair))

    pairs = list(DataLoader(PAIRS, 4))[:3]
    for pair in pairs:
        acc.backward_joint(forward, acc.to_device(pair), model.loss)
        acc.optimizer_step()
    outputs = [plain(*(module * mask.cpu() for module in pair)) for pair, mask in zip(pairs, masks[:3], strict=True)]
    plain.loss(*map(torch.cat, zip(*outputs, strict=True))).backward()
    nn.utils.clip_grad_norm_(plain.parameters(), 1)
    sgd(plain).step()
    assert gap(model, plain) < 1e-6
    assert model.towers[0][1].num_batches_tracked == 3
    assert not torch.equal(masks[0], masks[1])


@on(1)
def test_only_one_micro_batchs_activations_are_alive(make):
    acc, model, alive, most = make(accumulation_steps=4), Towers(), weakref.WeakSet(), []
    acc.set_up(model, sgd(model))

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)

    def forward(pair):
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            rows = model(*pair)
        most.append(len(alive))
        return rows

    for pair in list(DataLoader(PAIRS, 2))[:4]:
        acc.backward_joint(forward, pair, model.loss)
        acc.optimizer_step()
    assert most == [most[0]] * 8
    assert most[0] > 0


@on(1, 2, 3)
def test_skipped_batches_and_a_flush(make):
    """Batches 1, 3 and 5 are all that one of two processes has in the first update, and 11 is its last in the next."""
    acc, model, plain, skipped = make(batches_per_update=6, clip_grad_norm=1), Towers(), Towers(), (1, 3, 5, 11)
    pairs = list(DataLoader(PAIRS, 1))
    acc.set_up(model, sgd(model))
    for number in range(acc.rank, 12 + acc.world_size, acc.world_size):
        acc.skip_batch() if number in skipped else by_joint(acc, model, pairs[number])
        acc.optimizer_step()
    assert acc.flush().index == 3
    windows = [range(6), range(6, 12), range(12, 12 + acc.world_size)]
    plainly(plain, [PAIRS[[batch for batch in window if batch not in skipped]] for window in windows])
    assert gap(acc.state_dict(model), plain) < 1e-6


@on(2)
def test_an_exception_or_a_drop_leaves_the_update_out_on_all(make):
    acc = make(accumulation_steps=2)
    model, optimizer = toy(acc)

    def forward(x):
        calls.append(x)
        if x == 9 and calls.count(x) == 2:
            raise torch.OutOfMemoryError
        return model([x])[None]

    steps, calls = [], []
    for x in [(1, 3), (5, 7), (1, 1), (2, 2), (4, 4), (4, 9), (2, 2), (2, 2)]:
        with contextlib.suppress(torch.OutOfMemoryError):
            acc.backward_joint(forward, x[acc.rank], torch.mean)
        if x == (1, 1) and acc.rank:
            optimizer.zero_grad()
        steps.append(acc.optimizer_step())
    assert [step.skipped for step in steps[1::2]] == [False, True, True, False]
    assert model.w.item() == near(-4 - 2)
    acc.backward_step(model(1))  # and the script may go over to a loss for each batch
    acc.optimizer_step()
    acc.backward_step(model(1))
    assert acc.optimizer_step().loss.item() == near(-6)


@on(2, backends=["cpu"])
def test_what_loss_fn_gets(make):
    acc, got = make(), []
    model, _ = toy(acc)

    def rows():
        return model(1).expand(1 + acc.rank), torch.tensor([True, False, True][: 2 + acc.rank])

    def spread(w, flags, scale=1):
        got.append((len(w), flags.tolist()))
        return scale * w.mean()

    def labels_optional(w, flags=None):
        return spread(w, flags)

    for forward, loss_fn in [
        (lambda _: dict(zip(("w", "flags"), rows(), strict=True)), labels_optional),
        (lambda _: rows(), spread),
        (lambda _: rows(), lambda both, scale=1: spread(*both)),
        (lambda _: dict(zip(("flags", "w"), rows()[::-1], strict=True)), spread),
        (lambda _: {"both": rows(), "nothing": None}, lambda named: spread(*named["both"])),
    ]:
        acc.backward_joint(forward, None, loss_fn)
        acc.optimizer_step()
    assert got == [(3, [True, False, True, False, True])] * 5
    assert model.w.item() == near(-5)
    with pytest.raises(AccelError, match="returns as `w`, or the second as `flags`"):
        acc.backward_joint(lambda _: rows(), None, labels_optional)


@on(1, 2, backends=["cpu"])
def test_wrong_uses(make):
    def reads_the_loop(acc, model):
        for x in (1, 2):
            acc.backward_joint(lambda _: model(x)[None], x, torch.mean)  # noqa: B023
            acc.optimizer_step()

    def changes_its_batch(acc, model):
        for _ in range(2):
            acc.backward_joint(lambda x: model(x.add_(1))[None], torch.ones(1), torch.mean)
            acc.optimizer_step()

    def unequal_widths(acc, model):
        for width in (1, 2):
            acc.backward_joint(lambda width: model(1).expand(1, width), width, torch.mean)
            acc.optimizer_step()

    def both(acc, model):
        acc.backward_joint(lambda x: model(x)[None], 1, torch.mean)
        acc.backward_step(model(1))

    for action, message in [
        (reads_the_loop, "not from the loop's variables"),
        (changes_its_batch, "changed in place"),
        (unequal_widths, r"cannot join.*'n', 1.*'n', 2"),
        (both, "another loss"),
        (lambda acc, model: acc.backward_joint(model, 1, torch.mean), r"shape \(\).*temperature"),
        (lambda acc, model: acc.backward_joint(model(1), 1, torch.mean), "takes a function"),
        (lambda acc, model: acc.gather(["text"], grad=True), "got a str"),
    ]:
        with make(accumulation_steps=2) as acc:
            model = Toy(w=1)
            acc.set_up(model, torch.optim.SGD(model.parameters(), 1))
            with pytest.raises(AccelError, match=message):
                action(acc, model)
    with make(accumulation_steps=2) as acc, pytest.raises(AccelError, match=r"only one of the update's 2.*_joint"):
        acc.gather(toy(acc)[0](1)[None], grad=True)
    with make() as acc:
        if acc.world_size > 1:
            with pytest.raises(AccelError, match=r"pad it to one length, such as acc\.reduce"):
                acc.gather(torch.ones(2, 3 + acc.rank, requires_grad=True), grad=True)
        rows = acc.gather(toy(acc)[0](1)[None], grad=True)
        with pytest.raises(AccelError, match="once for each process"):
            acc.backward_step(rows.sum(), reduction="sum")
    with make(bitwise=True, batches_per_update=2) as acc, pytest.raises(AccelError, match=r"bitwise.*backward_joint"):
        acc.gather(toy(acc)[0](1)[None], grad=True)


@on(2)
def test_gather_sums_the_gradients_of_losses_that_differ(make):
    """Rank 0 has the row w and rank 1 the rows 2w and 3w. Their losses are 4 times the last row and the first."""
    acc = make()
    model, _ = toy(acc)
    for weights, expected in [((1, 1), -(12 + 1) / 2), ((1, 0), -12), ((3, 1), -(3 * 12 + 1) / 4)]:
        before = model.w.item()
        rows = acc.gather(model(1) * torch.tensor([[1.0], [2.0, 3.0]][acc.rank]), grad=True)
        acc.backward_step(rows[0] if acc.rank else 4 * rows[2], weight=weights[acc.rank])
        acc.optimizer_step()
        assert model.w.item() - before == near(expected)
    acc.gather(model(1)[None] if acc.rank else torch.ones(1), grad=True)
    acc.skip_batch()
    assert acc.optimizer_step().skipped
    rows = acc.gather(model(1)[None], grad=True)
    with pytest.raises(AccelError, match=r"different calls.*skip_batch\(\) after gather"):
        acc.skip_batch() if acc.rank else acc.backward_step(rows.sum())


@on(2)
def test_synced_batch_norm_in_the_loss_sees_each_row_once(make):
    def with_norm():
        model = Towers()
        model.head = nn.Sequential(nn.BatchNorm1d(5), model.head)
        return model

    acc, model, plain = make(**WHOLE, sync_batchnorm=True), with_norm(), with_norm()
    assert with_accel(acc, model, by_joint, 3) == pytest.approx(plainly(plain), rel=1e-4)  # the last turn has a filler
    assert gap(acc.state_dict(model), plain) < 1e-5


@on(2, backends=["cpu"])
def test_habits_of_hand_written_gathers(make):
    acc, model = make(), Towers()
    acc.set_up(model, sgd(model))
    pair = next(iter(acc.set_up_loader(DataLoader(PAIRS, 3))))
    with pytest.raises(AccelError, match="2 rows for each sample"):
        acc.gather(torch.cat(model(*pair)).detach(), grad=True)
    with pytest.raises(AccelError, match=r"called in backward_joint\(\)'s forward"):
        acc.backward_joint(lambda pair: acc.gather(model(*pair), grad=True), pair, model.loss)
    with pytest.raises(AccelError, match="2 rows for each sample"):
        acc.backward_joint(lambda pair: torch.cat(model(*pair)), pair, torch.sum)
    with pytest.raises(AccelError, match=r"called in backward_joint\(\)'s loss_fn"):
        acc.backward_joint(lambda pair: model(*pair)[0], pair, lambda rows: acc.gather(rows, grad=True).sum())
