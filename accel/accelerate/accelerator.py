"""Accelerate's `Accelerator`, with each method that trains, communicates or saves handed to accel."""

import functools
import inspect
import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate import utils
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from accel import accelerator, get_accelerator
from accel.accelerate import folders, metrics, settings
from accel.accelerate.loader import PreparedLoader, replace_accelerates_skip, skip_first_batches, split
from accel.accelerate.prepared import PreparedModel, PreparedOptimizer, PreparedScheduler
from accel.accelerate.scaler import Scaler
from accel.accelerate.training import Training
from accel.errors import AccelError

_SIGNATURE = inspect.signature(accelerate.Accelerator)
_SAVED_ANYWAY = PreparedLoader, PreparedModel, PreparedOptimizer, PreparedScheduler


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Takes the arguments of Accelerate's class, and has its methods, with their documented meanings."""

    @functools.wraps(accelerate.Accelerator.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = dict(_SIGNATURE.bind(*args, **kwargs).arguments)
        open_accel = functools.partial(get_accelerator, settings.translate(given))
        acc = open_accel()
        half = acc.precision[:4]
        given |= {"cpu": acc.device.type == "cpu", "mixed_precision": "no" if half == "fp32" else half}
        with utils.patch_environment(accelerate_use_fsdp="false", accelerate_use_cpu=str(given["cpu"])):
            super().__init__(**given | {"fsdp_plugin": None})
        settings.publish(acc)
        replace_accelerates_skip()
        self._training = Training(acc, open_accel)
        self.scaler, self.sync_gradients = Scaler(self._training) if half == "fp16" else None, True
        self._training.set_steps(self.gradient_state.num_steps)
        self._training.parts_of_batch = self._count_processes() if self.split_batches else 1
        self._wrapped: dict[nn.Module, nn.Module] = {}
        self._objects: list[Any] = []
        self._save_hooks: OrderedDict[int, folders.Hook] = OrderedDict()
        self._load_hooks: OrderedDict[int, folders.Hook] = OrderedDict()
        self._has_told_size = False

    def __reduce__(self) -> Any:
        """A copy, as a worker's function may hold one, is Accelerate's own: it knows the job, and trains nothing."""
        own = ("_training", "_wrapped", "_objects", "_save_hooks", "_load_hooks")
        return (
            object.__new__,
            (accelerate.Accelerator,),
            {key: item for key, item in vars(self).items() if key not in own} | {"scaler": None},
        )

    @property
    def accel(self) -> accelerator.Accelerator:
        """accel's own accelerator, for what Accelerate has no name for, such as `should_stop`."""
        return self._training.acc

    @property
    def num_processes(self) -> int:
        self._has_told_size = True
        return self._count_processes()

    def _count_processes(self) -> int:
        return self.accel.data_size

    @property
    def gradient_accumulation_steps(self) -> int:
        training = self._training
        return training.acc.accumulation_steps if training.has_size_key() and training.loaders else training.steps

    @gradient_accumulation_steps.setter
    def gradient_accumulation_steps(self, steps: int) -> None:
        self._training.set_steps(steps)
        self.gradient_state.plugin_kwargs["num_steps"] = steps

    # Preparing

    def prepare(self, *args: Any, device_placement: Sequence[bool] | None = None) -> Any:
        training, results = self._training, [*args]
        kinds = {nn.Module: self._add_model, Optimizer: self._add_optimizer, DataLoader: self.prepare_data_loader}
        for kind, add in {**kinds, LRScheduler: self.prepare_scheduler}.items():
            if kind is DataLoader:
                training.set_up()
            results = [add(given) if isinstance(given, kind) else given for given in results]  # type: ignore[operator]
        return tuple(results) if len(results) > 1 else results[0]

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        prepared = self.prepare(model)
        return model if evaluation_mode else prepared

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        return self.prepare(optimizer)

    def prepare_data_loader(
        self, data_loader: Any, device_placement: Any = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        if isinstance(data_loader, PreparedLoader):
            return data_loader
        parts = self._training.parts_of_batch
        loader = split(data_loader, parts) if parts > 1 else data_loader
        prepared = PreparedLoader(loader, self._training, even_batches=self.even_batches)
        self._training.loaders[id(prepared.share)] = prepared
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        training = self._training
        if isinstance(scheduler, PreparedScheduler):
            return scheduler
        optimizer = next((own for own in training.optimizers if scheduler.optimizer in (own, own.optimizer)), None)
        if optimizer is None:
            raise AccelError("prepare() got a scheduler before its optimizer. Prepare both in one call.")
        prepared = PreparedScheduler(
            scheduler,
            optimizer,
            training.is_between_epochs,
            step_with_optimizer=self.step_scheduler_with_optimizer,
            may_be_stretched=self._has_told_size,
        )
        training.add_scheduler(prepared)
        return prepared

    def _add_model(self, given: nn.Module) -> nn.Module:
        model = given.module if isinstance(given, PreparedModel) else given
        if self.verify_device_map(model):
            raise settings.refusal("a model with a device_map", "Load it on one device, and set ACCEL_BACKEND=fsdp")
        self._training.add_model(model)
        self._wrapped = {own: self._wrapped[own] for own in self._training.models if own in self._wrapped}
        is_wrapped = self.accel.world_size > 1 and model is given
        return self._wrapped.setdefault(model, PreparedModel(model, self._no_sync) if is_wrapped else given)

    def _add_optimizer(self, given: Optimizer) -> PreparedOptimizer:
        known = self._training.optimizers
        if prepared := next((own for own in known if given in (own, own.optimizer)), None):
            return prepared
        known.append(given if isinstance(given, PreparedOptimizer) else PreparedOptimizer(given))
        return known[-1]

    def free_memory(self, *objects: Any) -> Any:
        self._wrapped = {}
        self._training.free(objects)
        return utils.release_memory(*objects)

    # An update

    @contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        with self._training.accumulating(models):
            yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self._training.backward(loss, kwargs)

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        return self._no_sync()

    def _no_sync(self) -> AbstractContextManager[None]:
        return self.accel.no_sync()

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> AbstractContextManager[None]:
        return nullcontext()  # fillers keep the processes in step

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """`.grad` is never scaled."""

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        nn.utils.clip_grad_value_(parameters, clip_value)

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return any(optimizer.step_was_skipped for optimizer in self._training.optimizers)

    def autocast(self, autocast_handler: Any = None) -> AbstractContextManager[object]:
        if autocast_handler is not None and not autocast_handler.enabled:
            return torch.autocast(self.device.type, enabled=False)
        return self.accel.autocast()

    def lomo_backward(self, loss: Tensor, learning_rate: float) -> None:
        raise settings.refusal("lomo_backward", "Use another optimizer")

    # Between processes

    def gather(self, tensor: Any) -> Any:
        return tensor if self._count_processes() == 1 else metrics.gather(self.accel, tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        is_object, loops = use_gather_object or not metrics.has_only_tensors(input_data), self._training.loops
        if loops and (self._count_processes() > 1 or not loops[-1].loader.share.is_filler):
            input_data = metrics.without_repeats(input_data, loops[-1], is_object=is_object)
        if is_object and self._count_processes() > 1:
            return self.accel.gather([*input_data])
        return self.gather(input_data)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        if self._count_processes() == 1:
            return utils.recursively_apply(Tensor.clone, tensor, error_on_other_type=True)
        reduced = metrics.reduce(self.accel, tensor, reduction)
        is_scaled = scale != 1 and self.distributed_type == utils.DistributedType.XLA  # as Accelerate documents it
        return utils.recursively_apply(lambda total: total * scale, reduced) if is_scaled else reduced

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        return metrics.pad(self.accel, tensor, dim, pad_index, is_at_start=pad_first)

    def wait_for_everyone(self) -> None:
        self.accel.barrier()

    def main_process_first(self) -> AbstractContextManager[None]:
        return self._first(goes_first=self.is_main_process)

    def local_main_process_first(self) -> AbstractContextManager[None]:
        return self._first(goes_first=self.is_local_main_process)

    @contextmanager
    def _first(self, *, goes_first: bool) -> Iterator[None]:
        if not goes_first:
            self.accel.barrier()
        yield
        if goes_first:
            self.accel.barrier()

    # Trackers

    def log(self, values: Mapping[str, Any], step: int | None = None, log_kwargs: Any = None) -> None:
        super().log(values, step, log_kwargs or {})
        if self.accel.config.trackers:
            self.accel.log(values, step)

    def end_training(self) -> None:
        """accel's processes stay connected until the script ends."""
        for tracker in self.trackers:
            tracker.finish()

    # Checkpoints

    def register_for_checkpointing(self, *objects: Any) -> None:
        if not all(hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict") for obj in objects):
            super().register_for_checkpointing(*objects)  # for its error
        self._objects += objects

    def register_save_state_pre_hook(self, hook: folders.Hook) -> RemovableHandle:
        self._save_hooks[(handle := RemovableHandle(self._save_hooks)).id] = hook
        return handle

    def register_load_state_pre_hook(self, hook: folders.Hook) -> RemovableHandle:
        self._load_hooks[(handle := RemovableHandle(self._load_hooks)).id] = hook
        return handle

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return skip_first_batches(dataloader, num_batches)

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True, **options: Any) -> Path:
        project = self.project_configuration
        if project.automatic_checkpoint_naming:
            output_dir = Path(self.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
            if self.is_main_process and folders.is_saved(output_dir):
                raise ValueError(f"{output_dir} already exists. Load it, or set project_configuration.iteration.")
        folder = self._folder(output_dir, "save_state")
        folders.save(self._training, folder, [*self._save_hooks.values()], is_safe=safe_serialization)
        if project.automatic_checkpoint_naming and project.total_limit is not None and self.is_main_process:
            folders.remove_oldest(folder.parent, project.total_limit)
        project.iteration += 1
        return folder

    def load_state(self, input_dir: Any = None, load_kwargs: Any = None, **options: Any) -> None:
        acc, project = self.accel, self.project_configuration
        if project.automatic_checkpoint_naming:
            saved = acc.broadcast(folders.list_automatic(Path(self.project_dir, "checkpoints")))
            input_dir = input_dir or [*saved.values(), Path(self.project_dir, "checkpoints")][len(saved) - 1]
            project.iteration = max([project.iteration, *(number + 1 for number in saved)])
        folder = self._folder(input_dir, "load_state")
        acc.barrier()  # the main process may still be writing it
        is_saved, is_own = acc.broadcast((folders.is_saved(folder), (folder / folders.CHECKPOINT).is_dir()))
        if not is_saved:
            raise ValueError(f"{folder} is no folder that save_state() has written, or that save was cut short.")
        models = [*self._training.models]
        for hook in self._load_hooks.values():
            hook(models, str(folder))
        if not self._training.optimizers:  # a script that only evaluates
            folders.load_weights(acc, folder, models, options.get("strict", True))
        elif is_own:
            folders.load(self._training, folder)
        else:
            folders.load_accelerates(self._training, folder, models, self._objects, options.get("strict", True))

    def _folder(self, given: Any, call: str) -> Path:
        """Also tells accel of the objects that are registered by now."""
        if given is None:
            raise ValueError(f"{call}() needs a folder, unless automatic_checkpoint_naming is on.")
        self._training.get_ready()
        for number, obj in enumerate(self._objects):
            if not isinstance(obj, _SAVED_ANYWAY):
                self.accel.register(f"custom_checkpoint_{number}", obj, per_process=False)
        return Path(os.path.expanduser(given))
