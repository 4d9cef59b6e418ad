"""Training through accel.accelerate, against real Accelerate, and where that is wrong, against plain PyTorch."""

import os

import accelerate
import numpy
import pytest
import torch
import torch.nn.functional as F
from accelerate import utils
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from accel import AccelError, ConfigError
from tests.accelerate import scripts
from tests.accelerate.scripts import process, train, weights_of
from tests.support.pool import on
from tests.support.toys import mlp, samples

SOME = ["cpu", "fsdp"]


def assert_close(ours, theirs, tolerance=1e-6):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=tolerance)


def on_both(make, script, *args, **options):
    backend = make().backend  # which also holds the process group that Accelerate joins
    with process(backend) as create:
        ours = script(create, *args, **options)
    with process() as create:
        return ours, script(create, *args, **options)


@on(1, 2)
def test_each_way_to_write_the_loop_ends_on_accelerates_weights(make):
    for loop in scripts.LOOPS:
        for steps in (1, 2):
            assert_close(*on_both(make, train, loop, steps=steps))


@on(2, backends=["cpu"])
def test_a_plain_backward_is_accelerates_or_is_stopped(make):
    with scripts.plain_backward():
        assert_close(*on_both(make, train, scripts.accumulating, steps=1))
        for loop in (scripts.accumulating, scripts.stepping_only_in_sync, scripts.by_hand):
            with process("cpu") as create, pytest.raises(AccelError, match=r"Call accelerator\.backward"):
                train(create, loop, steps=2)
        with process("cpu") as create:
            ours = with_padding(create, 1)
    with process("cpu") as create:  # its short batch and its filler count as they do here
        assert_close(ours, with_padding(create, 1))


@on(2, backends=["cpu"])
def test_options_keep_their_meaning(make):
    for options in (
        {"prepares_schedule": False},
        {"step_scheduler_with_optimizer": False},
        {"dataloader_config": utils.DataLoaderConfiguration(split_batches=True), "batch_size": 8},
        {"kwargs_handlers": [utils.DistributedDataParallelKwargs(find_unused_parameters=True)]},
    ):
        assert_close(*on_both(make, train, scripts.accumulating, **options))
    ours, theirs = on_both(make, train, scripts.summing, mixed_precision="bf16", steps=1, epochs=1)
    assert_close(ours, theirs, 2e-3)  # each rounds to 8 bits
    assert not torch.allclose(ours["0.weight"], on_both(make, train, scripts.summing, steps=1, epochs=1)[0]["0.weight"])


def with_padding(create, steps):
    """Targets of 0 are padding, and 45 samples leave a short batch, a short turn and a short window."""
    accelerator, model = create(gradient_accumulation_steps=steps), mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = scripts.decaying(optimizer, 4 * accelerator.num_processes)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, DataLoader(samples(45), 3), scheduler)
    for x, y in loader:
        with accelerator.accumulate(model):
            optimizer.zero_grad()
            accelerator.backward(F.cross_entropy(model(x), y, ignore_index=0))
            optimizer.step()
            scheduler.step()
    return weights_of(accelerator, model)


