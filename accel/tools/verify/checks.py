"""Chooses the runs that `accel verify` makes, and draws its conclusions from them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from accel.tools.diff.finding import counted
from accel.tools.trial.launcher import Run, ScriptFailedError, Trial
from accel.tools.trial.probe import Plan
from accel.tools.verify import comparing
from accel.tools.verify.comparing import CAUSES, FIRST_UPDATES, Comparison, Walk
from accel.tools.verify.probe import AFTER_SAVE, VerifyProbe

_ALONE = {"tensor_parallel": 1, "shard_size": None}
_BY_THE_SPLIT = ("data", "gradient", "loss", "weights", "random draws", "skip")
_SPLITS_ITSELF = (
    "it splits the data by itself, so its updates cannot be kept the same. With one whole loader for set_up_loader, "
    "and the key global_batch_size, they can"
)


class _Attempt(NamedTuple):
    """A run on several processes, and how it compares with the one on one."""

    plan: Plan
    run: Run
    walk: Walk

    @property
    def is_in_turns(self) -> bool:
        return "in_turns" in self.plan.options

    @property
    def is_same(self) -> bool:
        return self.run.failure is None and self.walk.parting is None and self.walk.compared > 0


class Checks:
    def __init__(self, trial: Trial, nproc: int, updates: int | None, keys: dict[str, Any]) -> None:
        self._trial, self._nproc, self._keys = trial, nproc, keys
        first = Plan(updates or FIRST_UPDATES, keys | _ALONE, options={"may_go_on": updates is None})
        self._one = one = trial.run_afresh("on 1 process", VerifyProbe, first, 1)
        self._of_one = comparing.read(one)
        self._has_loader = any(batch.epoch is not None for own in self._of_one[:1] for batch in own.micro_batches)
        # Where the script has ended by itself, a run that goes on for longer differs too.
        self._updates = one.main.updates + (not one.main.was_cut_short)
        self._reference = Plan(self._updates, first.keys), one, 1  # the unbroken run that a resume is held to
        self._is_repeatable: Comparison | None = None

    def describe_changes(self) -> list[str]:
        """How the runs were not quite what the script makes by itself."""
        found = self._one.main.found
        notes = [*self._trial.notes]
        if not found.get("is_seeded"):
            notes.append("The script sets no seed, so each run was given the same one.")
        if found["syncs_batchnorm"]:
            notes.append("sync_batchnorm was off, as its statistics depend on the process count.")
        return notes

    # One process against several

    def processes(self) -> Comparison:
        attempts, obstacle = self._make_attempts()
        as_given = next((own for own in attempts if not own.is_in_turns), attempts[0]) if obstacle else attempts[0]
        best = next((attempt for attempt in attempts if attempt.is_same), as_given)
        if best.run.failure is not None:
            return self._explain_failure(best.run)
        self._reference = best.plan, best.run, self._nproc
        if best.is_same:
            return self._compare_rest(best)
        if best.walk.parting is None:
            return Comparison("processes", "not checked", f"On {self._nproc} processes the script makes no update.")
        if (repeat := self._repeat()).verdict == "different":
            return repeat
        return self._explain_parting(best, [attempt for attempt in attempts if attempt is not best], obstacle)

    def _make_attempts(self) -> tuple[list[_Attempt], str | None]:
        """One run on several processes, or two where that may be unfair. Also why both may differ with no fault."""
        found = self._one.main.found
        has_size = any(found["config"].values())
        in_turns = self._has_loader and not has_size and not found.get("is_sharded")
        attempts = [first := self._attempt(in_turns=in_turns)]
        is_sharded = found.get("is_sharded") or first.run.main.found.get("is_sharded")
        splits = self._splits_batch(first) or not self._has_loader or (is_sharded and not has_size)
        may_be_unfair = splits or (in_turns and (found.get("accumulates") or first.run.failure))
        if may_be_unfair and not first.is_same and (in_turns or not is_sharded):
            attempts.append(second := self._attempt(in_turns=not in_turns))
            if in_turns and first.run.failure and not second.run.failure:
                return attempts, "its updates grow with the process count. Set global_batch_size"
            splits = splits or comparing.has_as_many_batches(self._of_one, second.run)
        if first.run.main.found.get("has_own_synced_batchnorm"):
            return attempts, "its SyncBatchNorm takes statistics that depend on the process count"
        return attempts, _SPLITS_ITSELF if splits else None

    def _splits_batch(self, attempt: _Attempt) -> bool:
        sizes = zip(self._one.main.found["batch_sizes"], attempt.run.main.found.get("batch_sizes", []), strict=False)
        return any(alone != there for alone, there in sizes)

    def _explain_parting(self, best: _Attempt, others: list[_Attempt], obstacle: str | None) -> Comparison:
        """Past an obstacle, only what no split of the data could change is a finding."""
        parting, nproc = best.walk.parting, self._nproc
        assert parting is not None
        cause = comparing.cause_on_processes(best.walk, nproc)
        if obstacle is None or cause == "scale" or parting.what not in _BY_THE_SPLIT:
            return comparing.parted("processes", self._name_runs(), parting, cause)
        is_exact_multiple = any(own.walk.parting and comparing.is_scaled(own.walk, nproc, 0.05) for own in others)
        if is_exact_multiple and comparing.is_scaled(best.walk, nproc, tolerance=0.25):
            return comparing.parted("processes", self._name_runs(), parting, "scale")
        if rate := comparing.find_other_rate(self._of_one, comparing.read(best.run)):
            return comparing.parted("processes", self._name_runs(), rate, "rate")
        return Comparison("processes", "not checked", f"The gradients on {nproc} processes, as {obstacle}.")

    def _name_runs(self) -> str:
        return f"The runs on 1 process (A) and on {self._nproc} (B)"

    def _attempt(self, *, in_turns: bool) -> _Attempt:
        options = {"in_turns": self._one.main.found["batch_sizes"]} if in_turns else {}
        plan = Plan(self._updates, self._keys, options=options)
        title = f"on {self._nproc} processes" + (", in turns" if in_turns else "")
        run = self._trial.run(title, VerifyProbe, plan, self._nproc)
        records = [self._of_one, comparing.read(run)]
        if self._one.main.found.get("accumulates") and not in_turns:
            records = [*map(comparing.without_batches, records)]
        return _Attempt(plan, run, comparing.walk(*records))

    def _explain_failure(self, run: Run) -> Comparison:
        """accel refuses datasets that differ between processes, which is a finding. Any other failure is an error."""
        if (refusal := next(filter(None, (facts.found.get("refused_data") for facts in run.facts)), None)) is None:
            raise ScriptFailedError(f"The script runs on 1 process, and fails on {self._nproc}. {run.failure}")
        if (repeat := self._repeat()).verdict == "different":
            return repeat
        summary = f"On {self._nproc} processes, set_up_loader refuses the data before update 1: {refusal}"
        return Comparison("processes", "different", summary, 1, "data", cause=CAUSES["data"])

    def _compare_rest(self, attempt: _Attempt) -> Comparison:
        """For runs whose updates so far are the same."""
        run, walk, runs = attempt.run, attempt.walk, self._name_runs()
        if later := comparing.find_later_rate(self._one, run):
            summary = f"{runs} have different schedules, so their learning rates part later: {later}."
            return Comparison("processes", "different", summary, what="learning rate", cause=CAUSES["rate"])
        if (shorter := _find_shorter(self._one.main.updates, run.main.updates, self._updates)) is not None:
            summary = f"{runs} part at update {shorter + 1}, which only one of them makes."
            return Comparison("processes", "different", summary, shorter + 1, "length", cause=CAUSES["length"])
        if unlike := comparing.find_unlike_variable(self._one, run, walk):
            summary = f"{runs} part at update {unlike[0]}: {unlike[1]}."
            return Comparison("processes", "different", summary, unlike[0], "variable", cause=CAUSES["paced"])
        result = _same("processes", f"1 and {self._nproc} processes", walk)
        rates = {repr(update.options) for update in self._of_one if update.group == self._of_one[0].group}
        if len(rates) > 1 and self._one.main.was_cut_short and not self._one.main.found.get("schedules"):
            result.left_out.append(f"The rates after update {walk.last}, as the script sets them by hand.")
        if attempt.is_in_turns and not self._has_loader:
            result.left_out.append(
                "The other ranks' data, as with no loader each draws its own. Only rank 0's counted."
            )
        elif attempt.is_in_turns and self._splits_batch(attempt):
            result.notes.append(
                "The script's batch size depends on the process count, and with it any random draws and BatchNorm's "
                "statistics. So the processes took turns at one process's batches."
            )
        elif attempt.is_in_turns:
            result.notes.append(
                "The script's update grows with the process count, so the processes took turns at one process's. "
                "Set global_batch_size to hold it."
            )
        return result

    def _repeat(self) -> Comparison:
        """Runs the script on one process again, to tell chance from the process count."""
        if self._is_repeatable is None:
            plan = Plan(self._one.main.updates, self._keys | _ALONE)
            walk = comparing.walk(self._of_one, comparing.read(self._trial.run("on 1 again", VerifyProbe, plan, 1)))
            self._is_repeatable = _compare_repeats(walk, 1)
        return self._is_repeatable

    # An unbroken run against one that is stopped and resumed

    def resume(self, more_arguments: Sequence[str]) -> Comparison:
        plan, whole, nproc = self._reference
        if self._is_repeatable is not None and self._is_repeatable.verdict == "different":
            return _no_resume("the script does not repeat itself")
        if (stop := _plan_stop(plan, whole)) is None:
            return _no_resume(_explain_no_save(whole))
        stopped = self._trial.run("until it is stopped", VerifyProbe, stop, nproc)
        if stopped.failure is not None and not stopped.main.was_asked_to_stop:
            raise ScriptFailedError(f"The script has failed. {stopped.failure}")
        update, windows = (stopped.main.found["saves"] or [(0, 0)])[-1]
        if not 0 < update < whole.main.updates:
            return _no_resume(_explain_no_save(whole))
        unbroken, before = comparing.read(whole), comparing.read(stopped)[:windows]
        if (repeat := _compare_repeats(comparing.walk(unbroken, before), nproc)).update:
            return repeat
        rest = dataclasses.replace(plan, updates=plan.updates - update)
        title = f"resumed after update {update}"
        resumed = self._trial.run(title, VerifyProbe, rest, nproc, files=stopped.files, more_arguments=more_arguments)
        if resumed.failure is not None and (more_arguments or "has_loaded" in resumed.main.found):
            raise ScriptFailedError(f"The script fails as it resumes after update {update}. {resumed.failure}")
        if not resumed.main.found.get("has_loaded"):
            return _no_resume("the script does not load what it has saved. If that takes an option, use --resume-with")
        latest, saved_at = update, stopped.main.found["saved_at"]
        loaded = [saved_at[path] for path in resumed.main.found["loaded"] if path in saved_at]
        update, windows = max(loaded, default=(update, windows))
        walk = comparing.walk(unbroken, [*before[:windows], *comparing.read(resumed)], exact_from=windows)
        result = self._compare_resume(stopped, resumed, walk, (update, windows), update + rest.updates)
        if update < latest:
            result.notes.append(f"The script has loaded its save of update {update}, and its latest was of {latest}.")
        return result

    def _compare_resume(self, stopped: Run, resumed: Run, walk: Walk, save: tuple[int, int], limit: int) -> Comparison:
        (update, windows), whole = save, self._reference[1]
        runs = f"The unbroken run (A) and the one resumed after update {update} (B)"
        lost = comparing.find_lost_variables(whole, stopped, resumed, update)
        if (parting := walk.parting) is not None:
            cause = {"data": "place", "learning rate": "schedule", "optimizer": "schedule"}.get(parting.what, "state")
            result = comparing.parted("resume", runs, parting, cause)
        elif altering := [how for how, alters in lost.items() if alters]:
            summary = f"{runs} part at update {update + 1}: {altering[0]}."
            result = Comparison("resume", "different", summary, update + 1, "variable", cause=CAUSES["state"])
            del lost[altering[0]]
        elif (shorter := _find_shorter(whole.main.updates, update + resumed.main.updates, limit)) is not None:
            summary = f"{runs} part at update {shorter + 1}, which only one of them makes."
            cause = CAUSES["end" if shorter == whole.main.updates else "place"]
            result = Comparison("resume", "different", summary, shorter + 1, "length", cause=cause)
        elif walk.compared <= windows:
            result = _no_resume("two runs drift apart before it. Try --set bitwise=true")
        else:
            result = _same("resume", f"Stopped and resumed after update {update}", walk)
        if lost:
            result.notes.append(f"Not restored by the resume: {'; '.join(lost)}.")
        return result


def _same(name: Any, title: str, walk: Walk) -> Comparison:
    result = Comparison(name, "same", f"{title}: {walk.describe()}.", gap=walk.gap, updates_compared=walk.last)
    if walk.has_drifted:
        result.notes.append(
            f"After update {walk.last}, training amplifies the rounding too far to judge. To go on, try "
            "--set bitwise=true."
        )
    return result


def _compare_repeats(walk: Walk, nproc: int) -> Comparison:
    if walk.parting is None:
        return _same("repeat", "Twice", walk)
    runs = "Two runs, A and B, on " + ("1 process" if nproc == 1 else f"{nproc} processes")
    return comparing.parted("repeat", runs, walk.parting, "unseeded")


def _find_shorter(first: int, second: int, limit: int) -> int | None:
    return None if min(first, limit) == min(second, limit) else min(first, second)


def _plan_stop(plan: Plan, whole: Run) -> Plan | None:
    """As late as leaves a few updates to compare, since some faults show only after the first epoch."""
    found, last = whole.main.found, whole.main.updates
    latest = max(last - AFTER_SAVE, last // 2)
    saves = [update for update, _ in found["saves"] if 0 < update < last]
    if found["handled_signals"] >= last - 1 and latest > 2 and "has_loaded" in found:  # as in a preemption
        return dataclasses.replace(plan, updates=last, options=plan.options | {"signal_at": latest - 1})
    if not saves:
        return None
    return dataclasses.replace(plan, updates=max([update for update in saves if update <= latest] or saves[:1]) + 1)


def _explain_no_save(whole: Run) -> str:
    found, updates = whole.main.found, counted(whole.main.updates, "update")
    if "has_loaded" not in found and not found["saves"]:
        return f"the script neither loads nor saves a checkpoint in {updates}"
    return f"the script saves no checkpoint before the last of {updates}. Raise --updates, or have it save sooner"


def _no_resume(reason: str) -> Comparison:
    return Comparison("resume", "not checked", f"A resume, as {reason}.")
