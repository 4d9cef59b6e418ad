"""retry_on_oom() under a limit on the address space, and at failures that a hook raises in chosen places."""

import logging
import platform
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import accel
from tests.recovery import jobs, memory
from tests.recovery.jobs import Run, assert_same_bits
from tests.support.pool import on

ROWS = 2**16  # 330 MB of activations
NEEDED = memory.activation_bytes(ROWS)
HELD_BACK = 2**24  # by retry_on_oom()
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("count", "backend", "long", "kind", "place"),
    [
        (1, "cpu", [6], "flat", "forward"),
        pytest.param(1, "cpu", [4], "blocks", "backward", marks=slow),
        pytest.param(2, "cpu", [10, 11], "blocks", "forward", marks=slow),
        pytest.param(2, "ddp", [7], "blocks", "backward", marks=slow),
        pytest.param(2, "fsdp", [4], "blocks", "forward", marks=slow),
    ],
)
def test_a_long_batch_under_a_limit_on_the_address_space(tmp_path, count, backend, long, kind, place):
    """In a forward it needs three times what is free. In backward, the forward has just fitted."""
    free, greed = (NEEDED // 3 + HELD_BACK, 0) if place == "forward" else (2 * NEEDED, int(1.2 * NEEDED))
    options = {"kind": kind, "greed": greed, "backend": backend}
    wanted, _ = jobs.run(count, tmp_path, memory.train_as_a_job, long, ROWS, **options).results[0]
    ended = jobs.run(count, tmp_path, memory.train_as_a_job, long, ROWS, free=free, **options)
    assert not any(ended.statuses), ended.output
    assert_same_bits(ended.results[0][0], wanted)
    assert ended.results[long[0] % count][1][0] == place
    assert len(re.findall(f"update {long[0] // 4 + 1} ran out of memory on rank", ended.output)) == 1


def test_if_nothing_fits_the_error_says_what_took_the_memory(tmp_path):
    ended = jobs.run(2, tmp_path, memory.train_as_a_job, [5], 2**12, free=2**27, greed=2**30)
    for error in ended.errors:
        assert "Update 2 ran out of memory on rank 1, even with its saved tensors in a temporary file" in error
        assert re.search(r"the weights take 0.1 MiB.* the activations, which were moved out, 2\d.\d MiB", error)
        assert "in take_memory() at " in error
        assert "1073741824 bytes" in error


def test_it_runs_again_when_not_a_page_was_left(tmp_path, unbroken):
    ended = jobs.run(1, tmp_path, memory.train_with_a_full_memory, then="allocate")
    assert not any(ended.statuses), ended.output
    assert "update 2 ran out of memory on rank 0, and has run again" in ended.output
    assert_same_bits(ended.results[0], unbroken(1, memory.train_with_a_full_memory))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN's kernel for GELU is compiled so on x86")
def test_if_onednn_cannot_recover_the_error_has_a_fix_that_works(tmp_path):
    ended = jobs.run(1, tmp_path, memory.train_with_a_full_memory, then="compile")
    assert "Update 2 ran out of memory" in ended.errors[0]
    assert "`torch.backends.mkldnn.enabled = False`" in ended.errors[0]
    assert "batch size" not in ended.errors[0]
    ended = jobs.run(1, tmp_path, memory.train_with_a_full_memory, then="compile", onednn=False)
    assert not any(ended.statuses), ended.output


class Failing:
    """Runs out of memory at chosen visits of one process to one place."""

    def __init__(self, acc, ranks, visits):
        self.is_chosen, self.visits, self.count = acc.rank in ranks, visits, 0

    def __call__(self, *_):
        self.count += 1
        if self.is_chosen and self.count in self.visits:
            raise torch.OutOfMemoryError("out of memory")


class Lines(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.lines, self.logger = [], logging.Logger("lines")
        self.logger.addHandler(self)

    def emit(self, record):
        self.lines.append(record.getMessage())


def train(acc, place=None, ranks=(), visits=(), *, side=False, early_schedule=False):
    torch.manual_seed(0)
    run, fail = Run(acc), Failing(acc, ranks, visits)
    if place == "forward":
        run.model[-1].register_forward_hook(fail)
    elif place == "backward":
        run.model[0].register_forward_hook(lambda *call: call[-1].register_hook(fail) and None)
    others = acc.set_up_loader(DataLoader(run.data.tensors[0], 4, shuffle=True), drives=False) if side else [0] * 99
    for _ in range(2):
        for other, (x, y) in zip(others, run.loader, strict=False):
            with acc.retry_on_oom():
                if early_schedule:
                    run.scheduler.step()
                F.cross_entropy(run.model(x + other), y).backward()
                if place == "before the step":
                    fail()
                acc.optimizer_step()
                if not early_schedule:
                    run.scheduler.step()
    return acc.state_dict(run.model) | {"rate": torch.tensor(run.scheduler.get_last_lr())}


@pytest.mark.slow
@pytest.mark.torch_version
@pytest.mark.parametrize("bitwise", [False, True])
@on(1, 2)
def test_any_place_in_any_micro_batch(make, bitwise):
    if bitwise and make().backend == "apex":
        return pytest.skip("apex has no bitwise")
    wanted = train(acc := make(global_batch_size=16, bitwise=bitwise))
    last, turns = acc.world_size - 1, 24 // acc.world_size
    # The run's first batch, those of a later window, and the last and first of an epoch.
    for number, visit in enumerate([1, 5, 6, turns, turns + 1]):
        for place in ("forward", "backward", "before the step"):
            ranks = [[last], [0], [0, last]][(number + len(place)) % 3]
            with make(global_batch_size=16, bitwise=bitwise) as acc:
                assert_same_bits(train(acc, place, ranks, [visit]), wanted)
    return None


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("habit", [{"side": True}, {"early_schedule": True}])
@on(2, backends=["cpu"])
def test_a_side_loader_and_an_early_schedule_go_back_too(make, habit):
    wanted = train(make(global_batch_size=16), **habit)
    for visits in ([1], [4], [5, 6], [13]):
        assert_same_bits(train(make(global_batch_size=16), "forward", [1], visits, **habit), wanted)


@on(1)
def test_it_goes_back_to_full_speed_unless_it_keeps_happening(make):
    log = Lines()
    acc = accel.get_accelerator("cpu", logger=log.logger)
    model, slow_updates = memory.build("blocks"), []
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for number, x in acc.set_up_loader([(number, torch.randn(4, 4)) for number in range(40)]):
        with acc.retry_on_oom():
            is_checkpointed = "forward" in vars(model[1])
            if number in (2, 20, 22) and not is_checkpointed:
                raise torch.OutOfMemoryError
            slow_updates += [number] * is_checkpointed
            model(x).sum().backward()
            acc.optimizer_step()
    acc.close()
    assert slow_updates == [2, 20, 22, 23, 24, 25]
    assert (
        log.lines[0] == "accel: update 3 ran out of memory on rank 0, and has run again with activation checkpointing"
    )
    assert log.lines[2].endswith("as will the next 3, since it keeps happening")
    assert len(log.lines) == 3


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(1.0, 13.0))


@on(2, backends=["cpu"])
def test_a_stream_gives_its_window_again(make):
    acc, seen = make(batches_per_update=4), []
    model, fail = nn.Linear(1, 1), Failing(acc, [0], [4])
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for x in acc.set_up_loader(DataLoader(Stream(), 1)):
        with acc.retry_on_oom():
            seen.append(int(x) - acc.rank)
            fail()
            model(x).sum().backward()
            acc.optimizer_step()
    assert seen == [1, 3, 5, 7, 5, 7, 9, 11]


@on(1)
def test_a_transformers_model_is_left_as_it_was(make):
    from transformers import GPT2Config, GPT2LMHeadModel

    def train_language_model(visits):
        torch.manual_seed(0)
        acc, model = (
            make(),
            GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)),
        )
        acc.set_up(model, torch.optim.AdamW(model.parameters()))
        fail = Failing(acc, [0], visits)
        for tokens in acc.set_up_loader(DataLoader(torch.arange(64).view(8, 8) % 16, 2)):
            with acc.retry_on_oom():
                assert model.is_gradient_checkpointing == (fail.count in visits)
                model(tokens, labels=tokens).loss.backward()
                fail()
                acc.optimizer_step()
        assert not model.get_input_embeddings()._forward_hooks
        return acc.state_dict(model)

    assert_same_bits(train_language_model([2]), train_language_model([]))


