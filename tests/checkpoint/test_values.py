"""Whatever `save` accepts, `load` returns. What it refuses leaves the earlier checkpoints."""

import collections
import enum
import os
import pathlib
import sys
from unittest import mock

import numpy
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from omegaconf import OmegaConf
from torch import nn

import accel
from accel import AccelError
from accel.checkpoint import codec, format
from tests.support.pool import on
from tests.support.toys import toy


@pytest.fixture
def acc():
    with accel.get_accelerator("cpu") as acc:
        yield acc


def picture(value):
    """What must come back, in a form that == compares exactly."""
    if isinstance(value, numpy.ma.MaskedArray):
        return "masked", picture(value.data), picture(value.mask)
    if isinstance(value, numpy.ndarray | numpy.generic):
        return type(value), value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, torch.Tensor):
        return value.dtype, value.layout, value.shape, repr(value.to_dense().tolist())
    if isinstance(value, dict):
        return type(value), [(picture(key), picture(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(picture(item)) for item in value)
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", None), [picture(item) for item in value]
    return type(value), hex(value) if type(value) is int else repr(value)


TEXTS = st.text(st.sampled_from("a/#1\0é\ud83d\ude00\udc80"), max_size=3)
NUMPY_TYPES = st.one_of(
    arrays.boolean_dtypes(),
    arrays.integer_dtypes(),
    arrays.floating_dtypes(),
    arrays.complex_number_dtypes(),
    arrays.unicode_string_dtypes(max_len=2),
    arrays.byte_string_dtypes(max_len=2),
)
SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_side=2)
TORCH_TYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float8_e5m2, torch.float64, torch.complex64]
TENSORS = st.builds(
    lambda array, dtype: torch.from_numpy(array).to(dtype).permute(tuple(reversed(range(array.ndim)))),
    arrays.arrays("int8", SHAPES),
    st.sampled_from(TORCH_TYPES),
)
KEYS = st.recursive(
    st.one_of(
        st.none(),
        st.booleans(),
        st.integers(),
        st.floats(allow_nan=False),
        TEXTS,
        TEXTS.map(numpy.str_),
        TEXTS.map(pathlib.Path),
        st.binary(max_size=2),
        st.binary(max_size=2).map(numpy.bytes_),
    ),
    lambda keys: st.tuples(keys, keys) | st.frozensets(keys, max_size=2),
    max_leaves=3,
)
VALUES = st.recursive(
    st.one_of(KEYS, st.floats(), NUMPY_TYPES.flatmap(arrays.from_dtype), arrays.arrays(NUMPY_TYPES, SHAPES), TENSORS),
    lambda values: st.one_of(
        st.builds(
            lambda kind, items: kind(items),
            st.sampled_from([list, tuple, collections.deque]),
            st.lists(values, max_size=3),
        ),
        st.builds(
            lambda kind, items: kind(items),
            st.sampled_from([dict, collections.OrderedDict, lambda items: collections.defaultdict(list, items)]),
            st.dictionaries(KEYS, values, max_size=3),
        ),
        st.sets(KEYS, max_size=3),
    ),
    max_leaves=8,
)


