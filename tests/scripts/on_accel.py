"""A script as its author would run it on accel: each body once for each micro-batch, on every process."""

import itertools
import math

import torch
from torch.utils.data import DataLoader

from tests.scripts.lines import BACKWARDS, BATCH_SIZE, ONCE, STEPS
from tests.scripts.runs import STARTING_SEED, Failure, Leave, Run, build_loader, draw_mask


class PlainestDraws:
    """The second oracle, for values that accel draws in its own way: those of a script that seeds once, and then only
    loops over one loader, on one process. Any other script must draw the same for the same seed and pass.
    """

    def __init__(self, make, script):
        self._make, self._script, self._epochs = make, script, {}

    def __call__(self, seed, epoch):
        if (seed, epoch) not in self._epochs:
            drawn = self._draw(seed, epoch)
            assert sorted(drawn[0].tolist()) == [*range(self._script.samples)], "an epoch is no permutation"
            for other in self._epochs.values():
                # A few samples have few orders.
                alike = [*map(torch.equal, drawn, other)][self._script.samples < 12 :]
                assert not any(alike), f"seed {seed}, epoch {epoch} repeats the draws of one of {[*self._epochs]}"
            self._epochs[seed, epoch] = drawn
        return self._epochs[seed, epoch]

    def _draw(self, seed, epoch):
        acc = self._make(seed=STARTING_SEED if self._script.seeds_at == "the config" else None)
        torch.manual_seed(seed)
        loader = acc.set_up_loader(build_loader(self._script))
        loader.set_epoch(epoch)
        batches = [(indices, augmentation, draw_mask(len(indices))) for indices, augmentation in loader]
        acc.close()
        return [*map(torch.cat, zip(*batches, strict=True))]