@on(2, backends=["ddp"])
def test_the_runner_does_it_by_itself(make):
    def fit(visits):
        torch.manual_seed(0)
        acc, model = make(global_batch_size=16), memory.build("blocks")
        fail = Failing(acc, [1], visits)

        def step(model, x):
            fail()
            return model(x).square().mean()

        runner = accel.Runner(acc, model, torch.optim.AdamW(model.parameters()), step=step)
        return runner.fit(DataLoader(torch.arange(256.0).sin().view(64, 4), 4, shuffle=True), epochs=2), acc.state_dict(
            model
        )

    (history, weights), (wanted_history, wanted) = fit([4, 11]), fit([])
    assert history == wanted_history
    assert_same_bits(weights, wanted)


@on(1)
def test_what_cannot_run_again_is_an_error(make):
    run = Run(acc := make())
    with pytest.raises(accel.AccelError, match="around the body of a loop over a training loader"), acc.retry_on_oom():
        pass
    batch = next(batches := iter(run.loader))

    def fail_after_the_step():
        run.update(*batch)
        raise torch.OutOfMemoryError("in an evaluation")

    with pytest.raises(torch.OutOfMemoryError, match="after an optimizer's step on this batch"), acc.retry_on_oom():
        fail_after_the_step()
    batch = next(batches)
    with pytest.raises(ZeroDivisionError), acc.retry_on_oom():
        _ = 1 / 0
    run.optimizer.register_step_pre_hook(Failing(acc, [0], [1]))
    with pytest.raises(accel.AccelError, match="optimizer's step, where activations take none"), acc.retry_on_oom():
        run.update(*batch)