@on(1, 2, 3)
def test_any_split_gives_the_run_of_one_large_batch_where_accelerate_does_not(make):
    plain = mlp()
    scheduler = scripts.decaying(optimizer := torch.optim.SGD(plain.parameters(), 0.1), 4)
    for x, y in DataLoader(samples(45), 18):
        optimizer.zero_grad()
        F.cross_entropy(plain(x), y, ignore_index=0).backward()
        optimizer.step()
        scheduler.step()
    acc = make()
    ours, theirs = on_both(make, with_padding, 6 // acc.world_size)
    assert_close(ours, plain.state_dict())
    assert (theirs["0.weight"] - plain[0].weight).abs().max() > 1e-3
    with process(acc.backend, global_batch_size=18) as create:
        assert_close(with_padding(create, 1), plain.state_dict())


def with_dropout(create, is_stretched):
    accelerator, model = create(), mlp(0.3)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = scripts.decaying(optimizer, 6 * accelerator.num_processes if is_stretched else 20)
    loader = DataLoader(samples(50), 4, shuffle=True)
    prepared = accelerator.prepare(model, optimizer, scheduler, loader)
    for _ in range(2):
        scripts.stepping_only_in_sync(accelerator, *prepared)
    return weights_of(accelerator, model)


def run_bitwise(make, is_stretched):
    with process(make().backend, bitwise=True, batches_per_update=3) as create:
        return with_dropout(create, is_stretched)


@pytest.mark.parametrize("is_stretched", [False, True])
def test_one_key_gives_the_same_bits_on_any_count_and_backend(pools, is_stretched):
    layouts = (1, "cpu"), (2, "ddp"), (2, "fsdp")
    runs = [
        pools.run(count, __name__, "run_bitwise", name, {"is_stretched": is_stretched})[0] for count, name in layouts
    ]
    for run in runs[1:]:
        assert_close(run, runs[0], 1e-7 * is_stretched)  # a stretched rate is a product of other factors


@on(2, backends=["cpu"])
def test_a_schedule_for_another_size_of_update_is_refused(make):
    with process("cpu", global_batch_size=16) as create:
        accelerator, model = create(), mlp()
        loader, optimizer = accelerator.prepare(DataLoader(samples(48), 4)), torch.optim.SGD(model.parameters())
        scheduler = scripts.decaying(optimizer, len(loader) * accelerator.num_processes)
        with pytest.raises(ConfigError, match="gradient_accumulation_steps=2"):
            scripts.accumulating(accelerator, *accelerator.prepare(model, optimizer, scheduler), loader)


def test_a_schedule_that_goes_by_batches_is_stopped_where_a_key_adds_micro_batches():
    options = {"steps": 1, "prepares_schedule": False}
    with process("cpu", global_batch_size=8) as create, pytest.raises(AccelError, match=r"scheduler to prepare\(\)"):
        train(create, scripts.accumulating, **options)
    with process("cpu", global_batch_size=8) as create:  # the message's other fix
        ours = train(create, scripts.stepping_only_in_sync, **options)
    with process() as create:
        assert_close(ours, train(create, scripts.stepping_only_in_sync, batch_size=8, **options))


@on(1, 2, backends=["cpu"])
def test_a_schedule_by_epochs_and_a_plateau_do_not_depend_on_the_count(make):
    with process("cpu") as create:
        accelerator, model = create(), mlp()
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        by_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=2)
        *prepared, loader = accelerator.prepare(model, optimizer, by_epoch, plateau, DataLoader(samples(8), 4))
        for _ in range(3):
            scripts.summing(accelerator, *prepared[:3], loader)
            prepared[2].step()
            prepared[3].step(1.0)
        assert optimizer.param_groups[0]["lr"] == 0.125


def two_models(create, is_adversarial):
    accelerator = create(gradient_accumulation_steps=1 if is_adversarial else 2)
    first, second = mlp(), nn.Linear(3, 3)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (first, second)]
    first, second = accelerator.prepare(first), accelerator.prepare(second)
    *optimizers, loader = accelerator.prepare(*optimizers, DataLoader(samples(32), 4))
    for x, y in loader:
        with accelerator.accumulate(first, second):
            for sign, stepped in [(1, optimizers[1:]), (-1, optimizers[:1])] if is_adversarial else [(1, optimizers)]:
                if is_adversarial:
                    stepped[0].zero_grad()
                accelerator.backward(sign * F.cross_entropy(second(first(x)), y))
                for optimizer in stepped:
                    optimizer.step()
                    optimizer.zero_grad()
    return weights_of(accelerator, first) | weights_of(accelerator, second)


@on(1, 2)
def test_two_optimizers_on_one_loss_and_on_two(make):
    for is_adversarial in (False, True):
        assert_close(*on_both(make, two_models, is_adversarial))


def folds(create):
    accelerator, found = create(), {}
    loader = accelerator.prepare(DataLoader(samples(16), 4))
    for fold in range(3):
        model = mlp(seed=fold)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        scripts.summing(accelerator, model, optimizer, None, loader)
        accelerator.free_memory()  # with which a script may go on
        scripts.summing(accelerator, model, optimizer, None, loader)
        found[fold] = weights_of(accelerator, model)["0.weight"]
        if fold:
            model, optimizer = accelerator.free_memory(model, optimizer)
    return found


@on(2, backends=SOME)
def test_free_memory_between_folds(make):
    assert_close(*on_both(make, folds))


