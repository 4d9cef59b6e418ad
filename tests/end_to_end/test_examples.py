"""The examples, run as a user would."""

import re
import sys

import pytest

from tests.support.jobs import ACCEL, ROOT, run
from tests.support.toys import gap
from tests.weights.models import causal_lm
from tests.weights.test_hugging_face import from_pretrained

EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def _warnings_are_errors(monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "error::UserWarning")


def test_digits_passes_97_percent(tmp_path):
    out, _ = run(*ACCEL, "run", "--nproc", 2, EXAMPLES / "digits.py", "--out", tmp_path)
    assert float(re.search(r"359 held-out digits: ([\d.]+)%", out)[1]) > 97
    assert (tmp_path / "best" / "model.safetensors").exists()


def test_the_two_towers_find_each_other_alike_on_any_split(tmp_path):
    script = EXAMPLES / "contrastive.py"
    outputs = run(sys.executable, script), run(*ACCEL, "run", "--nproc", 2, script, "--log", tmp_path)
    alone, split = (float(re.search(r"of 359 for ([\d.]+)%", out)[1]) for out, _ in outputs)
    assert alone > 40  # by chance it would be 3
    assert split == pytest.approx(alone, abs=1)
    assert any(tmp_path.glob("events.*"))


def test_the_gan_covers_its_ring():
    on_ring, emptiest = map(int, re.findall(r"(\d+)%", run(sys.executable, EXAMPLES / "gan.py")[0]))
    assert on_ring > 85
    assert emptiest > 5


def test_fine_tuning_distilgpt2_lowers_its_perplexity():
    """This downloads the model from huggingface.co, once."""
    out, _ = run(sys.executable, EXAMPLES / "finetune.py", "--paragraphs", 48)
    before, after = map(float, re.findall(r"perplexity \w+: ([\d.]+)", out))
    assert after < 0.9 * before


def test_qlora_on_distilgpt2_lowers_its_perplexity_on_fsdp_and_writes_an_adapter(tmp_path):
    on_fsdp = [*ACCEL, "run", "--nproc", 2, "--set", "backend=fsdp"]
    out, _ = run(*on_fsdp, EXAMPLES / "qlora.py", "--updates", 6, "--out", tmp_path)
    before, after = map(float, re.findall(r"perplexity \w+: ([\d.]+)", out))
    assert after < 0.9 * before
    assert (tmp_path / "adapter_model.safetensors").is_file()


def test_fine_tuning_a_llama_is_one_run_on_a_process_on_a_mesh_and_across_a_resume(tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.save_pretrained(tmp_path / "base")
    base = causal_lm(vocab_size=len(tokenizer), tie_word_embeddings=True)
    base.save_pretrained(tmp_path / "base", max_shard_size="1MB")
    script = [EXAMPLES / "finetune.py", "--model", tmp_path / "base", "--paragraphs", 56]
    mesh = [*ACCEL, "run", "--nproc", 4, "--set", "backend=fsdp", "--set", "tensor_parallel=2"]
    run(sys.executable, *script, "--out", tmp_path / "alone")
    run(*mesh, *script, "--out", tmp_path / "mesh", "--checkpoints", tmp_path / "run")
    out, _ = run(sys.executable, *script, "--out", tmp_path / "resumed", "--checkpoints", tmp_path / "run")
    assert "update 5/7" not in out
    alone, *others = (from_pretrained(tmp_path / name) for name in ("alone", "mesh", "resumed"))
    assert max(gap(alone, other) for other in others) < 1e-5 < gap(alone, base)
