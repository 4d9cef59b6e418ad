"""The model, the data and the lines that a script has both with and without accel."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.scripts.lines import BATCH_SIZE

STARTING_SEED = 7
SETTINGS = {"lr": 0.02, "weight_decay": 0.1, "gamma": 0.8}
ADAPTER_RATE = 0.01
TOKENS, CLASSES, PADDING = 2, 3, -100
NORM_PLACE = 0  # a forward that fails at this place has not reached the norm


class Failure(Exception):
    """Stands for running out of memory."""


class InvalidScript(Exception):
    pass


class Leave(Exception):
    """Ends a body early, as `continue` does."""


class Net(nn.Module):
    def __init__(self, has_norm):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            first = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3) if has_norm else nn.Identity())
            self.layers = nn.ModuleList([first, nn.Linear(3, 3), nn.Linear(3, TOKENS * CLASSES)])
            self.adapter = nn.Linear(3, 3).requires_grad_(False)

    @property
    def norm(self):
        return self.layers[0][1]

    def forward(self, x, gains=None, skips=False, fails_forward=None, fails_backward=None):
        """Each sample's logits. It can fail before any layer, or after the last."""

        def passing(place, value):
            if place == fails_forward:
                raise Failure
            return (
                _FailsInBackward.apply(value, torch.ones((), requires_grad=True)) if place == fails_backward else value
            )

        first, middle, last = self.layers
        x = passing(1, first(passing(NORM_PLACE, x.to(last.weight.dtype))).tanh().mean((2, 3)))
        x = x if gains is None else x * gains
        x = x if skips else middle(x).tanh()
        return passing(3, last(passing(2, x + self.adapter(x))))


class _FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, _):
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise Failure


class Order:
    """A shuffle that goes by the epoch alone."""

    def __init__(self, samples):
        self.samples, self.epoch = samples, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.samples

    def __iter__(self):
        return iter(torch.randperm(self.samples, generator=torch.Generator().manual_seed(self.epoch)).tolist())


class Augmented(Dataset):
    """Each sample's number, with a draw from torch's generator and one from Python's."""

    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        return index, 0.5 + torch.rand(1) * random.random()


def build_loader(script):
    order = {"shuffle": True} if script.seeds_at else {"sampler": Order(script.samples)}
    return DataLoader(Augmented(script.samples), BATCH_SIZE, **order)


def draw_mask(samples):
    """Dropout whose every mask is another, so that a wrong one always shows."""
    return 0.5 + torch.rand(samples, 3)


class Run:
    """A line's method has its name, with _ for a dot."""

    def __init__(self, script):
        self.script, self.evaluations, self.settings = script, [], dict(SETTINGS)
        self.reads = []
        generator = torch.Generator().manual_seed(1)
        self.data = torch.randn(script.samples, 2, 3, 3, generator=generator)
        self.data += torch.randn(script.samples, 1, 1, 1, generator=generator)  # so that batches have unlike means
        self.labels = torch.randint(CLASSES, (script.samples, TOKENS), generator=generator)
        lengths = torch.randint(TOKENS + 1, (script.samples, 1), generator=generator)
        self.labels[torch.arange(TOKENS) >= lengths] = PADDING
        self.logits = None

    def build_scaler(self):
        self.scaler = torch.amp.GradScaler("cpu", 4.0, enabled=self.script.backward == "GradScaler")
        self.is_unscaled = False

    def build(self):
        self.build_scaler()
        self.model = Net(self.script.norm is not None)
        parameters, lr, decay = self.model.layers.parameters(), self.settings["lr"], self.settings["weight_decay"]
        if self.script.optimizer == "sgd":
            self.optimizer = torch.optim.SGD(parameters, lr, momentum=0.5, weight_decay=decay)
        else:
            self.optimizer = torch.optim.AdamW(parameters, lr, eps=1e-2, weight_decay=decay)

    def build_scheduler(self):
        return torch.optim.lr_scheduler.ExponentialLR(self.optimizer, self.settings["gamma"])

    def run_line(self, line):
        name = line.name.replace(".", "_") + "_" * (line.name in ("continue", "break"))
        getattr(self, name)(*([] if line.argument is None else [line.argument]))

    def take_logits(self):
        logits, self.logits = self.logits, None
        if logits is None:
            raise InvalidScript
        return logits

    def loss_of(self, logits, indices):
        labels = self.labels[indices]
        match self.script.loss:
            case "mean":
                return (logits - 1).square().mean()
            case "tokens":
                return F.cross_entropy(logits.view(-1, CLASSES), labels.view(-1))
            case "classes":
                return F.cross_entropy(logits[:, :CLASSES], labels[:, 0], logits.new_tensor([0.2, 1.0, 3.0]))
            case "sum":
                return F.cross_entropy(logits.view(-1, CLASSES), labels.view(-1), reduction="sum")
            case "declared sum":
                return (logits - 1).square().mean(1).sum()

    def zero_grad(self, leaves_zeros=False):
        self.optimizer.zero_grad(set_to_none=not leaves_zeros)

    def model_zero_grad(self):
        self.model.zero_grad()

    def schedule(self):
        self.scheduler.step()

    def freeze(self, layer):
        self.model.layers[layer].requires_grad_(False)

    def unfreeze(self, layer):
        self.model.layers[layer].requires_grad_(True)

    def add_param_group(self):
        if len(self.optimizer.param_groups) == 1:
            self.optimizer.add_param_group(
                {"params": self.model.adapter.requires_grad_().parameters(), "lr": ADAPTER_RATE}
            )

    def cast(self, dtype):
        self.model.to(getattr(torch, dtype))

    def layout(self, layout):
        self.model.to(memory_format=getattr(torch, layout))

    def unscale(self):
        if not self.is_unscaled:
            self.scaler.unscale_(self.optimizer)
        self.is_unscaled = True

    def step_through_scaler(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.is_unscaled = False

    def read_gradients(self):
        if gradients := self.gradients():
            self.reads.append(sum(gradient.norm().item() for _, gradient in gradients))

    def clip_grad_norm_(self):
        self.unscale()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.2)

    def gradients(self):
        return [(param, param.grad) for param in self.model.parameters() if param.grad is not None]

    def update_by_hand(self):
        for parameter, gradient in self.gradients():
            parameter.data -= 0.01 * gradient
