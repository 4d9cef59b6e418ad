"""How weights reach the simulated device in `set_up` and in a load: over its own collective, a piece at a time."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn

from accel.comm import stream
from accel.comm.gloo import GlooTransport
from tests.support.pool import CUDA_BACKENDS, on, simulated_only
from tests.support.simulated_cuda import meter

pytestmark = simulated_only

PIECE = 2**16  # a quarter of a layer


def layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Sequential(nn.Linear(255, 255), nn.Tanh()) for _ in range(8)))


def size_of(model):
    return sum(param.numel() * param.element_size() for param in model.parameters())


def peak_of(action):
    torch.cuda.reset_peak_memory_stats()
    action()
    return torch.cuda.max_memory_allocated()


@contextmanager
def only_over_the_device(acc, least):
    """Checks that at least these many bytes are broadcast in pieces, and that the host carries only messages."""
    host = acc._runtime._accel_connections.inner
    with (
        mock.patch.object(stream, "PIECE_BYTES", PIECE),
        mock.patch.object(host, "broadcast", wraps=host.broadcast) as tensors,
        mock.patch.object(host, "poll", wraps=host.poll) as messages,
        meter.measure() as reading,
    ):
        yield
    if isinstance(host, GlooTransport):
        sizes = [size for name, size, _ in reading.collectives if name == "broadcast_"]
        assert (max(sizes) <= PIECE, least <= sum(sizes) < least + PIECE) == (True, True), sizes
        assert not any(call.args[1] for call in tensors.call_args_list)
        assert sum(len(call.args[1]) for call in messages.call_args_list) < PIECE


@on(2, backends=["fsdp-cuda"])
def test_fsdp_gets_rank_0s_weights_and_no_device_holds_them_all(make):
    acc = make()
    model = layers(acc.rank)
    size, before = size_of(model), peak_of(lambda: None)
    with only_over_the_device(acc, size):
        assert peak_of(lambda: acc.set_up(model)) - before < 0.85 * size
    torch.testing.assert_close(acc.state_dict(model), dict(layers(0).state_dict()), atol=0, rtol=0)


@on(1, 2, backends=CUDA_BACKENDS)
def test_a_load_needs_no_more_of_the_device_than_training(make, tmp_path):
    for trained in (8, 1):  # with most layers frozen, there is no room for a second copy of the weights
        with make() as acc:
            model = layers(0)
            model[trained:].requires_grad_(False)
            optimizer = torch.optim.AdamW(model[:trained].parameters())
            size, state_size = size_of(model), 2 * size_of(model[:trained])
            acc.set_up(model, optimizer)

            def train(acc=acc, model=model):
                for _ in range(3):
                    acc.backward_step(model(torch.ones(64, 255, device=acc.device)).square().mean())
                    acc.optimizer_step()

            def states(acc=acc, model=model, optimizer=optimizer):
                return acc.state_dict(model), acc.state_dict(optimizer)["state"]

            train()
            path, saved = acc.save(tmp_path), states()
            training = peak_of(train)
            with only_over_the_device(acc, size + state_size):
                assert peak_of(lambda acc=acc, path=path: acc.load(path)) <= training
            torch.testing.assert_close(states(), saved, atol=0, rtol=0)

            train()
            resting = peak_of(lambda: None)
            with only_over_the_device(acc, size):
                assert peak_of(lambda acc=acc, m=model, path=path: acc.load_weights(m, path)) <= resting + PIECE
            torch.testing.assert_close(states()[0], saved[0], atol=0, rtol=0)


@on(2, backends=["ddp-cuda", "fsdp-cuda"])
def test_a_sharded_checkpoint_takes_no_collective_and_no_room_on_the_device(make, tmp_path):
    acc, model = make(), layers(0)
    model[:4].requires_grad_(False)
    acc.set_up(model, optimizer := torch.optim.AdamW(model[4:].parameters()))

    def train():
        acc.backward_step(model(torch.ones(64, 255, device=acc.device)).square().mean())
        acc.optimizer_step()
        return acc.state_dict(model), acc.state_dict(optimizer)["state"]

    for options in ({"blocking": False}, {"frozen": False}):
        train()
        training, resting = peak_of(train), peak_of(lambda: None)  # DDP has its buckets from the second update on
        with meter.measure() as reading:
            saving = peak_of(lambda options=options: acc.save(tmp_path, sharded=True, **options))
        assert saving - resting < size_of(model) / 4
        expected = train()
        with meter.measure() as loading:
            assert peak_of(lambda: acc.load(tmp_path)) <= training
        assert [*reading.collectives, *loading.collectives] == []
        torch.testing.assert_close(train(), expected, atol=0, rtol=0)
