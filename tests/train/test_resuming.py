"""A resume is the unbroken run wherever the save came, and takes on the settings that the script has changed."""

import logging
import random
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import accel
from accel import AccelError
from tests.support.pool import on
from tests.support.toys import Toy, feed, forbid_warnings, gap, mlp, samples, toy


class Net(nn.Module):
    """It has running statistics, a buffer that its output depends on, and dropout."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, x, interrupt):
        x = self.norm(self.first(x))
        self.centre.data.lerp_(x.detach().abs().mean(0), 0.3)
        interrupt("forward")
        x.register_hook(lambda _: interrupt("backward"))
        return self.last(F.dropout(x - self.centre, 0.2))


def run(make, directory, accumulation, stop=None, schedules_first=False):
    """Trains two epochs. `stop` is the turn and the place at which a Ctrl-C comes, and its handler saves."""
    acc, model, turn = make(accumulation_steps=accumulation, seed=0), Net(), 0
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    _, _, scheduler = acc.set_up(model, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.9))
    loader = acc.set_up_loader(DataLoader(samples(24 * acc.world_size), 4, shuffle=True))

    def interrupt(place):
        if (turn, place) == stop:
            raise KeyboardInterrupt

    optimizer.register_step_pre_hook(lambda *_: interrupt("step"))
    acc.load(directory)
    try:
        for _ in range(loader.epoch, 2):
            for x, y in loader:
                turn += 1
                x = x * numpy.random.uniform(0.5, 1) + random.random()
                schedules_first and scheduler.step()
                interrupt("fetched")
                acc.backward_step(F.cross_entropy(model(x, interrupt), y))
                interrupt("before the step")
                acc.optimizer_step()
                interrupt("before the scheduler")
                schedules_first or scheduler.step()
                if stop == "never":
                    acc.save(directory)
                interrupt("end")
    except KeyboardInterrupt:
        acc.save(directory)
    state = acc.state_dict(model)
    acc.close()
    return state


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("accumulation", [pytest.param(1, marks=pytest.mark.slow), 3])
@on(1, 2)
def test_a_save_at_any_point_resumes_as_the_unbroken_run(make, tmp_path, accumulation):
    forbid_warnings()
    unbroken = run(make, tmp_path / "unbroken", accumulation)
    assert gap(run(make, tmp_path / "saving", accumulation, "never"), unbroken) == 0
    for place in ("fetched", "forward", "backward", "before the step", "before the scheduler", "end"):
        run(make, tmp_path / place, accumulation, (8, place))
        assert gap(run(make, tmp_path / place, accumulation), unbroken) == 0, place


@pytest.mark.parametrize("accumulation", [1, 3])
@on(1)
def test_so_does_one_after_a_scheduler_that_steps_first(make, tmp_path, accumulation):
    unbroken = run(make, tmp_path / "unbroken", accumulation, schedules_first=True)
    for stop in ((7, "fetched"), (7, "backward"), (8, "backward"), (9, "end")):
        run(make, tmp_path / str(stop), accumulation, stop, schedules_first=True)
        assert gap(run(make, tmp_path / str(stop), accumulation, schedules_first=True), unbroken) == 0, stop


@pytest.mark.parametrize("saves_after", ["forward", "backward"])
@on(1, backends=["cpu"])
def test_a_save_after_a_batch_with_no_step_resumes_as_the_unbroken_run(make, tmp_path, saves_after):
    def train(directory, stop=None):
        acc, model = make(), mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        _, _, scheduler = acc.set_up(model, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.5))
        loader = acc.set_up_loader(DataLoader([*zip(range(4), samples(4), strict=True)]))
        acc.load(directory)
        for number, (x, y) in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            if number.item() != stop or saves_after == "backward":
                loss.backward()
            if number.item() == stop:
                acc.save(directory)
                break
            if number != 1:
                optimizer.step()
            scheduler.step()
        acc.close()
        return model

    train(tmp_path / "stopped", stop=2)
    assert gap(train(tmp_path / "stopped"), train(tmp_path / "unbroken")) == 0


@on(1, 2, backends=["cpu"])
def test_a_save_that_cannot_lead_to_the_unbroken_run_is_refused(make, tmp_path):
    with pytest.raises(AccelError, match=r"inside the optimizer's step.*should_stop"):
        run(make, tmp_path, 1, (3, "step"))

    acc = make(accumulation_steps=2)
    feed(acc, toy(acc)[0], 1)
    with pytest.raises(AccelError, match=r"no training loader to give its batches again.*flush"):
        acc.save(tmp_path)

    acc = make(accumulation_steps=2)
    (critic, critics), (generator, generators) = toy(acc), toy(acc)
    for x, turn in zip(acc.set_up_loader([1.0] * 12), range(2), strict=False):
        for model, optimizer in ((critic, critics), (generator, generators))[: 2 - turn]:
            acc.backward_step(model(x), optimizer)
            acc.optimizer_step(optimizer)
        if turn:
            with pytest.raises(AccelError, match="another update has trained on"):
                acc.save(tmp_path)
    assert not list(tmp_path.iterdir())


@on(1)
def test_weights_that_the_script_loads_after_leaving_a_window_are_saved_with_their_statistics(make, tmp_path):
    acc, model, best = make(accumulation_steps=2), nn.BatchNorm1d(6), nn.BatchNorm1d(6)
    best.running_mean.fill_(7)
    acc.set_up(model, torch.optim.SGD(model.parameters()))
    acc.backward_step(model(next(iter(acc.set_up_loader(DataLoader(samples(8), 4))))[0]).mean())
    acc.optimizer_step()
    model.load_state_dict(best.state_dict())
    acc.load_weights(saved := nn.BatchNorm1d(6), acc.save(tmp_path))
    assert gap(saved, best) == 0


def rate(optimizer):
    return float(optimizer.param_groups[0]["lr"])


def defined_first(action):
    action()


@on(1, backends=["cpu"])
def test_a_cast_inside_a_window_is_not_taken_for_new_statistics(make, tmp_path):
    acc, model = make(), nn.BatchNorm1d(6)
    acc.set_up(model, torch.optim.SGD(model.parameters()))
    for x, _ in acc.set_up_loader(DataLoader(samples(4), 4)):
        model(x)
        model.double()
        acc.load_weights(saved := nn.BatchNorm1d(6), acc.save(tmp_path))
    assert gap(saved, nn.BatchNorm1d(6)) == 0


@on(1, backends=["cpu"])
def test_a_rollback_moves_the_loader_that_is_in_use(make, tmp_path):
    acc = make()
    model, optimizer = toy(acc)
    for number in acc.set_up_loader(range(3)):
        feed(acc, model, 1)
        if number == 1:
            acc.save(tmp_path)
        if number == 2:  # a window that is dropped still knows of its loader
            acc.backward_step(sum(param.sum() for param in model.parameters()))
            optimizer.zero_grad()
    loader = acc.set_up_loader(range(3))
    next(iter(loader))
    acc.load(tmp_path)
    assert list(loader) == [2]


@on(1, backends=["cpu"])
def test_a_schedule_that_has_only_just_begun_makes_its_missed_step(make, tmp_path):
    for updates in (range(4), range(0)):
        acc = make()
        model, optimizer = toy(acc)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 2)
        acc.load(tmp_path)
        for update in updates:
            feed(acc, model, 1)
            if update == 3:
                acc.save(tmp_path)
            if update > 0:
                scheduler.step()
    assert scheduler.last_epoch == 3


@on(1, backends=["cpu"])
def test_a_late_scheduler_that_steps_before_the_first_backward_is_rewound(make, tmp_path):
    acc = make(accumulation_steps=2)
    model, optimizer = toy(acc)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in acc.set_up_loader(range(2)):
        with warnings.catch_warnings(action="ignore"):  # torch's, about the order
            scheduler.step()
        feed(acc, model, 1)
        acc.save(tmp_path)
        break
    acc.load(tmp_path)
    assert (rate(optimizer), scheduler.last_epoch) == (1, 0)


@on(1, backends=["cpu"])
def test_a_save_between_a_forward_and_its_backward_is_refused_after_a_step_for_the_batch_before(make, tmp_path):
    acc, model = make(), nn.BatchNorm1d(6)
    _, optimizer, _ = acc.set_up(model, torch.optim.SGD(model.parameters()))
    batches = iter(acc.set_up_loader(DataLoader(samples(8), 4)))
    model(next(batches)[0]).mean().backward()
    model(next(batches)[0])
    optimizer.step()
    with pytest.raises(AccelError, match="another update has trained on"):
        acc.save(tmp_path)


@pytest.mark.parametrize("saves_first", [True, False])
@on(1)
def test_the_rate_does_not_go_by_where_the_scripts_functions_stand(make, tmp_path, saves_first):
    def rates(directory, updates, save_through, step_through):
        acc, found = make(), []
        model, optimizer = toy(acc)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        acc.load(directory)
        for update in range(1, updates + 1):
            found.append(rate(optimizer))
            feed(acc, model, 1)
            if update == updates and saves_first:
                save_through(lambda: acc.save(directory))
            step_through(scheduler.step)
        saves_first or save_through(lambda: acc.save(directory))
        return found

    forbid_warnings()
    for name, ways in (("a", (defined_first, defined_last)), ("b", (defined_last, defined_first))):
        assert rates(tmp_path / name, 3, *ways) + rates(tmp_path / name, 2, *ways) == [0.5**n for n in range(5)]
    if saves_first:  # at the first update, a scheduler has yet to show its pace
        rates(tmp_path / "c", 1, defined_first, defined_first)
        with pytest.raises(AccelError, match="its schedule is one step behind"):
            rates(tmp_path / "c", 3, defined_first, defined_first)


def defined_last(action):
    action()


@on(1)
def test_a_step_that_load_has_made_is_taken_back_if_the_warm_up_was_over(make, tmp_path):
    for updates in (range(4), range(4, 6)):
        acc = make()
        model, optimizer = toy(acc)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 2)
        acc.load(tmp_path)
        for update in updates:
            feed(acc, model, 1)
            if update < 3:
                scheduler.step()
        acc.save(tmp_path)
    assert (rate(optimizer), scheduler.last_epoch) == (8, 3)


SCHEDULES = {
    "none": lambda optimizer, length: None,
    "cosine": lr_scheduler.CosineAnnealingLR,
    "steps": lambda optimizer, length: lr_scheduler.StepLR(optimizer, length // 5, 0.5),
    "one cycle": lambda optimizer, length: lr_scheduler.OneCycleLR(optimizer, rate(optimizer), length),
    "sequential": lambda optimizer, length: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.PolynomialLR(optimizer, length)], [2]
    ),
    "accel's": lambda optimizer, length: accel.optim.warmup_schedule(optimizer, length, warmup=2),
}


def build(kind, lr=0.1, weight_decay=0.1, length=10):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=weight_decay)
    return model, optimizer, SCHEDULES[kind](optimizer, length)


def options_in(updates, model, optimizer, scheduler, acc=None):
    found = []
    for _ in range(updates):
        found.append({key: optimizer.param_groups[0].get(key) for key in ("lr", "weight_decay", "betas")})
        loss = model(torch.ones(6)).mean()
        acc.backward_step(loss) if acc else loss.backward()
        optimizer.step()
        scheduler and scheduler.step()
    return found


@pytest.mark.parametrize("kind", SCHEDULES)
@on(1)
def test_a_setting_that_the_script_has_changed_takes_effect(make, tmp_path, kind):
    forbid_warnings()
    acc = make()
    options_in(5, *acc.set_up(*build(kind)), acc)
    acc.save(tmp_path / "first")
    for change in ({}, {"lr": 0.03}, {"weight_decay": 0}, {"length": 20}, {"lr": 0.2, "length": 15}):
        expected, found = options_in(9, *build(kind, **change))[5:], []
        for directory in ("first", str(change)):  # and it lasts through the next resume
            acc = make()
            parts = acc.set_up(*build(kind, **change))
            acc.load(tmp_path / directory)
            found += options_in(2, *parts, acc)
            acc.save(tmp_path / str(change))
        assert found == expected, change


class Lines(logging.Logger):
    def __init__(self):
        super().__init__("lines")
        self.lines = []

    def handle(self, record):
        self.lines.append(record.getMessage())


@on(1)
def test_what_the_run_has_moved_stays_unless_the_script_has_changed_it(make, tmp_path):
    def resume(lr=0.1, patience=0, freezes=()):
        acc, model = make(logger=(logger := Lines())), mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.5)
        _, _, scheduler = acc.set_up(model, optimizer, lr_scheduler.ReduceLROnPlateau(optimizer, patience=patience))
        for layer in (0, *freezes):
            model[layer].weight.requires_grad_(False)
        if acc.load(tmp_path) is None:
            for _ in range(2):
                options_in(1, model, optimizer, None, acc)
                scheduler.step(1)
            optimizer.param_groups[0]["momentum"] = 0.9
            model[0].weight.requires_grad_()
            acc.save(tmp_path)
        trained = [model[layer].weight.requires_grad for layer in (0, 3)]
        changes = [line for line in logger.lines if "changes as it resumes" in line]
        return (
            [rate(optimizer), optimizer.param_groups[0]["momentum"], scheduler.patience, scheduler.best],
            trained,
            changes,
        )

    assert resume() == resume() == (pytest.approx([0.01, 0.9, 0, 1]), [True, True], [])
    numbers, trained, changes = resume(0.5, 3, [3])
    assert (numbers, trained) == (pytest.approx([0.05, 0.9, 3, 1]), [True, False])
    assert len(changes) == 3
    assert "lr of parameter group 0 of optimizer 0 was 0.1 and is 0.5" in changes[0]


@on(1)
def test_a_schedule_that_now_ends_before_the_checkpoint_is_refused(make, tmp_path):
    acc = make()
    options_in(8, *acc.set_up(*build("one cycle")), acc)
    acc.save(tmp_path)
    acc = make()
    acc.set_up(*build("one cycle", length=5))
    with pytest.raises(AccelError, match="ends before the checkpoint's 8 steps"):
        acc.load(tmp_path)


def sized_run(make, directory, schedule, updates, late=False, **config):
    """Returns the weights after two epochs, or after so many updates."""
    acc, model, plain = make(**config), Toy(), DataLoader(torch.arange(24.0), 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = None if late else acc.set_up_loader(plain)
    _, _, scheduler = acc.set_up(model, optimizer, schedule and schedule(optimizer, 2 * loader.updates_per_epoch))
    acc.load(directory)
    loader = acc.set_up_loader(plain) if late else loader
    for x in (x for _ in range(loader.epoch, 2) for x in loader):
        (step,) = feed(acc, model, x)
        scheduler and scheduler.step()
        if step.index == updates:
            acc.save(directory)
            break
    return model.w.item(), step.index


def test_a_resume_on_another_process_count_keeps_the_size_of_its_updates(pools, tmp_path):
    def run_on(processes, name, updates=None, **options):
        arguments = {"directory": tmp_path / name, "schedule": name, "updates": updates, "options": options}
        return pools.run(processes, __name__, "run_sized", "cpu", arguments)[0]

    for name in ("none", "cosine", "accel's"):
        unbroken = run_on(2, name)
        run_on(2, name, 4)
        assert run_on(1, name, 7, late=name == "none")[1] == 7
        assert run_on(1, name) == run_on(2, name) == pytest.approx(unbroken, rel=1e-6)
    assert run_on(1, "none", batches_per_update=1)[1] == 7 + 10
    run_on(2, "lambda", 4)
    assert "Set batches_per_update: 2" in run_on(1, "lambda")
    assert run_on(1, "lambda", batches_per_update=2) == pytest.approx(run_on(2, "lambda"), rel=1e-6)


def run_sized(make, directory, schedule, updates, options):
    by_name = SCHEDULES | {"none": None, "lambda": lambda opt, n: lr_scheduler.LambdaLR(opt, lambda step: 1 - step / n)}
    try:
        return sized_run(make, directory, by_name[schedule], updates, **options)
    except AccelError as error:
        return str(error)


@on(1)
def test_a_plateau_scheduler_that_is_built_during_training_is_saved(make, tmp_path):
    acc = make()
    model, optimizer = toy(acc)
    feed(acc, model, 1)
    (scheduler := lr_scheduler.ReduceLROnPlateau(optimizer)).step(7)
    acc.save(tmp_path)
    scheduler.step(3)
    acc.load(tmp_path)
    assert scheduler.best == 7


@on(1)
def test_a_schedule_that_the_script_steps_for_each_batch_or_for_a_skipped_one_resumes(make, tmp_path):
    def rates(directory, body, stop=None):
        acc, found = make(), []
        model, optimizer = toy(acc)
        scheduler, loader = lr_scheduler.ExponentialLR(optimizer, 0.5), acc.set_up_loader(range(12))
        acc.load(directory)
        for number in loader:
            acc.skip_batch() if (body, number) == ("skips", 7) else acc.backward_step(model(1))
            if body == "skips" or number % 3 == 2:
                found.append(rate(optimizer))
                optimizer.step()
            if number == stop and body == "skips":
                break
            scheduler.step()
            if number == stop:
                break
        acc.save(directory)
        return found

    for body, numbers in (("skips", range(12)), ("accumulates", (2, 5, 8, 11))):
        assert rates(tmp_path / body, body, 7) + rates(tmp_path / body, body) == [0.5**n for n in numbers]


@on(1)
def test_a_rollback_keeps_a_changed_schedule(make, tmp_path):
    acc = make()
    options_in(1, *acc.set_up(*build("cosine")), acc)
    acc.save(tmp_path)
    acc = make()
    parts = acc.set_up(*build("cosine", length=4))
    for _ in range(2):
        acc.load(tmp_path)
        assert options_in(2, *parts, acc) == options_in(3, *build("cosine", length=4))[1:]


@on(1, 2, backends=["cpu"])
def test_a_seeding_just_before_a_save(make, tmp_path):
    def draws(directory, seeds_at, stop=None):
        acc, found = make(accumulation_steps=2, seed=0), []
        model, _ = toy(acc)
        acc.load(directory)
        for turn, x in enumerate(acc.set_up_loader(DataLoader(torch.arange(16.0), shuffle=True))):
            found.append((x.item(), torch.rand(1).item()))
            feed(acc, model, x)
            if turn == seeds_at:
                torch.manual_seed(5)
            if turn == stop:
                acc.save(directory)
                break
        acc.close()
        return found

    inside, after = (draws(tmp_path / "none", turn) for turn in (0, 1))
    draws(tmp_path / "inside", 0, stop=0)
    assert draws(tmp_path / "inside", 0) == inside
    assert draws(tmp_path / "after", 1, stop=1) + draws(tmp_path / "after", None) == after


@on(1)
def test_a_changed_rate_under_a_schedule_by_hand(make, tmp_path):
    def resumed_rate(directory, base, built_with, warms_up):
        acc = make()
        model, optimizer = toy(acc, lr=built_with or base)
        optimizer.param_groups[0]["lr"] = base
        if not acc.load(directory):
            for update in range(3):
                optimizer.param_groups[0]["lr"] = base * (0.1 if warms_up and not update else 1)
                feed(acc, model, 1)
            acc.save(directory)
        return rate(optimizer)

    for options in ((None, True), (1e-3, False)):
        for base in (0.1, 0.1, 0.05, 0.1 * 0.1):
            assert resumed_rate(tmp_path / str(options), base, *options) == pytest.approx(base), options


@on(1)
def test_an_epochs_step_after_a_break_is_saved(make, tmp_path):
    acc = make()
    model, optimizer = toy(acc)
    scheduler, loader = lr_scheduler.ExponentialLR(optimizer, 0.5), acc.set_up_loader(range(8))
    for number in loader:
        if number == 3:
            break
        feed(acc, model, 1)
    scheduler.step()
    random.random()
    acc.save(tmp_path)
    expected = random.random()
    acc.load(tmp_path)
    assert (rate(optimizer), random.random()) == (0.5, expected)


@on(1)
def test_a_save_after_an_exception_between_two_groups_steps_is_refused(make, tmp_path):
    acc = make()
    players, batches = [toy(acc), toy(acc)], iter(acc.set_up_loader([1.0] * 4))
    for these in (players, players[:1]):
        x = next(batches)
        for model, optimizer in these:
            acc.backward_step(model(x), optimizer)
            acc.optimizer_step(optimizer)
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(AccelError, match="a resume would lose the second"):
            acc.save(tmp_path)
    acc.save(tmp_path)  # as where the second is stepped only now and then
