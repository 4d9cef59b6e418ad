"""One update of AdamW at its defaults, clipped at 1, as each library's users would write it."""

import functools
import importlib.util
import itertools
import tempfile
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW
from workloads import loss_of

import accel
from accel.model.blocks import find_blocks

Update = Callable[[list[tuple[Tensor, Tensor]]], None]  # takes a window's micro-batches


@dataclass(frozen=True)
class Job:
    backend: str
    device: torch.device
    processes: int
    accumulation_steps: int = 1
    precision: str = "fp32"
    compile: bool = False
    opt_level: str | None = None

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def compiled(self, model: nn.Module) -> nn.Module:
        return torch.compile(model) if self.compile else model


Builder = Callable[[nn.Module, Job], Update]


def with_accel(model: nn.Module, job: Job, has_loader: bool = False, **config: object) -> Update:
    settings = {"accumulation_steps": job.accumulation_steps, "precision": job.precision, "compile": job.compile}
    if job.opt_level:
        settings = {"opt_level": job.opt_level}
    acc = accel.get_accelerator({"backend": job.backend, "clip_grad_norm": 1, **settings, **config})
    acc.set_up(model, AdamW(model.parameters()))
    turns = iter(acc.set_up_loader(range(10**9))) if has_loader else itertools.repeat(None)

    def update(window):
        for (x, y), _ in zip(window, turns, strict=False):
            acc.backward_step(loss_of(model(x), y))
            acc.optimizer_step()

    return update


def with_unchanged_loop(model: nn.Module, job: Job) -> Update:
    """The lines of the plain loop, with its own backward and clipping."""
    settings = {"accumulation_steps": job.accumulation_steps, "precision": job.precision, "compile": job.compile}
    acc = accel.get_accelerator(job.backend, **({"opt_level": job.opt_level} if job.opt_level else settings))
    _, optimizer, _ = acc.set_up(model, AdamW(model.parameters()))
    parameters = list(model.parameters())

    def update(window):
        for x, y in window:
            loss_of(model(x), y).backward()
            nn.utils.clip_grad_norm_(parameters, 1)
            optimizer.step()
            optimizer.zero_grad()

    return update


def with_accel_over_gloo(model: nn.Module, job: Job) -> Update:
    """As between hosts: here, because shared memory is said to be short."""
    with mock.patch("os.posix_fallocate", side_effect=OSError):
        return with_accel(model, job)


def with_accel_bitwise(model: nn.Module, job: Job) -> Update:
    """torch's deterministic kernels are on only for its own turns, or the others would pay for them too."""
    batches, threads = job.accumulation_steps * job.processes, torch.get_num_threads()
    exact = with_accel(model, job, has_loader=True, bitwise=True, batches_per_update=batches, threads=threads)
    torch.use_deterministic_algorithms(False)

    def update(window):
        torch.use_deterministic_algorithms(True)
        exact(window)
        torch.use_deterministic_algorithms(False)

    return update


def with_accel_recording(model: nn.Module, job: Job) -> Update:
    folder = tempfile.TemporaryDirectory()
    update = with_accel(model, job, has_loader=True, record=f"{folder.name}/run.record")
    update.folder = folder  # which is removed with it
    return update


def with_accelerate(model: nn.Module, job: Job, module: str = "accelerate") -> Update:
    precision = "no" if job.precision == "fp32" else job.precision
    library = importlib.import_module(module).Accelerator(
        cpu=job.device.type == "cpu",
        mixed_precision=precision,
        gradient_accumulation_steps=job.accumulation_steps,
        dynamo_backend="inductor" if job.compile else "no",
    )
    model, optimizer = library.prepare(model, AdamW(model.parameters()))

    def update(window):
        for x, y in window:
            with library.accumulate(model):
                library.backward(loss_of(model(x), y))
                if library.sync_gradients:
                    library.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()

    return update


def with_accelerates_script(model: nn.Module, job: Job) -> Update:
    with mock.patch.dict("os.environ", ACCEL_BACKEND=job.backend):
        return with_accelerate(model, job, "accel.accelerate")


def with_fabric(model: nn.Module, job: Job) -> Update:
    from lightning_fabric import Fabric

    precision = {"fp32": "32-true", "bf16": "bf16-mixed"}[job.precision]
    strategy = "ddp" if job.processes > 1 else "auto"
    fabric = Fabric(accelerator=job.device.type, devices=job.processes, strategy=strategy, precision=precision)
    fabric.launch()
    model, optimizer = fabric.setup(job.compiled(model), AdamW(model.parameters()))

    def update(window):
        for number, (x, y) in enumerate(window, 1):
            with fabric.no_backward_sync(model, enabled=number < len(window)):
                fabric.backward(loss_of(model(x), y) / len(window))
        fabric.clip_gradients(model, optimizer, max_norm=1)
        optimizer.step()
        optimizer.zero_grad()

    return update


def by_hand(model: nn.Module, job: Job, tuned: bool) -> Update:
    parameters = list(model.to(job.device).parameters())
    optimizer = AdamW(parameters, fused=tuned or None)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=tuned) if job.processes > 1 else model
    run = job.compiled(wrapped)

    def update(window):
        for number, (x, y) in enumerate(window, 1):
            with wrapped.no_sync() if job.processes > 1 and number < len(window) else nullcontext():
                with job.autocast():
                    logits = run(x)
                (loss_of(logits, y) / len(window)).backward()
        nn.utils.clip_grad_norm_(parameters, 1, foreach=tuned or None)
        optimizer.step()
        optimizer.zero_grad()

    return update


