"""A process is killed. The others save, and the resume ends on the unbroken run's bits."""

import os
import random
import sys

import pytest
import torch
import torch.nn.functional as F

import accel
from accel.runner import Checkpoint
from tests.recovery import jobs
from tests.recovery.jobs import Run, accelerator, assert_same_bits, die, last_finished, last_saved, train

slow = pytest.mark.slow
PLACES = ("loading", "forward", "backward", "reduction", "step", "save", "now")


def kill_and_resume(folder, count, kill, *, then=None, function=train, **config):
    ended = jobs.run(count, folder, function, kill, **config)
    assert ended.statuses == [-9 * (rank == kill[0]) for rank in range(count)], ended.output
    assert last_saved(folder) >= last_finished(folder), ended.output
    assert ended.output.count(f"rank {kill[0]} is lost") == 1
    resumed = jobs.run(then or count, folder, function, **config)
    assert not any(resumed.statuses), resumed.output
    return resumed.results[0]


@pytest.mark.parametrize(
    ("backend", "rank", "place"),
    [
        pytest.param(backend, rank, place, marks=() if (number + rank + shift) % 4 == 0 else slow)
        for shift, backend in ((0, "cpu"), (2, "ddp"))
        for rank in (0, 1)
        for number, place in enumerate(PLACES)
    ],
)
def test_any_rank_at_any_place(tmp_path, unbroken, backend, rank, place):
    weights = kill_and_resume(tmp_path, 2, (rank, 7, place), then=1, backend=backend, bitwise=True)
    assert_same_bits(weights, unbroken(bitwise=True))


def dying_between_epochs(folder, kill=None, **config):
    with accelerator(**config) as acc:
        run = Run(acc)
        acc.load(folder / "run")
        for _ in range(run.loader.epoch, 2):
            for x, y in run.loader:
                run.update(x, y)
                if acc.should_stop:
                    acc.save(folder / "run")
                    sys.exit()
            if kill and acc.is_main:
                die()
        return acc.state_dict(run.model)


def test_rank_0_between_two_epochs(tmp_path, unbroken):
    assert jobs.run(2, tmp_path, dying_between_epochs, True, bitwise=True).statuses == [-9, 0]
    assert last_saved(tmp_path) == jobs.UPDATES // 2
    assert_same_bits(jobs.run(1, tmp_path, dying_between_epochs, bitwise=True).results[0], unbroken(bitwise=True))


@slow
@pytest.mark.torch_version
@pytest.mark.parametrize(
    ("count", "kill", "config"),
    [
        (3, (0, 5, "backward"), {"backend": "ddp", "width": 300}),  # buckets that go round gloo's ring
        (3, (1, 6, "forward"), {"backend": "ddp", "workers": 1}),  # whose forks hold the dead one's sockets open
        (2, (1, 5, "forward"), {"backend": "ddp", "sync_batchnorm": True}),
        (2, (0, 5, "reduction"), {"backend": "apex"}),
        (2, (0, 7, "step"), {"precision": "fp16", "options": {"sharded": True}}),
        (4, (0, 5, "forward"), {"backend": "fsdp", "shard_size": 2}),
        (4, (3, 5, "backward"), {"backend": "fsdp", "shard_size": 2, "find_unused_parameters": False}),
        (4, (1, 7, "now"), {"backend": "fsdp", "shard_size": 2, "options": {"sharded": True, "blocking": False}}),
        (4, (0, 7, "save"), {"backend": "fsdp", "shard_size": 2}),
    ],
)
def test_without_bitwise_the_same_layout_has_the_same_weights(tmp_path, unbroken, count, kill, config):
    weights, wanted = kill_and_resume(tmp_path, count, kill, **config), unbroken(count, **config)
    # Under DDP, the first update of a resume on another layout is summed without its buckets.
    rounding = 1e-4 if config.get("width") else 0
    for name in wanted:
        if name.endswith("weight") or not rounding:  # a bias before BatchNorm moves on rounding alone
            torch.testing.assert_close(weights[name], wanted[name], rtol=0, atol=rounding)


@slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("DEATHS", 4))))
def test_at_a_random_call(tmp_path, unbroken, seed):
    draw = random.Random(seed)
    count, backend = draw.choice([2, 3, 4]), draw.choice(["cpu", "ddp"])
    kill = draw.randrange(count), draw.randrange(2, 8), draw.randrange(1, 6000)
    weights = kill_and_resume(tmp_path, count, kill, then=count - 1, backend=backend, bitwise=True)
    assert_same_bits(weights, unbroken(bitwise=True))


