"""`compile`: whole graphs, and graphs whose memory is reused as that of CUDA graphs is."""

import copy
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.data import DataLoader

import accel
from accel.backends.ddp.reducer import BucketHook
from accel.backends.gpu import asks_for_graphs
from tests.support.pool import REPLICATED, on
from tests.support.toys import gap, mlp, near, samples, train, train_plainly

pytestmark = pytest.mark.torch_version


@on(1, 2, backends=REPLICATED)
def test_compile(make):
    graphs = []

    def count_graphs(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    plain, model, compiled = mlp(), mlp(), torch.compile(mlp(), backend="eager", fullgraph=True)
    train_plainly(plain, torch.optim.SGD(plain.parameters(), lr=0.1), samples(48), 16)
    for module in (model, compiled):
        acc = make(compile={"backend": count_graphs, "fullgraph": True}, global_batch_size=16)
        acc.set_up(module, torch.optim.SGD(module.parameters(), lr=0.1))
        train(acc, module, acc.set_up_loader(DataLoader(samples(48), batch_size=4)))
        assert len(graphs) == 1
    assert max(gap(model, plain), gap(compiled._orig_mod, plain)) < 1e-5


@on(1)
def test_the_user_may_compile_or_export_after_set_up(make):
    acc = make(precision="bf16")
    model, _, _ = acc.set_up(mlp())
    x = torch.ones(2, 6, device=acc.device)
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.01)])
@on(2, backends=["cpu", "ddp"])
def test_sync_batchnorm_stays_inside_the_graph(make, precision, tolerance):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    torch.compiler.reset()
    plain, optimizer = build()
    train_plainly(plain, optimizer, samples(24), 16)
    acc = make(sync_batchnorm=True, precision=precision, compile={"backend": "aot_eager", "fullgraph": True})
    model, _, _ = acc.set_up(*build())
    train(acc, model, acc.set_up_loader(DataLoader(samples(24), batch_size=8)))
    assert gap(model, plain) < tolerance


class Replayed(torch.autograd.Function):
    """w * x, whose gradient comes in the same memory each time."""

    memory = torch.zeros(1)

    @staticmethod
    def forward(ctx, w, x):
        ctx.x = x
        return w * x

    @staticmethod
    def backward(ctx, gradient):
        return Replayed.memory.data.copy_(gradient * ctx.x), None


@pytest.mark.parametrize("replays_graphs", [True, False])
@on(1, 2, backends=["ddp"])
def test_gradients_outlive_the_next_replay(make, replays_graphs):
    acc, model = make(accumulation_steps=2), nn.ParameterList([torch.zeros(1)])
    acc._runtime.accel_replays_graphs = replays_graphs
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1))
    for x in (1, 3, 5, 7):
        acc.backward_step(Replayed.apply(model[0], x))
        acc.optimizer_step()
    assert model[0].item() == near(-8 if replays_graphs else -10)  # with no copy, each window's last x counts twice


def test_the_options_that_turn_cuda_graphs_on():
    on_ = [{"mode": "reduce-overhead"}, {"mode": "max-autotune"}, {"options": {"triton.cudagraphs": True}}]
    off = [True, False, {"mode": "max-autotune-no-cudagraphs"}]
    assert [asks_for_graphs(accel.Config(compile=value)) for value in [*on_, *off]] == [True] * 3 + [False] * 3


@pytest.mark.parametrize("by_script", [False, True])
@on(2, backends=["ddp"])
def test_on_ddp_a_bucket_leaves_before_the_compiled_backward_has_ended(make, by_script):
    def noting(graph, _):
        def run_backward(*inputs):
            events.append("backward")
            return graph(*inputs)

        return make_boxed_func(run_backward)

    def reduce(hook, bucket, own=BucketHook.reduce):
        events.append("bucket")
        return own(hook, bucket)

    torch.compiler.reset()
    events, backend = [], aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=noting)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 600))
    plain, acc = copy.deepcopy(model), make(compile=not by_script and {"backend": backend})
    run = torch.compile(model, backend=backend) if by_script else model
    acc.set_up(run, optimizer := torch.optim.SGD(model.parameters(), lr=0))
    reduce.__annotations__ = BucketHook.reduce.__annotations__
    with mock.patch.object(BucketHook, "reduce", reduce):
        for _ in range(3):
            events.clear()
            optimizer.zero_grad()
            run(torch.full((2, 4), float(acc.rank))).mean().backward()
            optimizer.step()
    assert events.index("bucket") < len(events) - 1 - events[::-1].index("backward"), events
    plain(torch.arange(2.0)[:, None].expand(2, 4)).mean().backward()
    torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)


@pytest.mark.parametrize("options", [{"mode": "fastest"}, {"backend": "inductr"}, {"options": {"no_such": 1}}], ids=str)
def test_options_that_torch_refuses_are_named_at_once(options):
    with pytest.raises(accel.ConfigError, match=r"compile: torch\.compile refuses these options"):
        accel.get_accelerator("cpu", compile=options)