@on(1, 2, backends=["cpu"])
def test_an_update_that_is_not_finite_holds_the_schedule_back(make):
    with process("cpu") as create:
        accelerator, model = create(), mlp()
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scripts.decaying(optimizer, 10))
        for factor in (1, torch.nan, 1):
            accelerator.backward(model(torch.ones(6)).mean() * factor)
            optimizer.step()
            scheduler.step()
            assert accelerator.optimizer_step_was_skipped == (factor != 1)
        assert scheduler.scheduler.last_epoch == 2 * accelerator.num_processes


def collectives(create):
    accelerator, model = create(), mlp()
    rank = accelerator.process_index
    model, loader = accelerator.prepare(model, DataLoader(TensorDataset(torch.arange(11)), 4))
    ragged = {"ids": torch.ones(2, rank + 1, dtype=torch.long)}
    with accelerator.split_between_processes([1, 2, 3]) as own, accelerator.main_process_first():
        found = {"own": own}
    found["gather"] = accelerator.gather([torch.tensor(rank), (torch.full((2, 2), rank),)])
    found["sum"] = accelerator.reduce(torch.tensor(rank + 1.0))
    found["mean"] = accelerator.reduce({"a": torch.tensor([rank + 1.0])}, "mean")
    found["padded"] = [accelerator.pad_across_processes(ragged, 1, 7, pad_first) for pad_first in (False, True)]
    found["rows"] = [accelerator.gather_for_metrics({"x": x}) for (x,) in loader]
    found["counts"] = [len(accelerator.gather_for_metrics(torch.ones(4))) for _ in loader]
    found["objects"] = [accelerator.gather_for_metrics(x.tolist(), use_gather_object=True) for (x,) in loader]
    found["ends"] = [accelerator.gradient_state.end_of_dataloader for _ in loader]
    found["utility"] = utils.gather_object([rank]), accelerate.PartialState().num_processes
    if rank == accelerator.num_processes - 1:
        accelerator.set_trigger()
    found["triggers"] = accelerator.check_trigger(), accelerator.check_trigger()
    names = "is_main_process is_local_main_process is_last_process local_process_index use_distributed"
    found["names"] = [getattr(accelerator, name) for name in names.split()], len(loader), loader.total_batch_size
    text = accelerator.distributed_type, accelerator.device.type, accelerator.mixed_precision, [*model.state_dict()]
    return found, text, hasattr(model, "module")


@on(1, 2, 3, backends=["cpu"])
def test_collectives_and_facts_are_accelerates(make):
    ours, theirs = on_both(make, collectives)
    torch.testing.assert_close(ours[0], theirs[0])
    assert ours[1:] == theirs[1:]


@on(2, backends=["cpu"])
def test_with_uneven_batches_an_evaluation_has_no_repeats(make):
    with process("cpu") as create:
        accelerator = create(dataloader_config=utils.DataLoaderConfiguration(even_batches=False))
        seen = [x.tolist() for x in accelerator.prepare(DataLoader(torch.arange(5), 2))]
        assert seen == [[[0, 1], [4]], [[2, 3]]][accelerator.process_index]


