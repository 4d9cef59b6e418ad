"""Windows, weights, clipping and skipping, against values worked out on paper."""

import copy
import math
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from accel import AccelError
from tests.support.pool import REPLICATED, on
from tests.support.toys import Toy, feed, gap, mlp, near, samples, toy

INF = float("inf")


@on(2)
def test_unequal_token_counts(make):
    acc = make(accumulation_steps=2)
    model, _ = toy(acc)
    for tokens in ([[1], [2, 2, 2]], [[3, 3], [4, 4, 4, 4]])[acc.rank]:
        acc.backward_step(model(tokens), weight=len(tokens))
        acc.optimizer_step()
    assert model.w.item() == near(-2.9)


@on(1)
def test_the_last_batch_closes_a_short_window(make):
    acc = make(accumulation_steps=4)
    model, _ = toy(acc)
    loader = acc.set_up_loader(DataLoader(torch.arange(1.0, 7.0), batch_size=1))
    steps = [feed(acc, model, x)[0] for x in loader]
    assert model.w.item() == near(-8)
    assert [bool(step) for step in steps] == [False, False, False, True, False, True]
    assert loader.updates_per_epoch == 2
    assert (steps[0].loss, steps[0].grad_norm, steps[0].skipped) == (None, None, False)
    assert math.isnan(float(steps[0]))


@on(1, 2)
def test_flush_closes_a_part_filled_window(make):
    acc = make(accumulation_steps=2)
    model, _ = toy(acc)
    feed(acc, model, 1, 3, 1, 3, 10 * (acc.rank + 1))
    assert acc.flush().updated
    assert not acc.flush().updated
    feed(acc, model, 1, 3)
    assert model.w.item() == near(-6 - (10, 15)[acc.world_size - 1])


@on(2)
def test_clipping_comes_after_the_reduction(make):
    acc = make(clip_grad_norm=1)
    model, _ = toy(acc)
    (step,) = feed(acc, model, (10, -2)[acc.rank])
    assert (model.w.item(), float(step)) == near((-1, 4))


@on(1, backends=["cpu", "apex"])
def test_clipping_comes_after_unscaling(make):
    acc = make(precision="fp16", loss_scale=1024, accumulation_steps=2, clip_grad_norm=1)
    model, _ = toy(acc)
    _, step = feed(acc, model, 3, 5)
    assert (model.w.item(), float(step)) == near((-1, 4))


@on(1, 2)
def test_one_norm_over_all_models_and_parameter_groups(make):
    acc = make(clip_grad_norm=100)
    a, b = Toy(), Toy()
    acc.set_up([a, b], [torch.optim.SGD(a.parameters(), lr=1), torch.optim.ASGD(b.parameters(), lr=1, lambd=0)])
    acc.backward_step(a(3) + b(4))
    step = acc.optimizer_step(grad_norm=1)
    assert (a.w.item(), b.w.item(), float(step)) == near((-0.6, -0.8, 5))


@on(1, 2)
def test_clipping_by_value(make):
    acc = make(clip_grad_value=1, accumulation_steps=2)  # for each row, which gets half of x
    model, _ = toy(acc)
    feed(acc, model, 10, -2, 5, -3)
    assert model.w.item() == near(-3)


