"""What a hook can answer to."""

from typing import TYPE_CHECKING, Any

from accel.errors import AccelError

if TYPE_CHECKING:
    from accel.runner.loop import Runner


class Hook:
    """Every process calls these, on the hooks of lowest `priority` first.

    A hook that also has `state_dict` and `load_state_dict` is saved in checkpoints, from rank 0.
    """

    priority = 50

    def on_attach(self, runner: "Runner") -> None:
        """The runner has set up its models."""

    def on_restore(self, runner: "Runner") -> None:
        """`fit` has set up its loaders: the moment to load a checkpoint."""

    def on_fit_start(self, runner: "Runner") -> None:
        """Any checkpoint is loaded."""

    def on_batch_end(self, runner: "Runner") -> None:
        """After each micro-batch's `optimizer_step`, and before the schedulers advance."""

    def on_update(self, runner: "Runner") -> None:
        """The weights have changed, and the schedulers have advanced."""

    def on_update_end(self, runner: "Runner") -> None:
        """Any evaluation that the update was due is done too: the moment to save."""

    def on_evaluation_start(self, runner: "Runner") -> None: ...

    def on_evaluation_end(self, runner: "Runner") -> None: ...

    def on_record(self, runner: "Runner", record: dict[str, float]) -> None:
        """A row has joined `runner.history`. It is the same on every process."""

    def on_epoch_end(self, runner: "Runner") -> None: ...

    def on_save(self, runner: "Runner") -> None:
        """A checkpoint is about to be written: the moment to bring any per-process state to rank 0."""

    def on_fit_end(self, runner: "Runner") -> None:
        """Also after an early stop, but not after an error."""

    def close(self) -> None:
        """`fit` is returning or raising. Other processes may be gone."""


def positive(hook: str, **numbers: Any) -> None:
    for name, number in numbers.items():
        if number is not None and (isinstance(number, bool) or not isinstance(number, int | float) or not number > 0):
            raise AccelError(f"{hook} got {name}={number!r}. It must be a number above 0.")