@pytest.mark.parametrize("config", [{"backend": "fsdp"}, {"shard_optimizer": True}, {"handle_signals": False}])
def test_with_no_whole_replica_or_no_listener_all_end(tmp_path, config):
    ended = jobs.run(2, tmp_path, train, (1, 6, "forward"), **config)
    assert "rank 1 did not make this call" in ended.errors[0]
    assert last_saved(tmp_path) == 4


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def with_habits(folder, kill=None, *, habit):
    """Each habit is a line that would make a mixed state of a dropped update."""
    with accelerator(global_batch_size=8, bitwise=True) as acc:
        run, counter = Run(acc), Counter()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(run.optimizer) if habit == "plateau" else None
        acc.register("counter", counter)
        acc.load(folder / "run")
        for _ in range(run.loader.epoch, 2):
            for x, y in run.loader:
                step = run.update(x, y)
                counter.count += 1 + acc.rank * (habit == "own state")
                if step:
                    jobs.note_update(folder, step.index)
                if step and kill and kill[:2] == (acc.rank, step.index):
                    run.arm(kill[2])
                if habit == "raises" and kill and (acc.rank, step.index) == (kill[0], 6):
                    raise ValueError("a bad sample")
                loss = acc.reduce(step.loss.item())
                if plateau is not None:
                    plateau.step(loss)
                if habit == "best" and not loss > 10:
                    acc.save(folder / "run", name="best")
                if habit == "only on an update" and not step:
                    continue
                if acc.should_stop or (step and step.index % 4 == 0):
                    acc.save(folder / "run")
                if acc.should_stop:
                    sys.exit()
        return acc.state_dict(run.model) | {"count": torch.tensor(counter.count)}


@pytest.mark.parametrize("place", ["forward", "now"])
def test_a_registered_counter_and_a_logged_mean(tmp_path, unbroken, place):
    state = kill_and_resume(tmp_path, 2, (0, 6, place), function=with_habits, habit=None)
    assert_same_bits(state, unbroken(2, with_habits, habit=None))
    assert state["count"] == 24


@pytest.mark.parametrize(
    ("habit", "cause"),
    [("own state", "'counter' is not known to be alike"), ("plateau", "a scheduler has stepped on a metric")],
)
def test_a_mixed_state_is_never_saved(tmp_path, habit, cause):
    ended = jobs.run(2, tmp_path, with_habits, (1, 6, "now"), habit=habit)
    assert cause in ended.errors[0]
    assert "goes on from its last checkpoint" in ended.errors[0]
    assert last_saved(tmp_path) == 4


def test_a_snapshot_is_not_chosen_by_a_part_of_its_metric(tmp_path):
    ended = jobs.run(2, tmp_path, with_habits, (1, 6, "now"), habit="best")
    assert "best is not saved" in ended.output
    assert '"step": 5' in (tmp_path / "run/best/manifest.json").read_text()
    assert last_saved(tmp_path) == 6


def test_a_script_that_misses_the_stop_is_saved_and_stopped(tmp_path):
    ended = jobs.run(2, tmp_path, with_habits, (1, 6, "forward"), habit="only on an update")
    assert "Look at acc.should_stop after every optimizer_step()" in ended.errors[0]
    assert last_saved(tmp_path) == 6
    assert jobs.run(2, tmp_path, with_habits, habit=None).results[0]["count"] == 24


def test_an_error_on_one_process_loses_nothing_either(tmp_path):
    ended = jobs.run(2, tmp_path, with_habits, (0, 99, "now"), habit="raises")
    assert ended.errors == ["ValueError: a bad sample", None]
    assert last_saved(tmp_path) == 6


def two_steps(folder):
    with accelerator(global_batch_size=8) as acc:
        first, second = Run(acc), torch.nn.Linear(6, 1)
        optimizers = first.optimizer, torch.optim.SGD(second.parameters(), lr=0.1)
        acc.set_up(second, optimizers[1])
        for number, (x, y) in enumerate(first.loader):
            F.cross_entropy(first.model(x), y).backward()
            acc.optimizer_step(optimizers[0])
            if (acc.rank, number) == (1, 3):
                die()
            second(x).mean().backward()
            acc.optimizer_step(optimizers[1])
            if acc.should_stop:
                acc.save(folder / "run")


def test_a_death_between_two_optimizers_steps_leaves_no_sound_state(tmp_path):
    assert "between two update groups' steps" in jobs.run(2, tmp_path, two_steps).errors[0]
    assert last_saved(tmp_path) is None


def with_runner(folder, kill=None):
    with accelerator(bitwise=True, trackers={"jsonl": folder / "metrics.jsonl"}, record=folder / "record") as acc:
        data, model = jobs.Data(torch.randn(96, 6), torch.arange(96) % 3), torch.nn.Linear(6, 3)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)

        def step(model, batch):
            if kill and kill == (acc.rank, runner.updates, model.training):
                die()
            if runner.updates:
                jobs.note_update(folder, runner.updates)
            return F.cross_entropy(model(batch[0]), batch[1])

        runner = accel.Runner(acc, model, optimizer, plateau, step=step, hooks=[Checkpoint(folder / "run", every=100)])
        loaders = [torch.utils.data.DataLoader(data, 4, shuffle=shuffle) for shuffle in (True, False)]
        history = runner.fit(*loaders, epochs=3)
        return acc.state_dict(model) | {"scores": torch.tensor([row["val_loss"] for row in history])}


@pytest.mark.parametrize("kill", [(0, 8, True), (1, 12, False)], ids=["in training", "in an evaluation"])
def test_the_runner_does_it_by_itself(tmp_path, unbroken, kill):
    assert_same_bits(kill_and_resume(tmp_path, 2, kill, function=with_runner), unbroken(2, with_runner))
    updates = [entry["update"] for entry in accel.tools.record.read_record(tmp_path / "record") if "update" in entry]
    assert updates == [update for update in range(1, 19) if update != kill[1]]  # the dead process had a part of that
