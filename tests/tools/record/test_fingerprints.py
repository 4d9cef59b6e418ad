"""The numbers in a record, against NumPy's, and on every split."""

import base64
import functools

import numpy
import pytest
import torch
from torch import nn

from tests.support.pool import on
from tests.support.toys import gap
from tests.tools.record.runs import alone, finding, is_main, lines_of, run, train_on

SHAPES = [(), (1,), (2, 3), (7, 111), (1031, 521), (0, 4)]  # one is cut into portions, and none is a whole block


def tensors(seed, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def sketches(line, kind):
    """As docs/exact-runs.md gives the format."""
    return numpy.frombuffer(base64.b64decode(line[kind]), [("bits", "<u4"), ("norm", "<f4"), ("projections", "<f4", 2)])


def given_run(make, record):
    train_on(make, record, tensors(0, SHAPES[:-1]), [tensors(1, SHAPES[:-1]), tensors(2, SHAPES[:-1])])


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    given_run(alone, path := tmp_path_factory.mktemp("record") / "reference")
    return path


@on(2, 3, backends=["ddp", "fsdp"])
def test_equal_bits_are_seen_as_equal_on_any_split(make, reference, tmp_path):
    for shards in (False, True):
        given_run(functools.partial(make, shard_optimizer=shards), tmp_path / str(shards))
        assert not is_main() or finding(reference, tmp_path / str(shards))["verdict"] == "identical"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64])
def test_norms_are_the_tensors_own(tmp_path, dtype):
    initial, gradients = ([tensor.to(dtype) for tensor in tensors(seed)] for seed in (0, 1))
    initial[3] = initial[3].T.contiguous().T
    train_on(alone, tmp_path / "record", initial, [gradients])
    (line,) = lines_of(tmp_path / "record")
    stepped = [own - given / 2 for own, given in zip(initial, gradients, strict=True)]
    for kind, expected in {"initial_weights": initial, "gradients": gradients, "weights": stepped}.items():
        norms = [numpy.linalg.norm(value.to(torch.complex128).numpy().ravel()) for value in expected]
        assert sketches(line, kind)["norm"] == pytest.approx(norms, rel=1e-5)


def test_projections_estimate_a_distance(tmp_path):
    shapes = [(size,) for size in range(1000, 9000, 40)]
    train_on(alone, tmp_path / "record", tensors(0, shapes), [tensors(1, shapes)])
    sketch = sketches(lines_of(tmp_path / "record")[0], "gradients")
    assert ((sketch["projections"] / sketch["norm"][:, None]) ** 2).mean() == pytest.approx(1, abs=0.2)


def test_one_bit_shows_and_two_do_not_cancel(reference, tmp_path):
    for name, changes in {"one": {77777: 1}, "two": {5: 1, 6: -1}, "far apart": {5: 1, 4096 + 5: -1}}.items():
        initial, first, second = (tensors(seed, SHAPES[:-1]) for seed in range(3))
        for place, change in changes.items():
            second[4].view(-1).view(torch.int32)[place] += change
        train_on(alone, tmp_path / name, initial, [first, second])
        found = finding(reference, tmp_path / name)
        assert found["verdict"] == "rounding"
        assert found["notes"][0].startswith("The first bits differ at update 2: the gradient of tensors.4")


def test_sparse_unused_and_added_parameters(tmp_path):
    for sparse in (False, True):
        with alone(record=tmp_path / str(sparse), seed=0) as acc:
            model = nn.ModuleList([nn.Embedding(9, 2, sparse=sparse), nn.Linear(2, 2), nn.Linear(2, 2)])
            optimizer = torch.optim.SGD(model[:2].parameters(), lr=torch.tensor(0.5))
            acc.set_up(model, optimizer)
            for update in range(2):
                if update:
                    optimizer.add_param_group({"params": [*model[2].parameters(), nn.Parameter(torch.ones(1))]})
                acc.backward_step(model[0](torch.tensor([1, 4, 4])).sum())
                acc.optimizer_step()
    assert finding(tmp_path / "False", tmp_path / "True")["verdict"] == "identical"
    norms = [sketches(line, "gradients")["norm"].tolist() for line in lines_of(tmp_path / "True")]
    assert norms == [pytest.approx([10**0.5, *[0] * count]) for count in (2, 5)]


def test_a_record_changes_nothing_of_the_run(tmp_path):
    assert gap(run(alone, None), run(alone, tmp_path / "record")) == 0