@on(2)
def test_all_skip_when_one_overflows_and_the_schedule_waits(make):
    acc = make()
    model = Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    _, _, scheduler = acc.set_up(model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    skipped = []
    for x in (1, (1, INF)[acc.rank], 1):
        skipped += [step.skipped for step in feed(acc, model, x)]
        scheduler.step()
    assert skipped == [False, True, False]
    assert (optimizer.param_groups[0]["lr"], model.w.item()) == near((0.25, -1.5))


@on(1, 2)
def test_a_skipped_first_update_leaves_no_state(make):
    acc = make()
    model, optimizer = toy(acc, momentum=0.9)
    feed(acc, model, math.nan)
    assert not acc.state_dict(optimizer)["state"]
    assert model.grad is None
    feed(acc, model, 1, 1)
    assert model.w.item() == near(-2.9)


@on(1, 2)
def test_on_nonfinite(make):
    acc = make(on_nonfinite="raise")
    model, _ = toy(acc)
    with pytest.raises(AccelError, match="Update 1 has an inf or NaN gradient"):
        feed(acc, model, 1 if acc.rank else INF)
    feed(acc, model, 2)
    assert model.w.item() == near(-2)

    acc = make(on_nonfinite="ignore", clip_grad_norm=1)
    model, _ = toy(acc)
    assert feed(acc, model, INF)[0].updated
    assert not math.isfinite(model.w.item())

    acc = make(max_skipped_steps=3)
    model, _ = toy(acc)
    feed(acc, model, INF, INF, 1, INF, INF)
    with pytest.raises(AccelError, match="3 updates in a row"):
        feed(acc, model, INF)


@on(1, 2)
def test_zero_weight_leaves_a_nan_batch_out(make):
    acc = make(accumulation_steps=2)
    model, _ = toy(acc, weight_decay=0.5)
    for first in (True, False, True):
        for x, weight in [(math.nan, 0), (4, 3)][:: 1 if first else -1]:
            acc.backward_step(model(x), weight=torch.tensor(weight).to(acc.device))
            step = acc.optimizer_step()
    assert (model.w.item(), step.loss.item()) == near((-7, -24))

    for loss in (model(1), torch.zeros(())):
        acc.backward_step(loss, weight=0)
        step = acc.optimizer_step()
    assert (step.updated, step.skipped, model.w.item()) == (False, True, near(-7))


@on(2)
def test_unused_parameters(make):
    acc = make(accumulation_steps=2)
    model = nn.ModuleDict({"a": Toy(), "b": Toy(), "c": Toy(1)})
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1, weight_decay=0.1))
    for _ in range(3):  # ddp overlaps from the second window on
        acc.backward_step(model["a"]((1, 3)[acc.rank]))
        assert not acc.finish_gradients()
        acc.optimizer_step()
        acc.backward_step(model["b"]((5, 7)[acc.rank]))
        assert acc.finish_gradients()
        assert (model["a"].grad, model["b"].grad, model["c"].grad) == (1, 3, None)
        acc.optimizer_step()
    assert model["c"].w.item() == 1


@on(2, 3)
def test_processes_use_different_parameters_at_different_times(make):
    acc = make()
    plain, model = (nn.ModuleList(Toy() for _ in range(4)) for _ in range(2))
    optimizer, ours = (torch.optim.AdamW(module.parameters(), lr=0.1) for module in (plain, model))
    acc.set_up(model, ours)
    for turn in range(8):
        picks = [(turn * (rank + 1) // 2) % 4 for rank in range(acc.world_size)]
        optimizer.zero_grad()
        (sum(plain[pick](rank + turn + 1) for rank, pick in enumerate(picks)) / acc.world_size).backward()
        optimizer.step()
        feed(acc, model[picks[acc.rank]], acc.rank + turn + 1)
    assert gap(model, plain) < 1e-6


@on(2)
def test_a_filler_does_not_count_as_using_a_parameter(make):
    acc = make()
    model = nn.ModuleList([Toy(), Toy()])
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1, weight_decay=0.5))
    for x in acc.set_up_loader(DataLoader(torch.tensor([2.0, 6.0, 1.0]))):
        feed(acc, model[acc.rank], x)
    assert (model[0].w.item(), model[1].w.item()) == near((-1.5, -3))


@on(1, 2)
def test_find_unused_parameters_off_names_the_parameter(make):
    acc = make(find_unused_parameters=False)
    model = nn.ModuleDict({"used": Toy(), "spare": Toy(), "frozen": Toy().requires_grad_(False)})
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1))
    with pytest.raises(AccelError, match=r"No gradient reached spare\.table\.weight on rank 0"):
        feed(acc, model["used"], 1)


