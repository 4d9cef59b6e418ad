"""save_state and load_state, under each way in which scripts find their place again."""

import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from accelerate import utils
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from accel import AccelError, ConfigError
from tests.accelerate import scripts
from tests.accelerate.scripts import process, resumable, weights_of
from tests.accelerate.test_training import assert_close
from tests.support.pool import on
from tests.support.toys import mlp, samples

WAYS = ["method", "function", "continue", "through all epochs", "not at all"]


def run(backend, *args, **options):
    with process(backend) as create:
        return resumable(create, *args, **options)


@on(1, 2, backends=["cpu", "ddp", "fsdp"])
def test_a_resume_is_exact_and_skips_once(make, tmp_path):
    acc = make()
    per_epoch = 8 // acc.world_size
    for on_main in [False] if acc.is_sharded else [acc.backend == "cpu"]:
        unbroken = run(acc.backend, tmp_path, way="method", on_main=on_main)
        for update in (1, per_epoch, per_epoch + 3):
            run(acc.backend, tmp_path, way="method", stop_at=update, on_main=on_main)
            for way in WAYS if acc.backend == "cpu" else WAYS[:1]:
                assert_close(run(acc.backend, tmp_path, way=way, resume_at=update, on_main=on_main), unbroken, 0)


@on(2, backends=["cpu"])
def test_so_is_that_of_a_script_with_a_plain_backward(make, tmp_path):
    make()
    with scripts.plain_backward():
        unbroken = run("cpu", tmp_path, way="method", steps=1)
        run("cpu", tmp_path, way="method", steps=1, stop_at=1)
        for way in ("method", "continue", "not at all"):
            assert_close(run("cpu", tmp_path, way=way, steps=1, resume_at=1), unbroken, 0)


def run_in_pool(make, folder, **options):
    return run(make().backend, folder, way="method", is_random=False, on_main=False, **options)


def test_a_resume_on_another_count_winds_a_stretched_schedule_to_the_same_update(pools, tmp_path):
    def job(count, backend, **options):
        return pools.run(count, __name__, "run_in_pool", backend, {"folder": tmp_path} | options)[0]

    unbroken = job(2, "fsdp", steps=1)
    job(2, "fsdp", steps=1, stop_at=5)
    assert_close(job(1, "cpu", steps=2, resume_at=5), unbroken)
    with pytest.raises(ConfigError, match="gradient_accumulation_steps=2"):
        run("cpu", tmp_path, way="method", is_random=False, steps=1, resume_at=5)


@on(1, 2)
def test_a_run_moves_over_from_accelerate_half_way(make, tmp_path):
    backend, options = make().backend, {"is_random": False, "count": 48, "on_main": False}
    unbroken = run(None, tmp_path, way="method", **options)
    run(None, tmp_path, way="method", stop_at=3, **options)
    for way in ("method", "continue"):
        assert_close(run(backend, tmp_path, way=way, resume_at=3, **options), unbroken)


def test_the_loss_scale_moves_over_too_and_is_saved_as_a_grad_scalers(tmp_path):
    run(None, tmp_path, way="method", stop_at=1)
    saved = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=3).state_dict() | {"_growth_tracker": 2}
    torch.save(saved, tmp_path / "checkpoint-1" / "scaler.pt")  # as Accelerate does on a GPU
    with process("cpu", precision="fp16", loss_scale_growth_interval=3) as create:
        accelerator, model = create(), mlp(0.3).append(torch.nn.BatchNorm1d(3))
        with pytest.raises(AccelError, match="Prepare the model and its optimizer first"):
            accelerator.scaler.get_scale()
        optimizer = torch.optim.AdamW(model.parameters())
        model, optimizer, _ = accelerator.prepare(model, optimizer, scripts.decaying(optimizer, 10))
        accelerator.register_for_checkpointing(scripts.Average())
        accelerator.load_state(tmp_path / "checkpoint-1")
        scaler = accelerator.scaler
        assert scaler.state_dict() == saved
        x, y = next(iter(DataLoader(samples(4), 4)))
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 16
        with pytest.raises(AccelError, match="no loss scale's state"):
            scaler.load_state_dict({})
        assert pickle.loads(pickle.dumps(accelerator)).scaler is None


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("file", ["custom_checkpoint_0.pkl", "optimizer.bin", "random_states_0.pkl"])
def test_no_code_runs_from_accelerates_folder(tmp_path, file):
    run(None, tmp_path, way="method", stop_at=1)
    torch.save(Payload(str(tmp_path / "ran")), tmp_path / "checkpoint-1" / file)
    with pytest.raises(AccelError, match=f"{file} is damaged, or holds objects"):
        run("cpu", tmp_path, way="method", resume_at=1)
    assert not (tmp_path / "ran").exists()


def prepared(accelerator, seed=0):
    model = mlp(seed=seed)
    return accelerator.prepare(model, torch.optim.AdamW(model.parameters()), DataLoader(samples(16), 4))


