"""The answer: a script on plain PyTorch, in one process, with the global batch.

A comment that begins with "Rule" marks each thing that accel's docs add to PyTorch's behaviour.
"""

import copy
from collections import Counter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from tests.scripts.lines import BATCH_SIZE, STEPS, Line, order_of_steps, schedules_after_step
from tests.scripts.runs import ADAPTER_RATE, NORM_PLACE, STARTING_SEED, InvalidScript, Leave, Order, Run


class After(NamedTuple):
    """A run at the end of a body."""

    samples: int  # of that body's batch
    weights: list
    statistics: torch.Tensor  # by rank, the running mean and variance
    reads: list | None  # of the gradients in that body; None if under accumulation they never become final


class Statistics:
    """Rule: each process moves BatchNorm's running statistics by its own batches, until they are pooled."""

    def __init__(self, processes):
        self._values = torch.tensor([[0.0] * 3, [1.0] * 3], dtype=torch.float64).repeat(processes, 1, 1)
        self._forwards, self._moved = [], set()

    def note_forward(self, turn, rank, inputs):
        self._forwards.append((turn, rank, inputs.detach().double()))
        self._moved.add(rank)

    def by_rank(self):
        for _, rank, inputs in sorted(self._forwards, key=lambda forward: forward[0]):
            F.batch_norm(inputs, *self._values[rank], training=True)
        self._forwards = []
        return self._values.clone()

    def pool(self, samples=None):
        """Rule: the mean over those that ran a forward, as an update by their samples. With none, rank 0's."""
        values = self.by_rank()
        shares = [(rank in self._moved) * (1 if samples is None else samples[rank]) for rank in range(len(values))]
        self.set(
            sum(share * own for share, own in zip(shares, values, strict=True)) / sum(shares)
            if any(shares)
            else values[0]
        )
        return self._values[0].clone()

    def set(self, values):
        self._values[:], self._forwards, self._moved = values, [], set()


class Seeds(NamedTuple):
    in_force: int = STARTING_SEED  # for the body's draws
    of_pass: int = STARTING_SEED  # for the shuffle and the augmentation
    waiting: int | None = None

    def agreed(self):
        """Rule: a seed comes into force where the processes next meet, at an update or as a loop begins."""
        return self._replace(in_force=self.waiting or self.in_force, waiting=None)


class Moment(NamedTuple):
    """What a checkpoint has besides the weights and the optimizer's state."""

    epoch: int
    place: int
    seeds: Seeds
    statistics: torch.Tensor
    schedule: tuple  # its steps so far, and each parameter group's rate