@on(2)
def test_sparse_embedding_where_one_process_has_only_padding(make):
    acc = make()
    model = nn.ModuleList([nn.Embedding(3, 1, padding_idx=0, sparse=True), Toy()])
    nn.init.zeros_(model[0].weight)
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1))
    for turn in (1, 2, 3):
        acc.backward_step(model[0](torch.tensor([(0, 0), (2, 2)][acc.rank])).mean() + model[1](1))
        step = acc.optimizer_step()
        assert model[0].weight.flatten().tolist() == near([0, 0, -0.5 * turn])
        assert (model[1].w.item(), float(step)) == near((-turn, math.hypot(0.5, 1)))


@on(1, 2)
def test_sparse_adam_with_clipping(make):
    world = make().world_size
    acc = make(accumulation_steps=2 // world, clip_grad_norm=0.1, seed=0)
    plain = nn.Embedding(6, 2, sparse=True)
    model = copy.deepcopy(plain)
    acc.set_up(model, torch.optim.SparseAdam(model.parameters(), lr=0.1))
    optimizer = torch.optim.SparseAdam(plain.parameters(), lr=0.1)
    for rows in torch.tensor([[[0, 1], [1, 2]], [[4, 4], [0, 4]], [[3, 1], [2, 2]]]):
        optimizer.zero_grad()
        plain(rows).square().mean().backward()
        plain.weight.grad *= min(1, 0.1 / plain.weight.grad.to_dense().norm().item())
        optimizer.step()
        for row in rows[acc.rank :: world]:
            acc.backward_step(model(row).square().mean())
            acc.optimizer_step()
    assert gap(model, plain) < 1e-6


@on(2)
def test_training_through_another_method(make):
    acc = make()
    model, _ = toy(acc)
    for turn in (1, 2, 3):
        feed(acc, model.loss, (1, 3)[acc.rank])
        assert model.w.item() == near(-2 * turn)


@on(2)
def test_freezing_unfreezing_and_adding_parameters_later(make):
    acc = make()
    model = nn.ModuleList([Toy(), Toy().requires_grad_(False), Toy()])
    optimizer = torch.optim.SGD(model[:2].parameters(), lr=1)
    acc.set_up(model, optimizer)
    warnings.filterwarnings("ignore", "2.table.weight got gradients")

    def two_updates():
        feed(acc, lambda x: sum(part(x) for part in model), *[(1, 3)[acc.rank]] * 2)
        return [part.w.item() for part in model]

    assert two_updates() == near([-4, 0, 0])
    model[1].requires_grad_(True)
    assert two_updates() == near([-8, -4, 0])
    model[0].requires_grad_(False)
    optimizer.add_param_group({"params": [model[2].rows]})
    assert two_updates() == near([-8, -8, -4])


@pytest.mark.parametrize("call", ["save", "load"])
@on(1, 2)
def test_a_parameter_group_that_is_added_just_before_a_checkpoint_trains(make, tmp_path, call):
    for action in dict.fromkeys(["save", call]):
        acc, model = make(), nn.ModuleList([Toy(), Toy()])
        _, optimizer, _ = acc.set_up(model, torch.optim.SGD(model[0].parameters(), lr=1))
        optimizer.add_param_group({"params": model[1].parameters()})
        getattr(acc, action)(tmp_path)
    feed(acc, lambda x: model[0](x) + model[1](x), 1, 2)
    assert [part.w.item() for part in model] == near([-3, -3])


@on(2)
def test_a_wholly_frozen_model_unfrozen_after_set_up(make):
    acc = make()
    model = Toy().requires_grad_(False)
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1))
    feed(acc, model.requires_grad_(True), (1, 3)[acc.rank])
    assert model.w.item() == near(-2)


@on(2)
def test_two_forwards_before_the_backwards(make):
    acc = make()
    model, _ = toy(acc)
    x = (1, 3)[acc.rank]
    for calls in (1, 1, 2, 2, 3, 1, 1 + acc.rank, 2):  # ddp expects each window to be like the one before
        before = model.w.item()
        for loss in [model(x) + model(x) for _ in range(calls)]:
            acc.backward_step(loss / calls)
        acc.optimizer_step()
        assert model.w.item() - before == pytest.approx(-4, abs=1e-5)


