"""Gives parameters what their constructor wrote to them, wherever the model's initialisers do not repeat that."""

from collections.abc import Collection, Sequence

from torch import Tensor, nn

from accel.comm.communicator import Communicator
from accel.model import empty
from accel.model.initialisers import Initialiser
from accel.model.tape import History, Step
from accel.randomness import derive
from accel.weights.whole_copies import WholeCopies


class ConstructorValues:
    """For some of a model's empty parameters. Every process must make it, before the stand-ins are in place."""

    def __init__(
        self,
        comm: Communicator,
        call: str,
        model: nn.Module,
        params: Collection[Tensor],
        initialisers: Sequence[Initialiser],
    ) -> None:
        self._lost = {param: lost for param, lost in empty.lost_writes(model).items() if param in params}
        self._makers = empty.makers(model)
        self._initialisers: dict[Tensor, list[Initialiser]] = {param: [] for param in self._lost}
        for initialiser in initialisers:
            for param in self._lost.keys() & initialiser.module.parameters():
                self._initialisers[param].append(initialiser)
        self._tapes = [*dict.fromkeys(lost.history.tape for lost in self._lost.values() if lost.history)]
        given = (tensor for tape in self._tapes for tensor in tape.given)  # each process may have drawn its own
        comm.broadcast_tensors(
            call, {f"a constructor's tensor {number}": tensor for number, tensor in enumerate(given)}
        )

    def write(self, copies: WholeCopies, seed: int) -> list[Tensor]:
        """Follows the initialisers. Returns the parameters that those have filled wrongly, and it cannot mend."""
        writes, wrong = copies.count_writes(), []
        for param, lost in self._lost.items():
            history = lost.history
            steps = history.steps() if history else []
            if writes[param] >= max(1, lost.writes) and not (history and self._goes_beyond(param, history, steps)):
                continue
            if history and steps and all(step.func for step in steps):
                copies.overwrite(param, history.replay(derive(seed, "constructor", self._tapes.index(history.tape))))
            elif writes[param]:
                wrong.append(param)
        return wrong

    def _goes_beyond(self, param: Tensor, history: History, steps: Sequence[Step]) -> bool:
        """Whether the constructor has done anything to a parameter but make the calls that accel makes too."""
        initialisers = self._initialisers[param]
        if any(call.code in history.tape.callers and call.has_options for call in initialisers):
            return True
        codes, made = {call.code for call in initialisers}, [step for step in steps if not step.is_copy]
        if len(made) == 1 and made[0].results:
            # It only came with numbers. For torch's layers those are meant; in others, initialisers replace them.
            maker = self._makers[param]
            is_container = isinstance(maker, nn.ParameterList | nn.ParameterDict)
            return type(maker).__module__.startswith("torch.nn.") and not is_container
        return any(codes.isdisjoint(step.callers) for step in made)
