"""Runs a drawn script: on plain PyTorch, which is the answer, and on accel."""

import copy
import itertools
import math

import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader, TensorDataset

from tests.scripts.lines import BACKWARDS, BATCH_SIZE, ONCE, STEPS


class Failure(Exception):
    """Stands for running out of memory."""


class InvalidScript(Exception):
    pass


class _Leave(Exception):
    """Ends a body early, as `continue` does."""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([nn.Conv2d(2, 3, 2), nn.Linear(3, 3), nn.Linear(3, 1)])
        self.adapter = nn.Linear(3, 3).requires_grad_(False)

    def forward(self, x, skips=False, fails_forward=None, fails_backward=None):
        """Each sample's loss. It can fail before any layer, or after the last."""

        def passing(place, value):
            if place == fails_forward:
                raise Failure
            return (
                _FailsInBackward.apply(value, torch.ones((), requires_grad=True)) if place == fails_backward else value
            )

        first, middle, last = self.layers
        x = passing(1, first(passing(0, x.to(first.weight.dtype))).flatten(1).tanh())
        x = x if skips else middle(x).tanh()
        return passing(3, last(passing(2, x + self.adapter(x))) - 1).square().flatten()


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


class Run:
    """The lines that are the same with and without accel. A line's method has its name, with _ for a dot."""

    def __init__(self, script):
        self.script, self.evaluations = script, []
        self.data = torch.randn(script.samples, 2, 2, 2, generator=torch.Generator().manual_seed(1))
        self.losses = None

    def build(self):
        self.model = Net()
        parameters = self.model.layers.parameters()
        if self.script.optimizer == "sgd":
            self.optimizer = torch.optim.SGD(parameters, 0.02, momentum=0.5, weight_decay=0.1)
        else:
            self.optimizer = torch.optim.AdamW(parameters, 0.02, eps=1e-2, weight_decay=0.1)

    def run_line(self, line):
        name = line.name.replace(".", "_") + "_" * (line.name in ("continue", "break"))
        getattr(self, name)(*([] if line.argument is None else [line.argument]))

    def forward(self, skips=False, **failures):
        self.losses = self.model(self.x, bool(skips), **failures)

    def take_losses(self):
        losses, self.losses = self.losses, None
        if losses is None:
            raise InvalidScript
        return losses

    def zero_grad(self):
        self.optimizer.zero_grad()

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
            self.optimizer.add_param_group({"params": self.model.adapter.requires_grad_().parameters(), "lr": 0.01})

    def cast(self, dtype):
        self.model.to(getattr(torch, dtype))

    def layout(self, layout):
        self.model.to(memory_format=getattr(torch, layout))

    def clip_grad_norm_(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.2)

    def gradients(self):
        return [(each, each.grad) for each in self.model.parameters() if each.grad is not None]

    def update_by_hand(self):
        for parameter, gradient in self.gradients():
            parameter.data -= 0.01 * gradient


class PlainRun(Run):
    """One process, with the global batch. A comment marks each rule that accel's docs add to PyTorch's."""

    def __init__(self, script):
        super().__init__(script)
        self.build()
        self.scheduler = ExponentialLR(self.optimizer, 0.8)
        self.epoch = self.place = 0
        self.is_pass_trained_on = self.is_batch_trained_on = self.awaits_step = False
        self.saved = self.resumed_at = None

    def run(self):
        """Returns, for each body, the size of its batch and the weights afterwards."""
        history = []
        for body in self.script.bodies:
            self.fetch()
            try:
                for line in body:
                    self.run_line(line)
            except _Leave:
                pass
            history.append((len(self.x), [each.detach().clone() for each in self.model.parameters()]))
        return history

    def fetch(self):
        if self.place >= self.script.samples:
            self.resumed_at = None
            self.new_iter()
        order = Order(self.script.samples)
        order.set_epoch(self.epoch)
        self.x = self.data[list(order)[self.place : self.place + self.script.global_batch_size]]
        self.place_of_batch, self.place, self.is_batch_trained_on = self.place, self.place + len(self.x), False
        self.losses = None

    def note_training(self):
        self.awaits_step = True
        self.is_batch_trained_on, self.is_pass_trained_on = True, self.place > self.place_of_batch

    def ranks_of_samples(self):
        return torch.arange(len(self.x)) // BATCH_SIZE % self.script.processes

    def backward(self, left_out=()):
        losses = self.take_losses()[~torch.isin(self.ranks_of_samples(), torch.tensor(left_out))]
        self.note_training()
        if len(losses):
            getattr(losses, self.script.reduction)().backward()
        elif len(left_out) < self.script.processes or self.gradients():
            raise InvalidScript

    loss_backward = skip_batch = backward

    def failing_forward(self, failure):
        ranks, _, handler = failure
        self.forward()
        if handler == "skip_batch" or (handler == "pass" and len(ranks) < self.script.processes):
            self.backward(left_out=ranks)
        else:
            self.losses = None
            self.handle(handler)

    def failing_backward(self, failure):
        self.note_training()
        self.losses = None
        self.zero_grad()  # an exception in backward drops the update
        self.handle(failure[2])

    def handle(self, handler):
        if handler == "continue":
            self.zero_grad()
            raise _Leave

    def halve_finished_gradients(self):
        for _, gradient in self.gradients():
            gradient.mul_(0.5)

    def step(self):
        if self.script.clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.script.clip)
        self.optimizer.step()
        if not self.awaits_step:  # then it is this batch's
            self.note_training()
        self.awaits_step = False
        self.zero_grad()  # an update clears its gradients

    optimizer_step = step

    def continue_(self, ranks=None):
        raise _Leave

    def break_(self):
        self.new_iter()
        raise _Leave

    def new_iter(self):
        if not (self.resumed_at == self.place_of_batch and not self.is_pass_trained_on):  # a peek keeps the place
            self.epoch += (
                self.is_pass_trained_on or bool(self.resumed_at) or self.place >= self.script.samples
            )  # and the shuffle
            self.place_of_batch, self.resumed_at = 0, None
        self.place, self.is_pass_trained_on = self.place_of_batch, False

    def evaluate(self):
        with torch.no_grad():
            self.evaluations.append(self.model(self.data[:5]).sum().item())

    def save(self):
        parts = (self.model, self.optimizer, self.scheduler)
        place = self.place if self.is_batch_trained_on else self.place_of_batch  # or it is still to come
        trained = [each.requires_grad for each in self.model.parameters()]
        self.saved = copy.deepcopy([each.state_dict() for each in parts]), self.epoch, place, trained

    def load(self):
        if self.saved is None:
            raise InvalidScript
        states, self.epoch, self.place, trained = copy.deepcopy(self.saved)
        for part, state in zip((self.model, self.optimizer, self.scheduler), states, strict=True):
            part.load_state_dict(state)
        for parameter, is_trained in zip(self.model.parameters(), trained, strict=True):
            parameter.requires_grad_(is_trained)
        self.zero_grad()
        self.resumed_at, self.is_pass_trained_on, self.awaits_step = self.place, False, False
        raise _Leave

    restart = load


