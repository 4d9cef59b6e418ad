"""Scripts in the ways that people write them for Accelerate. Each takes the class, so that both can run it."""

import contextlib
import math
import os
import random
import warnings
from unittest import mock

import accelerate
import torch
import torch.nn.functional as F
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.utils.data import DataLoader

import accel.accelerate
from tests.support.toys import mlp, samples


@contextlib.contextmanager
def process(backend=None, **keys):
    """Gives what makes an accelerator as in a new process: accel's on `backend`, or with none, Accelerate's own."""
    made = []

    def create(*args, **options):
        made.append((accel.accelerate if backend else accelerate).Accelerator(*args, **{"cpu": True} | options))
        return made[-1]

    variables = {
        f"ACCEL_{key.upper()}": str(value) for key, value in ({"backend": backend or "", "timeout": 60} | keys).items()
    }
    with mock.patch.dict(os.environ, variables | {"OMP_NUM_THREADS": "1"}), warnings.catch_warnings():
        warnings.filterwarnings("error", module="tests")
        warnings.filterwarnings("ignore", "Detected call of")  # a schedule that steps with each micro-batch
        try:
            yield create
        finally:
            for accelerator in reversed(made) if backend else ():
                accelerator.accel.close()
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


@contextlib.contextmanager
def plain_backward():
    """Inside the block, the scripts call loss.backward() in place of the accelerator's."""
    with contextlib.ExitStack() as stack:
        for kind in (accelerate.Accelerator, accel.accelerate.Accelerator):
            stack.enter_context(mock.patch.object(kind, "backward", lambda _, loss: loss.backward()))
        yield


def decaying(optimizer, length):
    return torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, length)


def weights_of(accelerator, model):
    plain = accelerator.unwrap_model(model)
    return accelerator.accel.state_dict(plain) if hasattr(accelerator, "accel") else plain.state_dict()


def accumulating(accelerator, model, optimizer, scheduler, loader):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()


def stepping_only_in_sync(accelerator, model, optimizer, scheduler, loader):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
        if accelerator.sync_gradients:
            accelerator.clip_grad_value_(model.parameters(), 0.05)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad(set_to_none=False)


def by_hand(accelerator, model, optimizer, scheduler, loader):
    for step, (x, y) in enumerate(loader, 1):
        is_last = step % accelerator.gradient_accumulation_steps == 0
        with contextlib.nullcontext() if is_last else accelerator.no_sync(model):
            accelerator.backward(F.cross_entropy(model(x), y))
        if is_last:
            optimizer.step()
            scheduler.step()
            model.zero_grad()


def summing(accelerator, model, optimizer, scheduler, loader):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y, reduction="sum") * 0.3)
            optimizer.step()
            optimizer.zero_grad()


def fetching_ahead(accelerator, model, optimizer, scheduler, loader):
    """As transformers' Trainer does, to divide by the whole update's targets."""
    batches, steps = iter(loader), accelerator.gradient_accumulation_steps
    for _ in range(len(loader) // steps):
        window = [next(batches) for _ in range(steps)]
        targets = accelerator.gather(sum((y != 0).sum() for _, y in window)).sum().item()
        for x, y in window:
            loss = F.cross_entropy(model(x), y, ignore_index=0, reduction="sum") / targets
            accelerator.backward(loss * steps * accelerator.num_processes)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def evaluating_in_the_loop(accelerator, model, optimizer, scheduler, loader):
    val_loader = accelerator.prepare(DataLoader(samples(13), 3))
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        assert len(torch.cat([accelerator.gather_for_metrics(model(x).detach()) for x, _ in val_loader])) == 13


def cycling(accelerator, model, optimizer, scheduler, loader):
    """As lucidrains' trainers do."""

    def cycle():
        while True:
            yield from loader

    batches = cycle()
    for _ in range(5):
        for _ in range(accelerator.gradient_accumulation_steps):
            x, y = next(batches)
            with accelerator.autocast():
                loss = F.cross_entropy(model(x), y)
            accelerator.backward(loss)
        accelerator.wait_for_everyone()
        accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()


LOOPS = [accumulating, stepping_only_in_sync, by_hand, summing, fetching_ahead, evaluating_in_the_loop, cycling]


def train(create, loop, *, count=48, steps=2, epochs=2, batch_size=4, prepares_schedule=True, **options):
    accelerator, model = create(gradient_accumulation_steps=steps, **options), mlp()
    optimizer = (
        torch.optim.AdamW(model.parameters(), 0.01)
        if loop is accumulating
        else torch.optim.SGD(model.parameters(), 0.1, 0.9)
    )
    scheduler = decaying(optimizer, 7 * accelerator.num_processes)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(samples(count), batch_size))
    scheduler = accelerator.prepare(scheduler) if prepares_schedule else scheduler
    for _ in range(epochs):
        loop(accelerator, model, optimizer, scheduler, loader)
    accelerator.end_training() if hasattr(accelerator, "accel") else None  # Accelerate's would end the pool's group
    return weights_of(accelerator, model)


class Average:
    """A moving average of the outputs, as an object that a script registers."""

    value = 0.0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def resumable(create, folder, *, way, stop_at=None, resume_at=None, steps=2, count=45, is_random=True, on_main=True):
    """Three epochs with a place that the script works out from the update's number. `way` is how it gets there."""
    accelerator = create(gradient_accumulation_steps=steps)
    model, average = mlp(0.3 * is_random), Average()
    model.append(nn.BatchNorm1d(3) if is_random else nn.Identity())
    accelerate.utils.set_seed(0, device_specific=not on_main)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    loaders = DataLoader(samples(10), 4), DataLoader(samples(count), 3, shuffle=is_random)
    scheduler = decaying(optimizer, 10 * accelerator.num_processes)
    val_loader, loader, model, optimizer, scheduler = accelerator.prepare(*loaders, model, optimizer, scheduler)
    accelerator.register_for_checkpointing(average)
    per_epoch, updates = math.ceil(len(loader) / steps), resume_at or 0
    first_epoch, skip = updates // per_epoch, updates % per_epoch * steps
    if resume_at:
        accelerator.load_state(f"{folder}/checkpoint-{resume_at}")
    for epoch in range(0 if way == "through all epochs" else first_epoch, 3):
        batches, own_skip = loader, skip if epoch == first_epoch else len(loader) * (epoch < first_epoch)
        if own_skip and way in ("method", "function"):
            batches = (accelerator if way == "method" else accelerate).skip_first_batches(loader, own_skip)
        for step, (x, y) in enumerate(batches):
            if way in ("continue", "through all epochs") and step < own_skip:
                continue
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(x + is_random * random.random()), y))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                updates, average.value = updates + 1, 0.9 * average.value + scheduler.get_last_lr()[0]
                if updates == stop_at:
                    if accelerator.is_main_process or not on_main:
                        accelerator.save_state(f"{folder}/checkpoint-{updates}")
                    accelerator.wait_for_everyone()
                    return None
        model.eval()
        for number, (x, _) in enumerate(val_loader):
            accelerator.gather_for_metrics(model(x).detach())
            if number == 0:
                break
        model.train()
    return weights_of(accelerator, model) | {"average": torch.tensor(average.value), "updates": torch.tensor(updates)}
