"""What a hook can answer to."""

from typing import TYPE_CHECKING, Any

from accel.errors import AccelError

if TYPE_CHECKING:
    from accel.runner.loop import Runner


class Hook:
    """The base of a runner's hooks. Override the events that matter, each of which gets the runner.

    Every process calls each event. A hook that also has `state_dict` and `load_state_dict` is saved in checkpoints.

    Attributes:
        priority: The hook with the lowest goes first.
        per_process: Whether each process gets its own saved state back, as for `Accelerator.register`.

    Example:
        >>> class Unfreeze(accel.runner.Hook):
        ...     def on_update(self, runner):
        ...         if runner.updates == 1000:
        ...             runner.model.requires_grad_(True)
    """

    priority = 50
    per_process = True

    def on_attach(self, runner: "Runner") -> None:
        """Called once, when the runner has been made and has set up its models."""

    def on_restore(self, runner: "Runner") -> None:
        """Called when `fit` has set up its loaders: the moment to load a checkpoint."""

    def on_fit_start(self, runner: "Runner") -> None:
        """Called before `fit`'s first batch, once any checkpoint is loaded."""

    def on_batch_end(self, runner: "Runner") -> None:
        """Called after each micro-batch's `optimizer_step`, and before the schedulers advance."""

    def on_update(self, runner: "Runner") -> None:
        """Called when the weights have changed and the schedulers have advanced."""

    def on_update_end(self, runner: "Runner") -> None:
        """Called after `on_update` and any evaluation that was due: the moment to save."""

    def on_evaluation_start(self, runner: "Runner") -> None:
        """Called before each evaluation: the moment to choose `runner.evaluated_model`."""

    def on_evaluation_end(self, runner: "Runner") -> None:
        """Called after each evaluation, also one that raised."""

    def on_record(self, runner: "Runner", record: dict[str, float]) -> None:
        """Called when a row has joined `runner.history`.

        Args:
            runner: The runner.
            record: That row, which is the same on every process.
        """

    def on_epoch_end(self, runner: "Runner") -> None:
        """Called after an epoch's last batch, and its evaluation if it has one."""

    def on_save(self, runner: "Runner") -> None:
        """Called before `runner.save` writes: the moment to combine state that any process count is to load."""

    def on_fit_end(self, runner: "Runner") -> None:
        """Called as `fit` ends, also after an early stop, but not after an error."""

    def close(self) -> None:
        """Called as `fit` returns or raises, to release files and the like. Other processes may be gone."""


def positive(hook: str, **numbers: Any) -> None:
    """Raises unless each of the arguments of `hook` is None or a number above 0."""
    for name, number in numbers.items():
        if number is not None and (isinstance(number, bool) or not isinstance(number, int | float) or not number > 0):
            raise AccelError(f"{hook} got {name}={number!r}. It must be a number above 0.")