@on(2)
def test_a_layer_used_in_two_reentrant_checkpoints(make):
    acc = make()
    model, _ = toy(acc)
    for _ in range(3):
        x = torch.tensor((1.0, 3.0)[acc.rank], requires_grad=True)
        acc.backward_step(checkpoint(model, x, use_reentrant=True) + checkpoint(model, x, use_reentrant=True))
        acc.optimizer_step()
    assert model.w.item() == near(-12)


@on(1, 2)
def test_a_script_that_accumulates_by_itself(make):
    acc = make()
    model, _ = toy(acc)
    loader = acc.set_up_loader(DataLoader(torch.tensor([1.0, 2, 3, 4, 5, 6, 14]), batch_size=2))
    warnings.simplefilter("error", UserWarning)
    for _ in range(2):
        for x in loader:
            acc.backward_step(model(x) / len(loader))
        acc.optimizer_step()
    means = {1: [1.5, 3.5, 5.5, 14], 2: [2.5, 25 / 3]}[acc.world_size]  # of each turn's samples
    assert model.w.item() == near(-2 * sum(means) / len(means))


@on(1)
def test_accumulating_twice_over_is_stopped(make):
    acc = make(accumulation_steps=2)
    model, _ = toy(acc)
    acc.backward_step(model(1))
    acc.backward_step(model(1))
    with pytest.raises(AccelError, match="leave accumulation_steps at 1"):
        acc.optimizer_step()


@on(1, 2)
def test_gan_groups_keep_their_own_windows(make):
    def build():
        torch.manual_seed(0)
        networks = nn.Linear(6, 6), nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 1))
        return [(network, torch.optim.Adam(network.parameters(), lr=0.01)) for network in networks]

    def losses(generator, critic, real):
        fake = generator(real.flip(1))
        return F.softplus(-critic(real)).mean(), F.softplus(critic(fake.detach())).mean(), -critic(fake).mean()

    data = samples(24).tensors[0]
    (plain_generator, generator_optimizer), (plain_critic, critic_optimizer) = build()
    for real in data.split(8):
        on_real, on_fake, fooled = losses(plain_generator, plain_critic, real)
        generator_optimizer.zero_grad()
        fooled.backward()
        critic_optimizer.zero_grad()
        (on_real + on_fake).backward()
        critic_optimizer.step()
        generator_optimizer.step()

    acc = make(global_batch_size=8)
    (generator, generator_optimizer, _), (critic, critic_optimizer, _) = (acc.set_up(*value) for value in build())
    for real in acc.set_up_loader(DataLoader(data, batch_size=2)):
        on_real, on_fake, fooled = losses(generator, critic, real)
        acc.backward_step(on_real, critic_optimizer)
        acc.backward_step(fooled, generator_optimizer)
        acc.backward_step(on_fake, critic_optimizer)
        acc.optimizer_step(critic_optimizer)
        acc.optimizer_step(generator_optimizer)
    assert max(gap(generator, plain_generator), gap(critic, plain_critic)) < 1e-5
    with pytest.raises(AccelError, match="which of 2 groups"):
        acc.optimizer_step()


@on(1, 2)
def test_a_frozen_model_gets_its_optimizer_later(make):
    acc = make()
    teacher, _, _ = acc.set_up(Toy())
    with pytest.raises(AccelError, match=r"Call set_up\(model, optimizer\)"):
        acc.backward_step(teacher(1))
    student, student_optimizer = toy(acc)
    acc.backward_step(student(1) + teacher(1))
    acc.optimizer_step()
    assert teacher.grad is None
    with pytest.raises(AccelError, match="reaches none of this optimizer's parameters"):
        acc.backward_step(teacher(1), student_optimizer)

    _, optimizer, _ = acc.set_up(teacher, torch.optim.SGD(teacher.parameters(), lr=1))
    acc.backward_step(teacher(5), optimizer)
    acc.optimizer_step(optimizer)
    assert (student.w.item(), teacher.w.item()) == near((-1, -5))


