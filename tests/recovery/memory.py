"""A model whose activations are large, and real limits on the memory for them."""

import contextlib
import resource

import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.recovery.jobs import Run, accelerator

WIDTH, DEPTH = 32, 12


def build(kind):
    def layers():
        return [nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.GELU(), nn.Dropout(0.1)]

    middle = (part for _ in range(DEPTH) for part in ([nn.Sequential(*layers())] if kind == "blocks" else layers()))
    return nn.Sequential(nn.Linear(4, WIDTH), *middle, nn.Linear(WIDTH, 3))


def activation_bytes(rows):
    """Each of the layers keeps four tensors of its width for backward, or on a GPU three and a mask."""
    return int(rows * WIDTH * 4 * 3.25 * DEPTH)


class Rows(Dataset):
    """Sixteen batches, of which those in `long` have very many rows."""

    def __init__(self, long, rows):
        self.long, self.rows = long, rows

    def __len__(self):
        return 16

    def __getitem__(self, index):
        count = self.rows if index in self.long else 8
        return torch.randn(count, 4), torch.randint(3, (count,))


@contextlib.contextmanager
def only_free(device, size):
    """Leaves this process so many more bytes: of the device's allocator, or of its address space."""
    if size is None:
        yield
    elif device.type == "cpu":
        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + size, hard))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
    elif torch.backends.cuda.is_built():
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    else:
        torch.ops.simulated_cuda.leave_free(size)
        try:
            yield
        finally:
            torch.ops.simulated_cuda.leave_free(-1)


def train(acc, long, rows, *, free=None, kind="blocks", greed=0):
    """Four updates of four batches, all but the first under the limit. With `greed`, backward needs so many bytes."""
    torch.manual_seed(0)
    model = build(kind)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    acc.set_up(model, optimizer, scheduler)
    places = []

    def take_memory(_):
        places.append("backward")
        torch.empty(greed, dtype=torch.uint8, device=acc.device)
        places.pop()

    with contextlib.ExitStack() as limit:
        for x, y in acc.set_up_loader(DataLoader(Rows(long, rows), batch_size=None)):
            with acc.retry_on_oom():
                places.append("forward")
                logits = model(x)
                places.pop()
                if greed and len(x) == rows:
                    logits.register_hook(take_memory)
                loss = F.cross_entropy(logits, y)
                loss.backward()
                if (step := acc.optimizer_step()) and step.index == 1:
                    limit.enter_context(only_free(acc.device, free))
                scheduler.step()
    return acc.state_dict(model), places


def train_as_a_job(folder, long, rows, *, free=None, kind="blocks", greed=0, **config):
    with accelerator(global_batch_size=None, batches_per_update=4, **config) as acc:
        return train(acc, long, rows, free=free, kind=kind, greed=greed)


def train_with_a_full_memory(folder, then=None, onednn=True):
    """From one try of a batch to the next not a page is left, and `then` it has to "allocate" or "compile"."""
    torch.backends.mkldnn.enabled = onednn
    torch.manual_seed(0)
    with accelerator(global_batch_size=None) as acc, only_free(acc.device, 2**30), contextlib.ExitStack() as full:
        run, new_shape = Run(acc), torch.ones(5, 7)
        objects = [[] for _ in range(10**6)]  # as in a script that imports large libraries
        F.gelu(torch.ones(2))  # so that oneDNN has started
        for turn, (x, y) in enumerate(run.loader):
            with acc.retry_on_oom():
                full.close()
                if then and turn == 1:
                    full.enter_context(only_free(acc.device, 0))
                if then == "compile" and turn >= 1:
                    F.gelu(new_shape)
                if then and turn == 1:
                    torch.empty(2**26)
                run.update(x, y)
        del objects
        return acc.state_dict(run.model)