@on(1, 2, backends=["cpu"])
def test_hooks_write_and_read_their_own_files(make, tmp_path):
    def save(models, weights, folder):
        if accelerator.is_main_process:
            torch.save(weights.pop()["0.bias"], Path(folder, "bias.pt"))

    with process("cpu") as create:
        model, optimizer, loader = prepared(accelerator := create())
        scripts.summing(accelerator, model, optimizer, None, loader)
        accelerator.save_state(tmp_path / "plain")
        handle = accelerator.register_save_state_pre_hook(save)
        accelerator.save_state(tmp_path / "hooked")
        handle.remove()
        wanted = weights_of(accelerator, model)
    assert_close(load_file(tmp_path / "plain" / "model.safetensors"), wanted, 0)
    assert not (tmp_path / "hooked" / "model.safetensors").exists()
    with process("cpu") as create:
        model, read = prepared(accelerator := create(), seed=1)[0], []
        accelerator.register_load_state_pre_hook(
            lambda models, folder: read.append((models.pop(), torch.load(Path(folder, "bias.pt"))))
        )
        accelerator.load_state(tmp_path / "hooked")
        assert read[0][0] is accelerator.unwrap_model(model)
        assert torch.equal(read[0][1], wanted["0.bias"])
        assert_close(weights_of(accelerator, model), wanted, 0)


@on(2, backends=["cpu"])
def test_automatic_names_go_on_after_a_resume_and_keep_the_limit(make, tmp_path):
    for resumes in (False, True):
        with process("cpu") as create:
            project = utils.ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=2)
            model, optimizer, loader = prepared(accelerator := create(project_config=project))
            if resumes:
                (tmp_path / "checkpoints" / "checkpoint_3").mkdir(exist_ok=True)  # as a save that was cut short leaves
                accelerator.load_state()
                assert optimizer.state_dict()["state"][0]["step"] == 6
            for _ in range(3):
                scripts.summing(accelerator, model, optimizer, None, loader)
                accelerator.save_state()
            accelerator.wait_for_everyone()
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["checkpoint_4", "checkpoint_5"]


def test_a_folder_with_no_checkpoint_is_an_error_and_no_fresh_start(tmp_path):
    with process("cpu") as create, pytest.raises(ValueError, match="no folder that save_state"):
        create().load_state(tmp_path)


@on(2, backends=["cpu"])
def test_a_script_that_accumulates_by_hand_resumes_with_no_warning(make, tmp_path):
    found = []
    for resumes in (False, True):
        with process("cpu") as create:
            model, optimizer, loader = prepared(accelerator := create(gradient_accumulation_steps=2))
            scheduler = accelerator.prepare(scripts.decaying(optimizer, 4))
            if resumes:
                accelerator.load_state(tmp_path)
            else:
                scripts.by_hand(accelerator, model, optimizer, scheduler, loader)
                accelerator.save_state(tmp_path)
            scripts.by_hand(accelerator, model, optimizer, scheduler, loader)
            found.append(weights_of(accelerator, model))
    assert_close(*found, 0)


def test_fetching_ahead_after_a_resume_with_no_skip_is_stopped(tmp_path):
    with process("cpu") as create:
        model, optimizer, loader = prepared(accelerator := create(gradient_accumulation_steps=2))
        batches = iter(loader)
        for x, y in [next(batches), next(batches)]:
            accelerator.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        accelerator.save_state(tmp_path)
    with process("cpu") as create:
        model, optimizer, loader = prepared(accelerator := create(gradient_accumulation_steps=2))
        accelerator.load_state(tmp_path)
        with pytest.raises(AccelError, match="skip_first_batches"):
            scripts.fetching_ahead(accelerator, model, optimizer, None, loader)


@on(2, backends=["cpu"])
def test_a_loader_keeps_its_place_by_hand_and_a_pickled_accelerator_knows_its_job(make):
    with process("cpu") as create:
        loader, rest = (accelerator := create()).prepare(DataLoader(range(16), 2, shuffle=True)), []
        for number, batch in enumerate(loader):
            assert accelerator.gradient_state.active_dataloader is loader
            assert loader.end_of_dataloader == (number == 3)
            if number == 1:
                state = loader.state_dict()
            rest += batch.tolist() if number > 1 else []
        loader.load_state_dict(state)
        assert torch.cat([*loader]).tolist() == rest
        duplicate = pickle.loads(pickle.dumps(accelerator))
        assert (duplicate.process_index, duplicate.num_processes) == (accelerator.process_index, 2)


@pytest.mark.parametrize("done", [2, 4])
@on(1, 2, backends=["cpu"])
def test_a_loop_that_only_reads_after_a_load_gets_every_batch_and_keeps_the_place(make, tmp_path, done):
    def start(accelerator):
        model, rows = torch.nn.Linear(1, 1), torch.arange(4.0 * accelerator.num_processes)[:, None]
        return accelerator.prepare(model, torch.optim.SGD(model.parameters()), DataLoader(rows))

    def train(save_at=None):
        for number, x in enumerate(loader, 1):
            accelerator.backward(model(x).sum())
            optimizer.step()
            if number == save_at:
                accelerator.save_state(tmp_path)
            yield x.item()

    with process("cpu") as create:
        model, optimizer, loader = start(accelerator := create())
        epoch = [*train(done)]
    with process("cpu") as create:
        model, optimizer, loader = start(accelerator := create())
        accelerator.load_state(tmp_path)
        with torch.no_grad():
            assert [x.item() for x in loader] == epoch
        if done == len(epoch):
            assert [x.item() for x in loader] == epoch
        assert [*train()] == epoch[done % len(epoch) :]
        accelerator.save_state(tmp_path / "later")
    with process("cpu") as create:
        model, optimizer, loader = start(accelerator := create())
        accelerator.load_state(tmp_path / "later")
        accelerator.load_state(tmp_path)
        if done < len(epoch):
            with pytest.raises(AccelError, match="uses batches without training"):
                [x.item() for x in loader]
    with process("cpu") as create:
        model = (accelerator := create()).prepare(torch.nn.Linear(1, 1))
        accelerator.load_state(tmp_path)
        assert_close(weights_of(accelerator, model), load_file(tmp_path / "model.safetensors"), 0)