@on(1, 2)
def test_finished_gradients_can_be_edited(make):
    acc = make(accumulation_steps=2, precision="fp16", loss_scale=64, clip_grad_norm=5)
    model, _ = toy(acc)
    for x, gain in ((1, 2), (3, 2), (1, 9), (3, 9), (1, 1), (3, INF if acc.is_main else 1)):
        acc.backward_step(model(x))
        if acc.finish_gradients():
            assert model.grad == near(2)
            model.rows.grad.mul_(gain)
        step = acc.optimizer_step()
    assert step.skipped
    assert model.w.item() == near(-9)


@on(1)
def test_a_backward_can_be_tried_again_after_its_end_ran_out_of_memory(make):
    acc = make(precision="fp16", loss_scale=4)
    model, _ = toy(acc)
    with mock.patch("torch.dot", side_effect=torch.OutOfMemoryError), pytest.raises(torch.OutOfMemoryError):
        acc.backward_step(model(3))
    assert model.grad is None
    acc.backward_step(model(3))
    assert (acc.finish_gradients(), model.grad) == (True, 3)
    assert (acc.optimizer_step().updated, model.w.item()) == (True, -3)


@on(2, backends=REPLICATED)
def test_gradients_cross_only_in_a_windows_last_micro_batch(make):
    acc = make(accumulation_steps=3)
    model = mlp()
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1))

    def sums_during(action):
        host = acc._runtime._accel_connections.inner
        with (
            torch.profiler.profile() as profile,
            mock.patch.object(host, "all_reduce", wraps=host.all_reduce) as shared,
            mock.patch.object(host, "sum_attached", wraps=host.sum_attached) as attached,
        ):
            action()
        # The call, since gloo's own event ends on another thread, and may miss the profile.
        by_torch = sum(event.name in ("c10d::allreduce_", "c10d::alltoall_base_") for event in profile.events())
        return by_torch + attached.call_count + sum(bool(call.args[1]) for call in shared.call_args_list)

    for micro_batch in range(9):
        early = sums_during(lambda: acc.backward_step(model(torch.ones(2, 6)).mean()))
        late = sums_during(acc.optimizer_step)
        if micro_batch != 5:  # there DDP also makes an empty pass, to lay out its buckets
            assert (early, late) == ((0, 0) if micro_batch % 3 < 2 else (1, 0))


@on(2)
def test_a_collective_between_unequal_numbers_of_backwards(make):
    acc = make()
    model, _ = toy(acc)
    for calls in (2, 2, 1 + acc.rank, 2):
        loss = model(1) / calls
        for _ in range(calls):
            acc.backward_step(loss, retain_graph=True)
        assert acc.reduce(1, "sum") == 2
        acc.optimizer_step()
    assert model.w.item() == near(-4)


@on(1)
def test_parameters_that_would_never_train_are_reported(make):
    acc = make()
    (encoder, first), (decoder, second) = toy(acc), toy(acc)
    acc.backward_step(decoder(encoder(1)), first)
    with pytest.raises(AccelError, match=r"give them to one set_up\(\) as a list"):
        second.step()

    acc = make()
    model = nn.ModuleDict({"body": Toy(), "head": Toy()})
    acc.set_up(model, torch.optim.SGD(model["body"].parameters(), lr=1))
    with pytest.warns(UserWarning, match=r"head\.table\.weight got gradients, but no optimizer"):
        acc.backward_step(model["body"](1) + model["head"](1))


@on(1)
def test_gradients_that_would_go_astray_between_update_groups(make):
    acc = make(accumulation_steps=2)
    model, first = toy(acc)
    _, second, _ = acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1))
    acc.backward_step(model(1), first)
    with pytest.raises(AccelError, match="share a parameter, and both have a window open"):
        acc.backward_step(model(1), second)


@pytest.mark.parametrize(("compression", "sent"), [("off", 1.001), ("bf16", 1.0), ("fp16", 1 + 2**-10)])
@on(2, backends=["ddp"])
def test_gradient_compression_rounds_what_ddp_sends(make, compression, sent):
    acc = make(gradient_compression=compression)
    model, _ = toy(acc)
    feed(acc, model, 1.001, 1.001, 1.001)  # DDP takes over from the second update
    assert model.w.item() == near(-1.001 - 2 * sent)
