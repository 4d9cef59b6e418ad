"""Where settings come from, and what a bad one is told."""

import argparse
import dataclasses
import logging
import re
import subprocess
import sys
from pathlib import Path

import pydantic
import pytest
import torch
from omegaconf import OmegaConf

import accel
from accel import BackendUnavailableError, Config, ConfigError
from accel.tools.cli import main


def read(*args, **kwargs):
    with accel.get_accelerator(*args, **kwargs) as acc:
        return acc.config


@dataclasses.dataclass
class Settings:
    seed: int = 7
    clip_grad_norm: float = 1e-4
    timeout: float | None = None


@pytest.mark.parametrize(
    "cfg",
    [
        {"Seed": "7", "GRADIENT_CLIP": "1e-4", "timeout": None},
        {"lr": 0.1, "Accelerator": {"RNG_SEED": 7.0, "max-grad-norm": 1e-4, "grad_clip": "0.0001"}},
        Settings(),
        Config(rng_seed=7, clip_grad_norm=1e-4),
        argparse.Namespace(seed=7, clip_grad_norm=1e-4, lr=0.1, rank=3, grad_clip=9, accelerator="gpu"),
        OmegaConf.create({"base": 7, "later": "???", "accelerator": {"seed": "${base}", "clip_grad_norm": 1e-4}}),
    ],
)
def test_every_kind_of_config(cfg):
    assert read(cfg).model_dump() == Config(seed=7, clip_grad_norm=1e-4).model_dump()


FILES = {
    "run.yaml": "# café\nlr: 1\naccelerator:\n  seed: 007\n  grad_clip: 1e-4\n  mixed_precision: no\n",
    "run.TOML": '# café\n[accelerator]\nseed = 7\ngrad_clip = "1e-4"\n',
    "run.json": '{"café": 1,\n"accelerator": {"seed": 7, "grad_clip": 1e-4}}\n',
}


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", FILES)
def test_files_in_any_usual_encoding_and_line_ending(tmp_path, name, encoding, ending):
    (tmp_path / name).write_bytes(FILES[name].replace("\n", ending).encode(encoding))
    assert read(str(tmp_path / name)).model_dump() == Config(seed=7, clip_grad_norm=1e-4).model_dump()


@pytest.mark.parametrize("line", ["seed: \u20131", "accumulation_steps: 4\xbd", "fsdp_blocks: [Block\xe9]"])
def test_a_windows_1252_symbol_in_a_value_is_not_dropped(tmp_path, line):
    path = tmp_path / "accel.yaml"
    path.write_bytes(line.encode("cp1252"))
    with pytest.raises(ConfigError, match=line.partition(":")[0]):
        read(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "cp1252", "shift_jis"])
def test_a_short_file_with_symbols_and_no_break_spaces(tmp_path, encoding):
    """Statistical detectors take some of these for UTF-16."""
    text = "# 🚀 学習率 ±\naccelerator:\n\xa0\xa0seed:\xa07\n"
    spaced = text.replace("\xa0", " ") if encoding == "shift_jis" else text
    (tmp_path / "run.yaml").write_bytes(spaced.encode(encoding, errors="ignore"))
    assert read(tmp_path / "run.yaml").seed == 7