class AccelRun(Run):
    def __init__(self, script, make, directory):
        super().__init__(script)
        self.make, self.directory = make, directory
        self.start()

    def start(self, earlier=None):
        script = self.script
        # With no accumulation, the script is left free to accumulate by itself.
        size = script.global_batch_size if script.accumulation > 1 else None
        self.acc = self.make(global_batch_size=size, clip_grad_norm=script.clip)
        self.build()
        if earlier is not None:  # a restarted script builds the model as it was
            self.model.to(earlier.adapter.weight.dtype)
            for old, new in zip(earlier.layers.parameters(), self.model.layers.parameters(), strict=True):
                new.requires_grad_(old.requires_grad)
        self.scheduler = None if script.has_late_scheduler else ExponentialLR(self.optimizer, 0.8)
        self.acc.set_up(self.model, self.optimizer, self.scheduler)
        self.scheduler = self.scheduler or ExponentialLR(self.optimizer, 0.8)
        dataset = TensorDataset(self.data)
        self.loader = self.acc.set_up_loader(DataLoader(dataset, BATCH_SIZE, sampler=Order(script.samples)))
        self.validation = self.acc.set_up_loader(DataLoader(self.data[:5], BATCH_SIZE), train=False)
        self.batches = iter(self.loader)

    def run_body(self, body, samples):
        turns = math.ceil(samples / (BATCH_SIZE * self.script.processes))
        is_before_backward = [*itertools.takewhile(lambda line: line.name not in BACKWARDS | STEPS, body)]
        for turn in range(turns):
            (self.x,), self.losses = next(self.batches, None) or next(self.new_iter()), None
            self.is_first_turn, self.is_last_turn = turn == 0, turn == turns - 1
            try:
                for place, line in enumerate(body):
                    its_turn = self.is_first_turn if place < len(is_before_backward) else self.is_last_turn
                    if its_turn or line.name not in ONCE:
                        self.run_line(line)
            except _Leave as leave:
                if leave.args:
                    return

    def new_iter(self):
        self.batches = iter(self.loader)
        return self.batches

    def take_losses(self):
        if self.losses is None:  # on a process that has run past another's `continue`
            self.forward()
        return super().take_losses()

    def backward(self):
        reduction = self.script.reduction
        self.acc.backward_step(getattr(self.take_losses(), reduction)(), reduction=reduction)

    def loss_backward(self):
        self.take_losses().mean().backward()

    def skip_batch(self, ranks):
        self.acc.skip_batch() if self.acc.rank in ranks else self.backward()

    def failing_forward(self, failure, where="fails_forward"):
        ranks, layer, handler = failure
        try:
            self.forward(**{where: layer if self.acc.rank in ranks else None})
            self.backward()
        except Failure:
            if handler == "skip_batch":
                self.acc.skip_batch()
            elif handler == "continue":
                self.zero_grad()
                raise _Leave from None

    def failing_backward(self, failure):
        self.failing_forward(failure, "fails_backward")

    def halve_finished_gradients(self):
        if self.acc.finish_gradients():
            for _, gradient in self.gradients():
                gradient.mul_(0.5)

    def step(self):
        self.optimizer.step()

    def optimizer_step(self):
        self.acc.optimizer_step()

    def continue_(self, ranks=None):
        if ranks is None or self.acc.rank in ranks:
            raise _Leave

    def break_(self):
        self.new_iter()
        raise _Leave("the loop")

    def evaluate(self):
        with torch.no_grad():
            results = [self.model(x) for x in self.validation]
        self.evaluations.append(self.validation.gather(results).sum().item())

    def save(self):
        self.acc.save(self.directory)

    def load(self):
        self.acc.load(self.directory)
        self.break_()

    def restart(self):
        has_adapter = len(self.optimizer.param_groups) > 1
        self.acc.close()
        self.start(self.model)
        if has_adapter:
            self.add_param_group()
        self.load()
