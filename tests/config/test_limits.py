"""A config of any size or shape gives a Config, or a short error that says where it went wrong."""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import os
import threading
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from accel import Config, ConfigError
from accel.backends.choice import Names
from accel.config import files, read_settings
from accel.config.model import SPELLINGS

SHORT = 600
MANY, DEEP, LONG = "more than 250,000 values", "more than 64 levels deep", "more than 4,194,304 characters"


def read(cfg=None, environ=None, **options):
    return read_settings(cfg, environ=environ or {}, backends=Names(), **options).config


def refusal(*args, **kwargs):
    with pytest.raises(ConfigError) as caught:
        read(*args, **kwargs)
    assert len(str(caught.value)) < SHORT
    assert "\n" not in str(caught.value)
    return str(caught.value)


def saved(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


def nested(levels, wrap=lambda inner: [inner]):
    return functools.reduce(lambda inner, _: wrap(inner), range(levels), 0)


def aliased(levels, wrap):
    """A YAML list in which each item holds nine aliases of the one before."""
    items = (f"&a{n + 1} " + wrap.replace("@", ", ".join([f"*a{n}"] * 9)) for n in range(levels))
    return f"[&a0 {{x: 1}}, {', '.join(items)}]"


def cyclic():
    value = {}
    value["options"] = [value]
    return value


YAML_VALUES = {
    "aliases": (aliased(12, "[@]"), MANY),
    "merge keys": (aliased(12, "{<<: [@]}"), MANY),
    "a recursive list": ("&a [*a]", DEEP),
    "a recursive merge": ("&a {<<: *a}", DEEP),
    "deep lists": ("[" * 10_000 + "]" * 10_000, DEEP),
    "deep mappings": ("{a: " * 10_000 + "}" * 10_000, DEEP),
    "deep through aliases": (f"[&a0 [], {', '.join(f'&a{n + 1} [*a{n}]' for n in range(100))}]", DEEP),
    "long through aliases": (f"[&a {'x' * 10_000}{', *a' * 1000}]", LONG),
    "only PyYAML parses it": (f'[{{a:[1]}}, "\\ud800", {aliased(12, "{<<: [@]}")}]', MANY),
}


@pytest.mark.parametrize("kind", YAML_VALUES)
def test_yaml_is_measured_as_it_would_expand(tmp_path, kind):
    value, limit = YAML_VALUES[kind]
    text = f"{{options: {value}}}"
    path = saved(tmp_path, "run.yaml", f"compile: {text}")
    for message in (
        refusal(path),
        refusal(environ={"ACCEL_CONFIG": str(path)}),
        refusal({"compile": text}),
        refusal(environ={"ACCEL_COMPILE": text}),
    ):
        assert limit in message
        assert "compile" in message.lower()


FILES = {
    "list.yaml": ("seed: [" + "1, " * 700_000 + "]", MANY + ".*'seed'"),
    "list.json": ('{"seed": [' + "1, " * 700_000 + "1]}", MANY + ".*'seed'"),
    "list.toml": ("seed = [" + "''," * 250_001 + "]", MANY + ".*'seed'"),
    "block.yaml": ("seed:\n" + "- " * 10_000, DEEP + ".*'seed'"),
    "deep.json": ('{"seed": ' + "[" * 100_000 + "]" * 100_000 + "}", DEEP),
    "deep.toml": ("seed = " + "[" * 10_000 + "]" * 10_000, DEEP),
    "dotted.toml": ("seed" + ".a" * 1_000_000 + " = 1", DEEP + ".*'seed'"),
    "header.toml": ("[seed" + " . 'a'" * 100_000 + "]", DEEP + ".*'seed'"),
    "inline.toml": ("x = {seed" + '."a"' * 100_000 + " = 1}", DEEP + ".*'seed'"),
    "twice.json": (f'{{"seed": "{"a" * 10**5}", "seed": "{"b" * 10**5}"}}', "'seed' is given twice"),
    "twice.toml": (f"[{'a' * 10**5}]\n" * 2, "twice"),
    "text.json": (f'"{"a" * 10**5}"', "must hold keys"),
    "alias.yaml": ("seed: *" + "a" * 10**4, "undefined alias"),
    "base60.yaml": ("seed: 1" + ":1" * 1000, "cannot be read as int at line 1"),
    "digits.yaml": ("seed: " + "1" * 5000, "cannot be read as int at line 1"),
    "date.yaml": ("\nseed: 2024-13-45", "cannot be read as timestamp at line 2"),
    "bool.yaml": ("fused: !!bool maybe", "cannot be read as bool at line 1"),
    "map.yaml": ("fused: !!map maybe", "expected a mapping"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_too_large_or_odd(tmp_path, name):
    text, expected = FILES[name]
    with pytest.raises(ConfigError, match=f"{name}.*{expected}") as caught:
        read(saved(tmp_path, name, text))
    assert len(str(caught.value)) < SHORT


@pytest.mark.parametrize("ending", ["yaml", "json", "toml"])
def test_a_huge_file_is_not_read_to_its_end(tmp_path, ending):
    path = saved(tmp_path, f"run.{ending}", "")
    os.truncate(path, 2**36)  # sparse
    assert "larger than 4 MiB" in refusal(path)


def test_an_endless_file_is_not_read_to_its_end(tmp_path):
    def write_for_ever():
        with contextlib.suppress(BrokenPipeError), open(tmp_path / "run.yaml", "wb", buffering=0) as pipe:
            while True:
                pipe.write(b"# more\n" * 1000)

    os.mkfifo(tmp_path / "run.yaml")
    threading.Thread(target=write_for_ever, daemon=True).start()
    assert "larger than 4 MiB" in refusal(tmp_path / "run.yaml")


def test_each_limit_is_where_the_docs_put_it(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "config.md").read_text()
    assert f"| {files.MAX_BYTES >> 20} MiB" in page
    assert all(f"| {n:,} " in page for n in (files.MAX_VALUES, files.MAX_CHARACTERS, files.MAX_DEPTH))

    assert read(saved(tmp_path, "run.json", '{"seed": 1}'.ljust(files.MAX_BYTES))).seed == 1
    assert "4 MiB" in refusal(saved(tmp_path, "run.json", '{"seed": 1}'.ljust(files.MAX_BYTES + 1)))
    full = {"seed": 1, "data": [0] * (files.MAX_VALUES - 5)}
    assert read(saved(tmp_path, "run.json", json.dumps(full)), strict=False).seed == 1
    assert MANY in refusal(saved(tmp_path, "run.json", json.dumps(full | {"a": 1})), strict=False)
    for name, form in [("a.yaml", "seed: 1\nx: @"), ("a.json", '{"seed": 1, "x": @}'), ("a.toml", "seed=1\nx=@")]:
        assert read(saved(tmp_path, name, form.replace("@", str(nested(63)))), strict=False).seed == 1
        assert DEEP in refusal(saved(tmp_path, name, form.replace("@", str(nested(64)))), strict=False)
    assert read(saved(tmp_path, "a.yaml", f"seed: 1\nx: {nested(63, lambda x: {'a': x})}"), strict=False).seed == 1
    assert read(saved(tmp_path, "a.toml", "seed = 1\nx" + ".a" * 63 + " = 1"), strict=False).seed == 1


def test_a_large_detection_config_with_aliases_is_read(tmp_path):
    classes = {"names": [f"class {n}" for n in range(1203)], "palette": [[n % 256, 0, 9] for n in range(1203)]}
    datasets = {f"set{n}": {"metainfo": classes, "pipeline": nested(12, lambda x: {"a": [x]})} for n in range(20)}
    text = yaml.safe_dump(datasets) + "base: &base {seed: 7}\naccelerator: {<<: *base, fused: no}"
    assert read(saved(tmp_path, "run.yaml", text)).model_dump() == Config(seed=7, fused=False).model_dump()


OBJECTS = {
    "cyclic": (cyclic, DEEP),
    "deep": (lambda: nested(10_000), DEEP),
    "a deep key": (lambda: {nested(1000, lambda x: (x,)): 1}, DEEP),
    "shared lists": (lambda: nested(40, lambda x: [x, x]), MANY),
    "shared mappings": (lambda: nested(40, lambda x: collections.OrderedDict(a=x, b=x)), MANY),
    "shared namespaces": (lambda: nested(40, lambda x: argparse.Namespace(a=x, b=x)), MANY),
    "shared text": (lambda: ["x" * 10**6] * 10**5, LONG),
    "a range": (lambda: range(10**12), MANY),
    "a tensor": (lambda: torch.zeros(1).expand(10**12), MANY),
    "endless": (itertools.count, MANY),
}


@pytest.mark.parametrize("kind", OBJECTS)
def test_a_python_value_that_is_too_large(kind):
    make, limit = OBJECTS[kind]
    for key in ("compile", "fsdp_blocks", "backend"):
        assert refusal({key: make()}).startswith(f"{key} in the config is not valid")
    assert limit in refusal(overrides={"seed": make()})
    assert read({"seed": 1, "own": make()}, strict=False).seed == 1


@pytest.mark.parametrize("key", Config.model_fields)
def test_a_long_value_gets_a_short_error_that_names_its_key(key):
    for value in ([1] * 10_000, "?" * 10**6, {"?" * 10**6: 1}, 10**5000, "1\n?" * 1000):
        assert key in refusal({key: value})


def test_other_long_parts_of_an_error():
    for key in ("k" * 10**6, "a\nb", 10**5000, nested(1000, lambda x: (x,))):
        assert "Unknown key" in refusal({key: 1})
    assert "disagree" in refusal({"fsdp_blocks": ["A" * 10**5], "FSDP_BLOCKS" + " " * 10**5: ["B"] * 10**4})
    assert "not a known backend" in refusal("k" * 10**6)
    assert "Cannot read the config file" in refusal("k" * 10**6 + ".yaml")
    assert "Cannot read the config file" in refusal("~no-such-user/run.yaml")
    assert "'seed'" in refusal(OmegaConf.create({"seed": "${" + "k" * 10**4 + "}"}))
    assert "'compile'" in refusal(OmegaConf.create({"compile": {"mode": "???"}}))
    assert "`options` must be a mapping" in refusal({"compile": {"options": 3}})


def test_a_generator_of_blocks_is_not_used_up_by_its_check():
    assert read({"fsdp_blocks": (name for name in "AB")}).fsdp_blocks == ("A", "B")


KEYS = st.sampled_from([*Config.model_fields, *SPELLINGS, "options", "mode"])
PIECES = ["{", "}", "[", "]", "&a ", "*a", "<<", ": ", ", ", "? ", "!!int ", "!!set ", "1", "-", ".", '"', "\n", "mode"]
TEXT = st.lists(st.sampled_from(PIECES)).map("".join)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | TEXT
VALUES = st.recursive(
    SCALARS | TEXT.map("{{mode: {}}}".format),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(KEYS | SCALARS, inner),
    max_leaves=8,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(KEYS, VALUES, min_size=1, max_size=2) | VALUES.map(lambda x: {"compile": x}), st.booleans())
def test_any_nested_value_gives_a_config_or_a_short_error(cfg, strict):
    try:
        outcome = read(cfg, strict=strict)
    except ConfigError as error:
        outcome = str(error)
    assert isinstance(outcome, Config) or len(outcome) < SHORT
