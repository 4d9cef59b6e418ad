"""The private names of torch's that accel relies on still mean what they did."""

import ast
import gc
import inspect
import re
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accel import torch_private
from accel.optim import decouple_weight_decay
from tests.structure.source import TREES

pytestmark = pytest.mark.torch_version


def test_tensor_helpers():
    assert torch_private.flatten_together([torch.eye(2).t(), torch.tensor(5.0)]).tolist() == [1, 0, 0, 1, 5]
    tensors = [torch.ones(4), torch.ones(9, dtype=torch.float16)]
    before = torch_private.version(tensors[0])
    torch_private.foreach.mul_(tensors, 2)
    assert torch_private.version(tensors[0]) > before
    assert [norm.item() for norm in torch_private.foreach.norm(tensors, 2, dtype=torch.float32)] == [4, 6]
    torch_private.foreach.copy_(tensors[:1], [torch.zeros(4)])
    assert not tensors[0].any()
    assert torch_private.base_of(tensors[0][1:]) is torch_private.base_of(tensors[0]) is tensors[0]
    layer = nn.Linear(4, 1)
    torch_private.put_parameter(layer, "weight", tensors[0])
    assert layer.weight is tensors[0]


def test_the_users_of_a_storage_are_counted():
    storage = (tensor := torch.ones(2)).untyped_storage()
    alias = tensor.detach()
    assert torch_private.count_users(storage) == 2
    del tensor, alias
    assert torch_private.count_users(storage) == 0


def test_a_checkpoint_lets_go_of_its_inputs():
    storage = (given := torch.ones(2, requires_grad=True) * 2).untyped_storage()
    result = torch.utils.checkpoint.checkpoint(torch.sin, given, use_reentrant=False)
    del given
    assert torch_private.count_users(storage) == 1
    torch_private.free_checkpointed_inputs(gc.get_objects())
    assert torch_private.count_users(storage) == 0
    assert result.requires_grad


def test_a_graph_lets_go_of_its_saved_tensors():
    weight = torch.ones(3, requires_grad=True)
    earlier, first = weight.exp(), torch_private.next_node_number()
    hidden = earlier + 1
    memory, later = weakref.ref(hidden.untyped_storage()), hidden.sin()
    del hidden
    assert memory() is not None
    for node in (earlier.grad_fn, later.grad_fn):
        torch_private.free_saved_tensors(node, since=first)
    assert memory() is None
    earlier.sum().backward()


def test_a_forward_hook_is_found():
    layer = nn.Identity()
    layer.register_forward_hook(print)
    assert [*torch_private.forward_hooks(layer).values()] == [print]


def test_a_buffer_is_found():
    layer = nn.BatchNorm1d(3)
    assert torch_private.get_buffer(layer, "running_var") is layer.running_var


def test_a_loss_keeps_its_total():
    target = torch.tensor([0, -100, 1])
    node = nn.functional.cross_entropy(torch.ones(3, 2, requires_grad=True), target).grad_fn
    assert [torch_private.saved_by(node, name) for name in ("total_weight", "reduction", "alpha")] == [2, 1, None]
    assert torch_private.saved_by(node, "target") is target


def test_a_module_that_loads_itself_is_seen():
    hooked = nn.Linear(1, 1)
    hooked.register_load_state_dict_pre_hook(lambda *_: None)
    modules = [nn.Linear(1, 1), nn.Sequential(hooked), hooked, nn.BatchNorm1d(1)]
    assert [*map(torch_private.has_own_loading, modules)] == [False, False, True, True]


def test_transforms_are_seen_and_can_be_left():
    def look(x):
        with torch_private.outside_transforms():
            seen.append(torch_private.is_in_transform())
            captured.add_(1)  # which a transform refuses
        seen.extend([torch_private.is_in_transform(), torch_private.is_in_dual_level()])
        return x * 2

    seen, captured = [], torch.zeros(1)
    torch.func.jvp(look, (torch.ones(1),), (torch.ones(1),))
    look(1)
    assert seen == [False, True, True, False, False, False]


def test_conversions_go_through_one_method():
    seen, layer = [], nn.Linear(1, 1)
    vars(layer)[torch_private.CONVERT_MODULE] = lambda fn: seen.append(fn(torch.ones(1)).dtype)
    layer.half()
    nn.Sequential(layer).to(torch.float64)
    assert seen == [torch.float16, torch.float64]