class AccelRun(Run):
    def __init__(self, script, make, directory):
        super().__init__(script)
        self.make, self.directory = make, directory
        self.of_earlier_runs = set()
        self.start()

    def start(self, earlier=None):
        script = self.script
        torch.seed()  # as a new process has it
        self.seed_if_at("the top")
        self.acc = self.make(
            # With no accumulation, the script is left free to accumulate by itself.
            global_batch_size=script.global_batch_size if script.accumulation > 1 else None,
            clip_grad_norm=script.clip,
            sync_batchnorm=script.norm == "synced",
            seed=STARTING_SEED if script.seeds_at == "the config" else None,
        )
        self.build()
        if earlier is not None:  # a restarted script builds the model as it was
            self.model.to(earlier.adapter.weight.dtype)
            for param, is_trained in zip(self.model.layers.parameters(), self.trained_at_save, strict=True):
                param.requires_grad_(is_trained)
        self.scheduler = None if script.has_late_scheduler else self.build_scheduler()
        self.seed_if_at("before set_up")
        self.acc.set_up(self.model, self.optimizer, self.scheduler)
        self.scheduler = self.scheduler or self.build_scheduler()
        self.seed_if_at("after set_up")
        self.validation = self.acc.set_up_loader(DataLoader(self.data[:5], BATCH_SIZE), train=False)
        self.loader = None if script.renews_loader else self.acc.set_up_loader(build_loader(script))
        self.seed_if_at("after set_up_loader")
        self.batches = iter(())

    def seed_if_at(self, place):
        if place == self.script.seeds_at:
            torch.manual_seed(STARTING_SEED)

    def run_body(self, body, samples):
        turns = math.ceil(samples / (BATCH_SIZE * self.script.processes))
        before_backward = [*itertools.takewhile(lambda line: line.name not in BACKWARDS | STEPS, body)]
        for self.turn in range(turns):
            self.fetch()
            self.has_scheduled = False
            self.is_last_turn = self.turn == turns - 1
            try:
                for place, line in enumerate(body):
                    its_turn = self.turn == 0 if place < len(before_backward) else self.is_last_turn
                    if its_turn or line.name not in ONCE:
                        self.run_line(line)
            except Leave as leave:
                if leave.args:
                    return

    def fetch(self):
        self.indices, augmentation = next(self.batches, None) or next(self.new_iter(), None) or next(self.new_iter())
        self.gains = augmentation * draw_mask(len(self.indices)) if self.script.seeds_at else None
        self.logits = None

    def new_iter(self):
        if self.script.renews_loader:
            self.loader = self.acc.set_up_loader(build_loader(self.script))
        self.batches = iter(self.loader)
        return self.batches

    def seed(self, seed):
        torch.manual_seed(seed)

    def forward(self, skips=False, **failures):
        self.logits = self.model(self.data[self.indices], self.gains, bool(skips), **failures)

    def take_loss(self):
        if self.logits is None:  # on a process that has run past another's `continue`
            self.forward()
        return self.loss_of(self.take_logits(), self.indices)

    def backward(self):
        if self.script.backward == "backward_step":
            self.acc.backward_step(self.take_loss(), reduction="sum" if self.script.loss == "declared sum" else None)
        else:
            self.scaler.scale(self.take_loss()).backward()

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
                raise Leave from None
            elif handler == "stop":
                self.stop(self.turn)

    def failing_backward(self, failure):
        self.failing_forward(failure, "fails_backward")

    def halve_finished_gradients(self):
        if self.acc.finish_gradients():
            for _, gradient in self.gradients():
                gradient.mul_(0.5)

    def step(self):
        self.step_through_scaler()

    def optimizer_step(self):
        if self.scaler.is_enabled():
            self.step_through_scaler()
            self.optimizer.zero_grad()
        else:
            self.acc.optimizer_step()

    def schedule(self):
        super().schedule()
        self.has_scheduled = True

    def continue_(self, ranks=None):
        if ranks is None or self.acc.rank in ranks:
            raise Leave

    def break_(self):
        self.new_iter()
        raise Leave("the loop")

    def evaluate(self):
        self.model.eval()
        with torch.no_grad():
            results = [self.model(x) for x in self.validation]
        self.model.train()
        self.evaluations.append(self.validation.gather(results).square().sum().item())

    evaluate_once = evaluate

    def save(self, name=None):
        if self.has_scheduled:  # a real script's saves on either side of scheduler.step() are two lines
            self.acc.save(self.directory, keep=self.script.keep, name=name)
        else:
            self.acc.save(self.directory, name=name, keep=self.script.keep)
        if name is None:
            self.trained_at_save = [param.requires_grad for param in self.model.layers.parameters()]
        if self.acc.is_main:
            assert self.of_earlier_runs <= self.checkpoints(), "an earlier run's checkpoint is gone, or changed"
            own = [folder for folder in self.directory.glob("ckpt-*") if _contents(folder) not in self.of_earlier_runs]
            assert len(own) <= (self.script.keep or len(own)), "keep= has left too many"

    def checkpoints(self):
        return {_contents(folder) for folder in self.directory.glob("[!.]*") if folder.is_dir()}

    def load(self):
        assert self.acc.load(self.directory)
        if self.loader is None:
            self.loader = self.acc.set_up_loader(build_loader(self.script))
        self.batches = iter(self.loader)
        raise Leave("the loop")

    def restart(self, change=None):
        has_adapter = len(self.optimizer.param_groups) > 1
        self.acc.close()
        self.settings.update([change] if change else [])
        self.start(self.model)
        if has_adapter:
            self.add_param_group()
        self.load()

    def stop(self, turn):
        if self.turn == turn or self.is_last_turn:
            self.save()
            self.restart()

    def rerun(self):
        """The script is started again, with no load."""
        self.acc.close()
        self.of_earlier_runs = self.checkpoints() if self.acc.is_main else set()
        self.start()
        raise Leave("the loop")


def _contents(folder):
    return frozenset((file.name, file.read_bytes()) for file in folder.iterdir())