class PlainRun(Run):
    def __init__(self, script, draws):
        """`draws(seed, epoch)` gives an epoch's order, augmentations and masks, which PyTorch cannot foretell."""
        super().__init__(script)
        self.draws = draws
        self.start()

    def start(self):
        self.build()
        self.scheduler = self.build_scheduler()
        self.model.norm.register_forward_pre_hook(lambda _, inputs: setattr(self, "norm_inputs", inputs[0]))
        self.statistics, self.seeds = Statistics(self.script.processes), Seeds()
        self.epoch = self.place = 0
        self.is_pass_trained_on = self.awaits_step = self.has_leftovers = self.is_dropped = False
        self.zeroed = set()
        self.saved = self.resumed_at = None
        self.were_scheduled = []  # for each update, whether a scheduler.step() followed in its body
        self.close_window()

    def run(self):
        history = []
        for number, body in enumerate(self.script.bodies):
            self.fetch()
            try:
                for place, line in enumerate(body):
                    self.number, self.lines_to_come = number, body[place + 1 :]
                    self.run_line(line)
            except Leave:
                pass
            weights = [param.detach().clone() for param in self.model.parameters()]
            reads = None if self.may_lack_final_gradients(body) else self.reads
            history.append(After(len(self.indices), weights, self.statistics.by_rank(), reads))
            self.reads = []
        return history

    def may_lack_final_gradients(self, body):
        """Rule: `.grad` stays None on a process with no backward, and in a window that is dropped before its end."""
        drops_each_micro_batch = "zero_grad" in repr(body) and not self.has_batch_stepped
        is_dropped = self.has_batch_dropped or drops_each_micro_batch
        return "'pass'" in repr(body) or (is_dropped and self.script.accumulation > 1)

    # Data and seeds

    def fetch(self):
        script = self.script
        if self.place >= script.samples:
            self.resumed_at = None
            self.new_iter()
        if not self.place:  # Rule: a pass keeps its shuffle and augmentation to its end
            self.seeds = self.seeds._replace(of_pass=self.seeds.in_force)
        rows = slice(self.place, self.place + script.global_batch_size)
        if script.seeds_at:  # Rule: the draws go by the seed, the run's count of passes and the batch's number alone
            order, augmentations, _ = self.draws(self.seeds.of_pass, self.epoch)
            masks = self.draws(self.seeds.in_force, self.epoch)[2]
            self.indices, self.gains = order[rows], augmentations[rows] * masks[rows]
        else:
            order = Order(script.samples)
            order.set_epoch(self.epoch)
            self.indices = torch.tensor(list(order)[rows])
            self.gains = torch.ones(len(self.indices), 1)
        self.was_open_at_fetch, self.is_batch_current, self.trains_on_left = self.is_window_open, True, False
        if not self.is_window_open:
            self.window_start = self.moment(self.statistics.by_rank()[0])
        self.place_of_batch, self.place = self.place, self.place + len(self.indices)
        self.is_batch_trained_on = self.has_batch_stepped = self.has_batch_run = self.has_batch_seeded = False
        self.is_interrupted, self.has_batch_dropped, self.logits = False, False, None

    def seed(self, seed):
        # Rule: of two batches that seed before one update, the earlier counts, as on any split.
        if self.seeds.waiting is None or self.has_batch_seeded:
            self.seeds, self.has_batch_seeded = self.seeds._replace(waiting=seed), True

    def continue_(self, ranks=None):
        raise Leave

    def break_(self):
        is_schedule_cut_off = self.has_batch_stepped and Line("schedule") in self.lines_to_come
        if self.script.accumulation > 1 and is_schedule_cut_off and self.were_scheduled[-2:-1] == [False]:
            raise InvalidScript  # the earlier micro-batches make that call, as a schedule that begins here would
        self.new_iter()
        raise Leave

    def new_iter(self):
        self.is_batch_current = False
        # Rule: a pass that trained is followed by the next epoch, on a new loader too. A peek keeps the place.
        is_peek = self.resumed_at == self.place_of_batch and not self.is_pass_trained_on
        if not is_peek or self.script.renews_loader:
            self.epoch += self.is_pass_trained_on or bool(self.resumed_at) or self.place >= self.script.samples
            self.place_of_batch, self.resumed_at = 0, None
        self.place, self.is_pass_trained_on, self.seeds = self.place_of_batch, False, self.seeds.agreed()

    def ranks_of_samples(self):
        return torch.arange(len(self.indices)) // BATCH_SIZE % self.script.processes

    # Training

    def forward(self, skips=False, failing=()):
        script, parts, self.has_batch_run = self.script, [], True
        # Rule: BatchNorm takes each loader batch by itself, or if it is synced, each turn's.
        sharers = script.processes if script.norm == "synced" else 1
        size = BATCH_SIZE * sharers if script.norm else len(self.indices)
        inputs = []
        for indices, gains in zip(self.indices.split(size), self.gains.split(size), strict=True):
            parts.append(self.model(self.data[indices], gains, bool(skips)))
            inputs.append(self.norm_inputs)
        self.logits, per_turn = torch.cat(parts), script.processes // sharers
        for turn, first in enumerate(range(0, len(inputs), per_turn) if script.norm else ()):
            batches = inputs[first : first + per_turn]
            for rank in set(range(script.processes)) - set(failing):  # Rule: a filler is its turn's first batch
                self.statistics.note_forward(turn, rank, batches[rank if rank < len(batches) else 0])

    def note_training(self):
        self.awaits_step = self.is_window_open = True
        self.is_dropped, self.trains_on_left = False, not self.is_batch_current
        self.is_batch_trained_on, self.is_pass_trained_on = True, self.place > self.place_of_batch

    def backward(self, left_out=()):
        ranks = self.ranks_of_samples()
        counts = ~torch.isin(ranks, torch.tensor(left_out))
        logits = self.take_logits()[counts]
        self.clear_leftovers()
        self.note_training()
        self.counted[self.epoch, self.place_of_batch] = Counter(ranks[counts].tolist())
        if len(logits):
            self.scaler.scale(self.loss_of(logits, self.indices[counts])).backward()
        elif len(left_out) < self.script.processes or self.gradients():
            raise InvalidScript

    skip_batch = backward

    def clear_leftovers(self):
        """Rule: after an update, the next backward starts from nothing."""
        for param, gradient in self.gradients() if self.has_leftovers else ():
            param.grad = gradient.zero_() if param in self.zeroed else None
        self.has_leftovers = False

    def failing_forward(self, failure):
        ranks, place, handler = failure
        self.forward(failing=ranks if place == NORM_PLACE else ())
        if handler == "skip_batch" or (handler == "pass" and len(ranks) < self.script.processes):
            self.backward(left_out=ranks)
        else:
            self.logits = None
            self.handle(handler)

    def failing_backward(self, failure):
        ranks, _, handler = failure
        self.forward()
        self.backward()
        others = {
            key: Counter({rank: own[rank] for rank in own.keys() - set(ranks)}) for key, own in self.counted.items()
        }
        self.zero_grad()  # Rule: an exception in backward drops the update
        self.counted, self.is_interrupted = others, True
        self.handle(handler)

    def handle(self, handler):
        if handler == "continue":
            self.zero_grad()
            raise Leave
        if handler == "stop":
            self.stop()

    def zero_grad(self, leaves_zeros=False):
        super().zero_grad(leaves_zeros)
        self.zeroed = {param for param, _ in self.gradients()}
        self.is_dropped |= self.is_window_open
        self.has_batch_dropped |= self.is_window_open
        self.close_window()

    def model_zero_grad(self):
        self.zero_grad()

    def close_window(self):
        self.is_window_open, self.counted = False, {}

    def halve_finished_gradients(self):
        for _, gradient in self.gradients():
            gradient.mul_(0.5)

    def step(self):
        is_first = self.awaits_step or not self.has_batch_stepped
        is_dropped = self.is_dropped and (
            len(self.indices) > BATCH_SIZE * self.script.processes or self.is_interrupted or not self.has_batch_dropped
        )
        if is_first and (is_dropped or not self.awaits_step):  # Rule: with no gradients of its own, it is left out
            self.optimizer.zero_grad()
        if self.scaler.is_enabled() and not self.gradients():
            raise InvalidScript
        if is_first and self.script.clip:
            self.unscale()
            nn.utils.clip_grad_norm_(self.model.parameters(), self.script.clip)
        self.step_through_scaler()
        if is_first:
            self.statistics.pool(sum(self.counted.values(), Counter()))
            self.seeds, self.zeroed = self.seeds.agreed(), set()
            self.were_scheduled.append(False)
            self.was_open_at_fetch = False
        if not self.awaits_step:  # then it is this batch's
            self.note_training()
        self.awaits_step, self.has_batch_stepped, self.is_interrupted, self.has_leftovers = False, True, False, True
        self.trains_on_left = False
        self.close_window()

    def optimizer_step(self):
        self.step()
        self.zero_grad()

    def unscale(self):
        if self.scaler.is_enabled() and not (self.is_window_open and self.gradients()):
            raise InvalidScript  # a scaler is for the gradients of its own backward
        super().unscale()

    def step_through_scaler(self):
        self.unscale()
        super().step_through_scaler()

    def schedule(self):
        super().schedule()
        if self.has_batch_stepped:
            self.were_scheduled[-1] = True

    def evaluate(self):
        if self.seeds.waiting and self.script.accumulation > 1 and not self.is_batch_trained_on:
            raise InvalidScript  # the seed would come into force inside the global batch
        self.seeds, (mean, variance) = self.seeds.agreed(), self.statistics.pool()
        if self.script.norm:
            self.model.norm.running_mean.data.copy_(mean)
            self.model.norm.running_var.data.copy_(variance)
        with torch.no_grad():
            self.evaluations.append(self.model.eval()(self.data[:5]).square().sum().item())
        self.model.train()

    evaluate_once = evaluate

    # Checkpoints

    def moment(self, statistics):
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return Moment(self.epoch, self.place, self.seeds, statistics, (self.scheduler.last_epoch, rates))

    def save(self, name=None):
        """A resume from it must be the unbroken run."""
        if not self.is_batch_current and ((self.has_batch_run and not self.is_batch_trained_on) or self.trains_on_left):
            raise InvalidScript  # it is to train on a batch of a pass that it has left, which no loader repeats
        has_no_step = STEPS.isdisjoint(order_of_steps(self.script.bodies[self.number]))
        if self.script.accumulation > 1 and has_no_step and Line("schedule") in self.lines_to_come:
            raise InvalidScript  # the earlier micro-batches have made that call, and with no step each one counts
        # Rule: a window that has not made its update is still to come, with the buffers and generators that it found.
        if self.is_window_open or self.is_interrupted or (self.has_batch_run and not self.is_batch_trained_on):
            moment = self.window_start
        elif self.is_batch_trained_on:
            moment = self.moment(self.statistics.pool())
        elif self.was_open_at_fetch and self.is_batch_current:
            moment = self.window_start
        else:
            moment = self.window_start._replace(
                epoch=self.epoch, place=self.place_of_batch, statistics=self.statistics.pool()
            )
        # Rule: a resume makes the scheduler.step() that was to follow the update and the save.
        is_after_update = self.has_batch_stepped and not self.is_window_open and not self.were_scheduled[-1]
        is_step_due, habit = is_after_update and Line("schedule") in self.lines_to_come, self.were_scheduled[-3:-1]
        is_foreseeable = not is_after_update or set(habit) <= {is_step_due}
        if name is None:  # Rule: a load takes the newest numbered one
            states = [part.state_dict() for part in (self.model, self.optimizer)]
            trained = [param.requires_grad for param in self.model.parameters()]
            self.saved = copy.deepcopy((states, trained, moment, is_step_due, self.were_scheduled, self.settings))
            self.is_save_foreseeable = is_foreseeable
            calls = self.script.bodies[self.number].count(Line("schedule")) - self.lines_to_come.count(Line("schedule"))
            may_repeat_call = (calls or self.script.accumulation > 1) and moment.place != self.place
            self.body_to_repeat = self.number if may_repeat_call else None

    def load(self):
        # No checkpoint can tell whether a script that only sometimes steps its scheduler was about to.
        if self.saved is None or not self.is_save_foreseeable:
            raise InvalidScript
        # A real script runs the same lines again on a batch that was to come. With others, it has no unbroken run.
        if (body := self.body_to_repeat) is not None:
            numbers = (max(body - 1, 0), body, min(self.number + 1, len(self.script.bodies) - 1))
            if len({order_of_steps(self.script.bodies[number]) for number in numbers}) > 1:
                raise InvalidScript
        states, trained, moment, is_step_due, self.were_scheduled, settings = copy.deepcopy(self.saved)
        later_steps = [name for body in self.script.bodies[self.number + 1 :] for name in order_of_steps(body)]
        if is_step_due and later_steps[:1] == ["schedule"]:
            raise InvalidScript  # that call may be the one that was due, or a further one
        if is_step_due and not all(map(schedules_after_step, self.script.bodies[self.number + 1 :][:1])):
            raise InvalidScript  # the script may as well have stopped stepping its scheduler before the save
        self.epoch, self.place, seeds, statistics, (self.scheduler.last_epoch, rates) = moment
        for part, state in zip((self.model, self.optimizer), states, strict=True):
            part.load_state_dict(state)
        for param, is_trained in zip(self.model.parameters(), trained, strict=True):
            param.requires_grad_(is_trained)
        for group, rate in zip(self.optimizer.param_groups, [*rates, ADAPTER_RATE], strict=False):
            group["lr"] = rate
        self.follow_settings(settings)
        if is_step_due:
            self.scheduler.step()
            self.were_scheduled[-1] = True
        self.statistics.set(statistics)
        self.seeds = seeds if self.place else seeds.agreed()
        self.zero_grad()
        self.resumed_at, self.is_pass_trained_on, self.awaits_step = self.place, False, False
        raise Leave

    def follow_settings(self, saved):
        """Rule: what the script has changed takes effect, and its schedule is wound forward from its start."""
        now, groups = self.settings, self.optimizer.param_groups
        self.optimizer.defaults["weight_decay"], self.scheduler.gamma = now["weight_decay"], now["gamma"]
        for group, rate in zip(groups, (now["lr"], ADAPTER_RATE), strict=False):
            group["weight_decay"] = now["weight_decay"]
            if (now["lr"], now["gamma"]) != (saved["lr"], saved["gamma"]):
                group["lr"] = rate * now["gamma"] ** self.scheduler.last_epoch

    def restart(self, change=None):
        self.settings.update([change] if change else [])
        self.build_scaler()
        self.load()

    def stop(self, turn=None):
        self.save()
        self.restart()

    def rerun(self):
        self.start()
        raise Leave