def test_norm_classes():
    assert issubclass(nn.BatchNorm2d, torch_private.BatchNorm)
    assert issubclass(nn.InstanceNorm2d, torch_private.RunningNorm)
    assert not issubclass(nn.InstanceNorm2d, torch_private.BatchNorm)
    arguments = list(inspect.signature(nn.modules._functions.SyncBatchNorm.forward).parameters)[1:]
    assert arguments == [
        "input",
        "weight",
        "bias",
        "running_mean",
        "running_var",
        "eps",
        "momentum",
        "process_group",
        "world_size",
    ]


def test_is_compiled():
    in_place = nn.ReLU()
    in_place.compile()
    assert [torch_private.is_compiled(module) for module in (nn.ReLU(), torch.compile(nn.ReLU()), in_place)] == [
        0,
        1,
        1,
    ]
    assert [*map(torch_private.plain_name, torch.compile(nn.Linear(1, 1)).state_dict())] == ["weight", "bias"]


def test_backward_may_follow():
    seen = []

    def look(x):
        seen.append(torch_private.backward_may_follow())
        return x * 2

    checkpoint(look, torch.ones(1, requires_grad=True), use_reentrant=True)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            look(1)
    assert seen == [True, True, False, False]


def test_grad_scaler_and_sequential_lr():
    class Seen(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            names.append(func.__name__)
            return torch_private.NO_TORCH_FUNCTION(func, types, args, kwargs or {})

    names, parameter, scaler = [], torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([parameter])
    scaler.scale(parameter.sum()).backward()
    parameter.grad.__class__ = Seen
    with torch_private.without_torch_function():
        parameter.grad.sum()
    scaler.unscale_(optimizer)
    assert (torch_private.GRAD_SCALER_UNSCALE in names, "sum" in names) == (True, False)
    assert scaler.state_dict()[torch_private.GROWTH_TRACKER] == 0
    stages = [torch.optim.lr_scheduler.StepLR(optimizer, 1) for _ in range(2)]
    assert torch_private.last_stage(torch.optim.lr_scheduler.SequentialLR(optimizer, stages, [4])) == (4, stages[1])


def test_optimizer_and_scheduler_marks(recwarn):
    class Watching(torch.optim.lr_scheduler.StepLR):
        def step(self):
            seen.append(torch_private.is_initialising(self))
            super().step()

    seen, optimizer = [], torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)
    assert torch_private.is_own_step(optimizer, optimizer.step)
    scheduler = Watching(optimizer, 1)
    assert torch_private.is_own_step(optimizer, optimizer.step)
    assert hasattr(optimizer.step, torch_private.SCHEDULER_MARK)
    torch_private.mark_as_stepped(optimizer)
    scheduler.step()
    assert (seen, len(recwarn)) == ([True, False], 0)
    assert not torch_private.has_step_hooks(optimizer)
    decouple_weight_decay(optimizer)
    assert (len(torch_private.step_hooks(optimizer)), torch_private.has_step_hooks(optimizer)) == (2, False)
    optimizer.register_step_post_hook(print)
    assert torch_private.has_step_hooks(optimizer)


def test_kernels_are_found_by_device_type():
    assert all(torch_private.has_kernel(op, "cpu") for op in torch_private.FUSED_KERNELS.values())
    assert not torch_private.has_kernel("batch_norm_stats", "cpu")
    assert not torch_private.has_kernel("_fused_adam_", "privateuseone")


def test_post_accumulate_hooks_are_seen():
    parameter = nn.Parameter(torch.ones(1))
    handle = parameter.register_post_accumulate_grad_hook(print)
    assert torch_private.has_post_accumulate_hooks(parameter)
    handle.remove()
    assert not torch_private.has_post_accumulate_hooks(parameter)


def test_every_foreach_op_in_the_source_exists():
    names = {name for tree in TREES.values() for name in re.findall(r"\bforeach\.(\w+)", ast.unparse(tree))}
    assert "mul_" in names
    assert all(callable(getattr(torch_private.foreach, name)) for name in names)


def test_a_function_can_be_kept_from_the_compiler():
    def outer(x):
        return inner(x * 2) + 1

    def inner(x):
        return x + torch.compiler.is_compiling()

    torch_private.never_compile(outer)
    assert torch.compile(outer, backend="eager")(torch.ones(())) == 3
