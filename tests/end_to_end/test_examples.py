"""The examples, run as a user would."""

import re
import sys

import pytest

from tests.support.jobs import ACCEL, ROOT, run

EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def _warnings_are_errors(monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "error::UserWarning")


def test_digits_passes_97_percent(tmp_path):
    out, _ = run(*ACCEL, "run", "--nproc", 2, EXAMPLES / "digits.py", "--out", tmp_path)
    assert float(re.search(r"359 held-out digits: ([\d.]+)%", out)[1]) > 97
    assert (tmp_path / "best" / "model.safetensors").exists()


def test_the_gan_covers_its_ring():
    on_ring, emptiest = map(int, re.findall(r"(\d+)%", run(sys.executable, EXAMPLES / "gan.py")[0]))
    assert on_ring > 85
    assert emptiest > 5


def test_fine_tuning_distilgpt2_lowers_its_perplexity():
    """This downloads the model from huggingface.co, once."""
    out, _ = run(sys.executable, EXAMPLES / "finetune.py", "--paragraphs", 48)
    before, after = map(float, re.findall(r"perplexity \w+: ([\d.]+)", out))
    assert after < 0.9 * before