@pytest.mark.parametrize(
    ("options", "variables", "name"),
    [
        ({"deepspeed_plugin": object()}, {}, "deepspeed_plugin"),
        ({}, {"ACCELERATE_USE_MEGATRON_LM": "true"}, "ACCELERATE_USE_MEGATRON_LM"),
        ({"mixed_precision": "fp8"}, {}, "fp8"),
        (
            {
                "kwargs_handlers": [
                    utils.DistributedDataParallelKwargs(comm_hook=utils.DDPCommunicationHookType.POWER_SGD)
                ]
            },
            {},
            "power_sgd",
        ),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(monkeypatch, options, variables, name):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    with process("cpu") as create, pytest.raises(ConfigError, match=f"cannot do .*{name}"):
        create(**options)


def test_it_follows_what_accelerate_launch_exports_and_accels_variables_win(monkeypatch):
    exported = {
        "MIXED_PRECISION": "bf16",
        "GRADIENT_ACCUMULATION_STEPS": "3",
        "USE_FSDP": "true",
        "DYNAMO_BACKEND": "EAGER",
    }
    for name, value in exported.items():
        monkeypatch.setenv(f"ACCELERATE_{name}", value)
    with process("auto") as create:
        del os.environ["ACCEL_BACKEND"]  # `process` restores it
        acc = create().accel
        assert (acc.backend, acc.precision, acc.accumulation_steps) == ("fsdp", "bf16", 3)
        assert acc.config.compile["backend"] == "eager"
    with process("ddp", precision="fp16", accumulation_steps=5) as create:
        accelerator = create(mixed_precision="no")
        assert (accelerator.accel.backend, accelerator.mixed_precision) == ("ddp", "fp16")
        assert accelerator.accel.accumulation_steps == 5


def test_accelerates_trackers_and_accels_get_the_metrics(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with process("cpu", trackers={"jsonl": str(tmp_path / "rows.jsonl")}) as create:
        accelerator = create(log_with="tensorboard", project_dir=tmp_path)
        accelerator.init_trackers("run", {"lr": 0.1})
        accelerator.log({"loss": 0.5}, step=3)
        assert hasattr(accelerator.get_tracker("tensorboard", unwrap=True), "add_images")
        accelerator.end_training()
    [event] = EventAccumulator(str(tmp_path / "run")).Reload().Scalars("loss")
    assert (event.step, event.value) == (3, 0.5)
    assert '"loss": 0.5' in (tmp_path / "rows.jsonl").read_text()


def test_accels_own_class_names_its_counterpart_and_the_import():
    import accel

    with accel.get_accelerator("cpu") as acc:
        for name, counterpart in {"prepare": "set_up", "is_main_process": "acc.is_main"}.items():
            with pytest.raises(AccelError, match=f"{counterpart}.*from accel.accelerate import Accelerator"):
                getattr(acc, name)
            assert not hasattr(acc, name)
        with pytest.raises(AttributeError, match="no attribute 'prepared'"):
            _ = acc.prepared
    with pytest.raises(ConfigError, match=r"key trackers.*from accel.accelerate import"):
        accel.get_accelerator(log_with="wandb")
    with pytest.raises(AccelError, match=r"get_accelerator.*from accel.accelerate import"):
        accel.Accelerator(mixed_precision="bf16")


def in_phases(create):
    """Accumulates, then with a new optimizer and a schedule, and then steps on each batch."""
    accelerator = create(gradient_accumulation_steps=2)
    model, loader = accelerator.prepare(mlp(), DataLoader(samples(32), 4))
    for _ in range(2):
        optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), 0.1))
        scheduler = accelerator.prepare(scripts.decaying(optimizer.optimizer, 8 * accelerator.num_processes))
        scripts.accumulating(accelerator, model, optimizer, scheduler, loader)
    for x, y in loader:
        accelerator.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(accelerator, model)


def reductions(create):
    accelerator, gathered = create(), []
    for rows in accelerator.prepare(DataLoader(range(5), 2)):
        gathered += [int(row) for row in accelerator.gather_for_metrics(numpy.array(rows.tolist()))]
    own = torch.tensor(accelerator.process_index + 1.0)
    return gathered, [accelerator.reduce(own, kind, scale=2).item() for kind in ("sum", "mean", "max")]


@on(2, backends=["cpu"])
def test_phases_of_training_and_rarer_collectives_are_accelerates(make):
    assert_close(*on_both(make, in_phases))
    assert on_both(make, reductions) == (([0, 1, 2, 3, 4], [3, 1.5, 2]),) * 2


def test_a_gan_under_accumulation_is_stopped():
    with process("cpu") as create:
        accelerator, maker, judge = create(gradient_accumulation_steps=2), nn.Linear(2, 2), nn.Linear(2, 1)
        optimizers = [torch.optim.SGD(model.parameters()) for model in (judge, maker)]
        *optimizers, loader = accelerator.prepare(maker, judge, *optimizers, DataLoader(torch.ones(4, 2)))[2:]
        with pytest.raises(AccelError, match="as a GAN's does"):  # noqa: PT012
            for x in loader:
                with accelerator.accumulate(maker, judge):
                    for optimizer, made in zip(optimizers, (x, maker(x)), strict=True):
                        accelerator.backward(judge(made).sum())
                        optimizer.step()
                        optimizer.zero_grad()