def by_hand_sharded(model: nn.Module, job: Job) -> Update:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # no output is changed in place here
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if job.precision == "bf16" else MixedPrecisionPolicy()
    mesh = init_device_mesh(job.device.type, (job.processes,))
    for block in find_blocks(model.to(job.device)):
        if job.compile:
            block.compile()
        fully_shard(block, mesh=mesh, mp_policy=policy)
    parameters = list(fully_shard(model, mesh=mesh, mp_policy=policy).parameters())
    optimizer = AdamW(parameters, fused=True)

    def update(window):
        for x, y in window:
            with job.autocast():
                logits = model(x)
            (loss_of(logits, y) / len(window)).backward()
        nn.utils.clip_grad_norm_(parameters, 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return update


def by_hand_on_xla(model: nn.Module, job: Job) -> Update:
    import torch_xla
    import torch_xla.core.xla_model as xm

    parameters = list(model.to(job.device).parameters())
    optimizer = AdamW(parameters)

    def update(window):
        for number, (x, y) in enumerate(window, 1):
            with job.autocast():
                logits = model(x)
            (loss_of(logits, y) / len(window)).backward()
            if number == len(window):
                xm.all_reduce(xm.REDUCE_SUM, [param.grad for param in parameters], scale=1 / job.processes)
                nn.utils.clip_grad_norm_(parameters, 1)
                optimizer.step()
                optimizer.zero_grad()
            torch_xla.sync()

    return update


def by_hand_on_apex(model: nn.Module, job: Job) -> Update:
    from apex import amp, parallel

    optimizer = AdamW(model.to(job.device).parameters(), fused=True)
    model, optimizer = amp.initialize(model, optimizer, opt_level=job.opt_level or "O0", verbosity=0)
    wrapped = parallel.DistributedDataParallel(model, delay_allreduce=True) if job.processes > 1 else model
    run = job.compiled(wrapped)

    def update(window):
        for number, (x, y) in enumerate(window, 1):
            if job.processes > 1:
                wrapped.enable_allreduce() if number == len(window) else wrapped.disable_allreduce()
            with job.autocast():
                logits = run(x)
            loss = loss_of(logits, y) / len(window)
            with amp.scale_loss(loss, optimizer, delay_unscale=number < len(window)) as scaled:
                scaled.backward()
        nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return update


def with_own_amp(build: Builder) -> Builder:
    """amp keeps one state for the whole process, so each contender's is put in for its turn."""
    from apex import amp

    shared, own = vars(amp._amp_state), dict(_untouched_amp_state())

    def in_turn(action: Callable, *arguments: object) -> Update:
        shared.update(own)
        result = action(*arguments)
        own.update(shared)
        return result

    return lambda model, job: functools.partial(in_turn, in_turn(build, model, job))


@functools.cache
def _untouched_amp_state() -> dict:
    return dict(vars(importlib.import_module("apex.amp")._amp_state))


def floor(model: nn.Module, job: Job) -> Update:
    """Forward and backward alone: no reduction, and no step."""
    run = job.compiled(model.to(job.device))

    def update(window):
        for x, y in window:
            with job.autocast():
                logits = run(x)
            loss_of(logits, y).backward()
            if job.backend == "xla":
                importlib.import_module("torch_xla").sync()
        model.zero_grad()

    return update


def contenders_for(job: Job, *, exact: bool = False) -> dict[str, Builder]:
    """With `exact`, accel's keys for exact runs take the place of its other variations, and of the rivals."""
    usual = _usual_contenders(job)
    if not exact or job.backend not in ("cpu", "ddp", "fsdp"):
        return usual
    keys: dict[str, Builder] = {"accel, record": with_accel_recording}
    if not job.compile:
        keys["accel, bitwise"] = with_accel_bitwise
    if job.backend != "fsdp" and job.processes > 1:
        keys["accel, shard_optimizer"] = functools.partial(with_accel, shard_optimizer=True)
    return {"accel": with_accel} | keys | {"hand-tuned": usual["hand-tuned"]}


def _usual_contenders(job: Job) -> dict[str, Builder]:
    found: dict[str, Builder] = {"accel": with_accel, "accel, unchanged loop": with_unchanged_loop}
    if job.backend == "xla":
        unchecked = functools.partial(with_accel, on_nonfinite="ignore")  # as the hand-written loop is
        return found | {"accel, no skipping": unchecked, "hand-tuned": by_hand_on_xla, "floor": floor}
    if job.backend == "apex" and importlib.util.find_spec("apex.amp"):
        on_amp = found | {"hand-tuned": by_hand_on_apex}
        return {label: with_own_amp(build) for label, build in on_amp.items()} | {"floor": floor}
    strict = functools.partial(with_accel, find_unused_parameters=False)
    if job.backend == "fsdp" and job.processes > 1:
        on_ddp = functools.partial(with_accel, backend="ddp")
        return found | {"accel, no unused": strict, "accel on ddp": on_ddp, "hand-tuned": by_hand_sharded}
    if job.processes > 1 and job.backend == "cpu":
        found["accel over gloo"] = with_accel_over_gloo
    elif job.processes > 1:
        found["accel, no unused"] = strict
    if all(map(importlib.util.find_spec, ("accelerate", "lightning_fabric"))):
        found |= {"Accelerate": with_accelerate, "Fabric": with_fabric, "accel.accelerate": with_accelerates_script}
    return found | {
        "plain": functools.partial(by_hand, tuned=False),
        "hand-tuned": functools.partial(by_hand, tuned=True),
        "floor": floor,
    }
