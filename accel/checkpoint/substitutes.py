"""Other weights in a checkpoint's weights files, such as an average, with the trained ones kept for a resume."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from accel.checkpoint import codec, weights
from accel.checkpoint.format import STATE_TENSORS, Content, model_file
from accel.errors import AccelError

_KEY = "trained_weights"


def put_in(content: Content, models: Sequence[nn.Module], substitutes: Mapping[Tensor, Tensor]) -> None:
    """`substitutes` has a tensor for some of the models' parameters and buffers."""
    known = {tensor for model in models for tensor in (*model.parameters(), *model.buffers())}
    pairs = substitutes.items() if isinstance(substitutes, Mapping) else [(None, None)]
    if not all(own in known and isinstance(new, Tensor) and new.shape == own.shape for own, new in pairs):
        raise AccelError(
            "save() needs weights= to map parameters or buffers of a model that is set up to tensors of their shape, "
            "as dict(zip(model.parameters(), average.parameters())) does."
        )
    trained = []
    for number, model in enumerate(models):
        file = content.tensors[model_file(number)]
        entries = {key: own for key, own in weights.own_entries(model).items() if key in file and own in substitutes}
        trained.append({key: file[key] for key in entries})
        file |= {key: substitutes[own] for key, own in entries.items()}
    content.state[_KEY] = codec.encode(trained, _KEY, content.tensors[STATE_TENSORS])


def take_out(outline: Content) -> None:
    """Turns a checkpoint's outline into that of the run that saved it."""
    node, tensors = outline.state.pop(_KEY, []), outline.tensors[STATE_TENSORS]
    for number, trained in enumerate(codec.outline(node, tensors)):
        outline.tensors[model_file(number)] |= trained
    for name in codec.tensor_names(node):
        del tensors[name]