def test_later_sources_win(tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_text("timeout: 3\nmax_skipped_steps: 3")
    monkeypatch.setenv("ACCEL_CONFIG", str(tmp_path / "run.yaml"))
    monkeypatch.setenv("ACCEL_MAX_SKIPPED_STEPS", "4")
    monkeypatch.setenv("ACCEL_GRAD_CLIP", "0")
    monkeypatch.setenv("ACCEL_COMPILE", "{mode: max-autotune}")
    monkeypatch.setenv("ACCEL_SEED", "")
    cfg = dict.fromkeys(["seed", "accumulation_steps", "timeout", "max_skipped_steps", "clip_grad_norm"], 1)
    config = read(cfg, seed=None, accumulation_steps=2, timeout=2)
    assert (config.seed, config.accumulation_steps, config.timeout, config.max_skipped_steps) == (1, 2, 3, 4)
    assert (config.clip_grad_norm, config.compile) == (None, {"mode": "max-autotune"})


@pytest.mark.parametrize(
    ("cfg", "line"),
    [
        ("CPU", "accel: backend cpu, 1 process, device cpu, precision fp32"),
        ({"ACCELERATOR": "TorchAMPDDP", "AUTO_CAST": True, "device": "cpu"}, "backend ddp, .* precision bf16"),
        ({"backend": "cpu", "FP16_OPT_LEVEL": "o3", "device": "cuda:3"}, r"precision fp16-true \(opt_level O3\)"),
        ({"backend": "cpu", "opt_level": "O1", "precision": "fp32"}, r"precision fp32 \(opt_level O1\)"),
        (argparse.Namespace(device="cpu", seed=1, lr=2), "backend cpu.*script's settings: device, seed$"),
    ],
)
def test_the_start_line_says_what_is_in_use(caplog, cfg, line):
    with caplog.at_level(logging.INFO):
        read(cfg, logging.getLogger("mine"))
    (record,) = caplog.records
    assert record.name == "mine"
    assert re.search(line, record.getMessage())


def test_strict_off_passes_over_a_scripts_own_keys():
    assert read({"lr": 1, "seed": 2, "epochs": 3}, strict=False).model_fields_set == {"seed"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("acumulation_steps: 2", "Unknown key 'acumulation_steps' in .*Did you mean 'accumulation_steps'"),
        ("learning_rate: 2", "`accelerator` section or pass strict=False"),
        ("rank: 1", "Ranks come from the launcher"),
        ("backend: dpp", "backend: 'dpp' in .*Did you mean 'ddp'"),
        ("precision: fp61", "precision: 'fp61' in .*Did you mean 'fp16'"),
        ("accumulation_steps: 0", "accumulation_steps: 0 in .*greater than or equal to 1"),
        ("accumulation_steps: 2.5", "accumulation_steps: 2.5 in .*integer"),
        ("accumulation_steps: true", "must be a number"),
        ("clip_grad_norm: 1,5", "must be a number"),
        ("clip_grad_norm: .nan", "clip_grad_norm: nan in"),
        ("loss_scale: -1", "'dynamic' or a number above 0"),
        ("device: gpu", "auto, cpu, or one of cuda, xpu, mps, tpu"),
        ("device: xpu:first", "index must be a small number, as in xpu:1"),
        ("device: xla", "backend: xla"),
        ("fused: maybe", "true or false"),
        ("compile: {mod: x}", "no option 'mod'. Did you mean 'mode'"),
        ("seed: 1\nRNG_SEED: 2", "seed: 1 and RNG_SEED: 2 disagree"),
        ("seed: 1\nseed: 2", "'seed' is given twice"),
        ("accelerator:\n\tseed: 1", "line 2. Indent with spaces"),
        ("- seed", "must hold keys with values"),
        ("seed: !!python/object/apply:os.getpid []", "could not determine a constructor"),
    ],
)
def test_a_bad_file_is_told_the_key_the_file_and_the_fix(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message) as caught:
        read(tmp_path / "run.yaml")
    assert "run.yaml" in str(caught.value)
    assert "\n" not in str(caught.value)


def test_other_bad_configs(monkeypatch):
    for cfg, message in [
        ("missing.yaml", "Cannot read the config file missing.yaml"),
        ("run.ini", "Cannot tell the format"),
        (3, "Cannot read a config from a int"),
        ({"min_loss_scale": 8, "max_loss_scale": 4}, "is above max_loss_scale"),
        (OmegaConf.create({"seed": "???"}), "Cannot read 'seed'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            read(cfg)
    monkeypatch.setenv("ACCEL_BAKEND", "cpu")
    with pytest.raises(ConfigError, match=r"environment variables\. Did you mean 'backend'"):
        read()


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a host with no accelerator")
@pytest.mark.parametrize("device", ["xpu", "XPU:1", "mps:0", "tpu", "npu:7", torch.device("xpu", 0)])
def test_any_accelerator_may_be_named_and_must_be_there_to_be_used(device):
    assert read(argparse.Namespace(backend="cpu", device=device)).device == str(device).lower()
    with pytest.raises(BackendUnavailableError, match=f"device: {str(device).lower()} cannot be used: .*device: cpu"):
        read(device=device)


def test_a_device_that_is_missing_is_never_replaced_in_silence():
    for backend in ("auto", "ddp"):
        with pytest.raises(BackendUnavailableError, match="use device: cpu"):
            read(backend, device=f"cuda:{torch.cuda.device_count()}")


def test_config_is_frozen():
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        Config().seed = 1


def test_the_template_holds_every_key_with_its_default(tmp_path, capsys):
    assert main(["config"]) == 0
    template = capsys.readouterr().out
    for text in (template, template.replace("  # ", "  ")):
        (tmp_path / "run.yaml").write_text(text)
        assert read(tmp_path / "run.yaml").model_dump() == Config().model_dump()
    assert re.findall(r"^  (?:# )?(\w+):", template, re.MULTILINE) == list(Config.model_fields)


def test_the_docs_list_every_key_and_spelling():
    page = (Path(__file__).parents[2] / "docs" / "config.md").read_text().lower()
    assert [key for key in (*Config.model_fields, *accel.config.model.SPELLINGS) if f"`{key}`" not in page] == []


def test_importing_accel_changes_nothing():
    script = """
import logging, os, random, signal, sys, threading, warnings, torch
def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    seeds = torch.get_rng_state().tolist(), random.getstate()
    reporting = list(logging.root.handlers), list(warnings.filters)
    return dict(os.environ), handlers, seeds, reporting, threading.active_count()
before = state()
import accel
assert state() == before
assert not {"apex", "torch_xla", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
