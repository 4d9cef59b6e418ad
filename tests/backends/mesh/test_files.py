"""A model goes from files onto a mesh and back, without being whole in any process."""

import pytest
import torch

from tests.backends.mesh.models import LAYOUTS, on_each, on_four
from tests.support.toys import forbid_warnings, gap
from tests.weights.models import built_empty, causal_lm, loss_of, train_plainly
from tests.weights.test_hugging_face import check_lora, check_round_trip, lora_llama

pytestmark = pytest.mark.torch_version


@on_each()
def test_from_save_pretrained_to_from_pretrained(make, layout, tmp_path):
    check_round_trip(make(**LAYOUTS[layout]), tmp_path, "Llama")


@on_each(["tensor and sharded"])
def test_a_lora_model(make, layout, tmp_path):
    check_lora(make(**LAYOUTS[layout]), tmp_path)


@on_four
def test_init_weights_gives_the_same_numbers_on_each(make):
    def initial(**config):
        with make(**config) as acc:
            model, _ = built_empty(acc, causal_lm)
            acc.init_weights(model)
            return acc.state_dict(model)

    expected = initial(backend="cpu")
    assert [gap(initial(**layout), expected) for layout in LAYOUTS.values()] == [0] * len(LAYOUTS)


@pytest.mark.slow
@pytest.mark.parametrize("is_lora", [False, True])
@on_four
def test_a_sharded_checkpoint_goes_from_layout_to_layout(make, is_lora, tmp_path):
    build = lora_llama if is_lora else causal_lm
    layouts, plain = [{"backend": "cpu"}, *LAYOUTS.values(), {"backend": "cpu"}], build()
    forbid_warnings()
    for number, layout in enumerate(layouts):
        with make(**layout, batches_per_update=4) as acc:
            model, _ = built_empty(acc, build)
            if acc.is_main and not number:
                torch.save(plain.state_dict(), tmp_path / "start.pt")
            if is_lora or not number:
                acc.load_weights(model, tmp_path / "start.pt")
            assert (acc.load(tmp_path / "run") is None) == (number == 0)
            for _ in range(4 // acc.data_size):
                acc.backward_step(loss_of(model))
                step = acc.optimizer_step()
            assert (step.updated, step.index) == (True, number + 1)
            acc.save(tmp_path / "run", sharded=True, blocking=number % 2 == 0, frozen=not is_lora)
            weights = acc.state_dict(model)
    train_plainly(plain, len(layouts))
    assert gap(weights, plain) < 1e-5 < gap(build(), plain)