@settings(max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(extra=st.dictionaries(KEYS, VALUES, max_size=4), blocking=st.booleans())
def test_any_value_comes_back(acc, tmp_path, extra, blocking):
    acc.save(tmp_path, keep=1, extra=extra, blocking=blocking)
    assert picture(dict(acc.load(tmp_path))) == picture(extra)


def nested(depth, wrap):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


def awkward_values():
    """Pairs of what is saved and what comes back."""

    class Tags(set):
        pass

    class Frozen(frozenset):
        pass

    level = enum.IntEnum("Level", {"HIGH": 3})
    word = enum.Enum("Word", {"A": "a"}, type=str)
    bound = enum.Enum("Bound", {"NONE": float("inf")}, type=float)
    same = [
        numpy.str_(""),
        numpy.bytes_(b""),
        numpy.arange(3, dtype=">i4"),
        numpy.ma.masked_array([1.0, 2.0], [False, True]),
        [numpy.float32(number) for number in range(1100)] + [numpy.str_(""), numpy.ones((0, 2)), numpy.ones(999)],
        {"\udc80": torch.ones(1), 10**5000: torch.zeros(1), "\ud83d\ude00": -(10**5000)},
        {"a": torch.ones(1), **{f"a#{n}": torch.tensor(n) for n in range(20)}, "a/": torch.zeros(1)},
        [torch.tensor([1j]).conj(), torch.tensor([1j]).conj().imag, torch.eye(2).to_sparse()],
        [torch.ones(size).to(dtype) for dtype in TORCH_TYPES for size in (0, 1, 3)],
        [member for member in vars(torch).values() if isinstance(member, torch.dtype)],
    ]
    plain = [
        (Tags({1}), {1}),
        (Frozen({1}), frozenset({1})),
        ([level.HIGH, word.A, bound.NONE], [3, "a", float("inf")]),
    ]
    return [*zip(same, same, strict=True), *plain]


@pytest.mark.parametrize("blocking", [True, False])
@on(1, 2, backends=["cpu", "fsdp"])
def test_awkward_values_come_back_on_every_process(make, tmp_path, blocking):
    acc = make()
    toy(acc)
    saved, expected = zip(*awkward_values(), strict=True)
    acc.save(tmp_path, keep=1, extra=dict(enumerate(saved)), blocking=blocking)
    for loaded, wanted in zip(acc.load(tmp_path).values(), expected, strict=True):
        assert picture(loaded) == picture(wanted)


@on(2, backends=["cpu"])
def test_the_deepest_value_comes_back_and_a_deeper_one_is_refused(make, tmp_path):
    acc = make()
    wraps = [lambda x: {0: x}, lambda x: collections.deque([x]), lambda x: collections.defaultdict(int, {0: x})]
    extra = {number: nested(codec.MAX_DEPTH, wrap) for number, wrap in enumerate(wraps)}
    acc.save(tmp_path, extra=extra)
    with pytest.raises(AccelError, match="nested more than 100 deep"):
        acc.save(tmp_path, keep=1, extra={0: extra})
    assert acc.load(tmp_path) == extra


def test_a_tensors_name_never_takes_anothers():
    tensors = {}
    node = codec.encode({"a": torch.tensor(0), "a#2": torch.tensor(1), "a/": torch.tensor(2)}, "extra", tensors)
    assert [tensor.item() for tensor in codec.decode(node, tensors.__getitem__).values()] == [0, 1, 2]


def test_numpy_numbers_do_not_fill_the_table_of_tensors(acc, tmp_path):
    losses = list(numpy.arange(20_000, dtype="float32"))
    with mock.patch.object(format, "MAX_HEADER_BYTES", 100 * 2000):
        acc.save(tmp_path, extra={"losses": losses})
        with pytest.raises(AccelError, match=r"separate tensors, such as extra/losses/\d+.*Stack them"):
            acc.save(tmp_path, keep=1, extra={"losses": list(torch.ones(4000))})
    assert picture(acc.load(tmp_path)) == picture({"losses": losses})


@pytest.mark.filterwarnings("ignore:.*(nested tensors|beta state|invariant checks)")
@pytest.mark.parametrize("blocking", [True, False])
def test_what_could_not_be_loaded_is_refused_at_once(acc, tmp_path, blocking):
    class Hashable(dict):
        __hash__ = object.__hash__

    class Unique(str):
        __hash__, __eq__ = object.__hash__, object.__eq__

    cycle = []
    cycle += [cycle, cycle]
    good = acc.save(tmp_path, extra={"good": True})
    for value, message in [
        (cycle, "list at extra/x/0, since it contains itself"),
        (nested(10_000, lambda x: [x]), "nested more than 100 deep"),
        ({Hashable(): 1}, "unhashable or alike"),
        ({(Hashable(),)}, "unhashable or alike"),
        ({Unique("a"): 1, Unique("a"): 2}, "unhashable or alike"),
        (torch.ones(1, device="meta"), "extra/x, which is on the meta device"),
        (torch.nested.nested_tensor([torch.ones(1)]), "nested"),
        (torch.eye(2).to_sparse_csr(), "sparse_csr"),
        (torch.sparse_coo_tensor([[5]], [1.0], [2], check_invariants=False), "could not be rebuilt"),
    ]:
        with pytest.raises(AccelError, match=message):
            acc.save(tmp_path, keep=1, extra={"x": value}, blocking=blocking)
    assert (list(tmp_path.iterdir()), acc.load(tmp_path)) == ([good], {"good": True})


@pytest.mark.parametrize("name", ["__metadata__", "\udc80"])
def test_a_weight_whose_name_safetensors_cannot_read_is_refused(acc, tmp_path, name):
    model = nn.Module()
    model.register_buffer(name, torch.ones(1))
    acc.set_up(model)
    with pytest.raises(AccelError, match="Rename it"):
        acc.save(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_directory_whose_name_is_no_utf_8(acc, tmp_path):
    directory = tmp_path / os.fsdecode(b"caf\xe9")
    acc.save(directory, extra={"x": torch.ones(2)})
    assert acc.load(directory)["x"].tolist() == [1, 1]


def test_an_omegaconf_node_is_saved_as_plain_data(acc, tmp_path):
    mode = enum.Enum("Mode", ["FAST"])
    written = {"lr": 0.1, "layers": [1, {"lr": "${lr}"}], "later": "???", "home": "${nowhere:x}", "mode": mode.FAST}
    cfg, plain = OmegaConf.create(written), written | {"layers": [1, {"lr": 0.1}], "mode": "FAST"}
    for extra, expected in [(cfg, plain), ({"cfg": cfg, 1: cfg.layers}, {"cfg": plain, 1: plain["layers"]})]:
        acc.save(tmp_path, extra=extra)
        assert picture(acc.load(tmp_path)) == picture(expected)
