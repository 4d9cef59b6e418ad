"""transformers' Trainer on accel, against the same on Accelerate."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import accel.accelerate
from tests.accelerate.scripts import process
from tests.backends.mesh.models import causal_lm, sentences
from tests.support.pool import on

HOOKED = ("_load_rng_state", "save_model")


def train(backend, folder, *, is_random, resume=None, **keys):
    import transformers.trainer

    rows = [{"input_ids": tokens, "labels": labels} for tokens, labels in sentences(24)]
    with (
        process(backend, **keys),
        mock.patch.dict(vars(transformers.trainer)),
        mock.patch.multiple(transformers.Trainer, **{name: getattr(transformers.Trainer, name) for name in HOOKED}),
    ):
        if backend:
            accel.accelerate.use_in_trainer()
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            num_train_epochs=2,
            learning_rate=0.01,
            adam_epsilon=1e-3,
            save_steps=2,
            eval_strategy="steps",
            eval_steps=2,
            load_best_model_at_end=True,  # which has a torch.distributed barrier in each save
            report_to=[],
            disable_tqdm=True,
            train_sampling_strategy="random" if is_random else "sequential",
        )
        model = causal_lm(attention_dropout=0.3 * is_random)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4])
        assert isinstance(trainer.accelerator, accel.accelerate.Accelerator) == bool(backend)
        trainer.train(resume)
        trainer.save_model(folder)
        trainer.accelerator.wait_for_everyone()
        if backend:
            trainer.accelerator.accel.close()
    return load_file(folder / "model.safetensors")


@pytest.mark.slow
@on(2, backends=["cpu", "fsdp"])
def test_it_ends_on_accelerates_weights_and_resumes_exactly(make, tmp_path):
    backend = make().backend
    ours, theirs = (train(own, tmp_path / str(own), is_random=False) for own in (backend, None))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    assert not torch.allclose(ours["lm_head.weight"], causal_lm().lm_head.weight, atol=1e-3)
    unbroken = train(backend, tmp_path / "unbroken", is_random=True)
    resumed = train(backend, tmp_path / "resumed", is_random=True, resume=str(tmp_path / "unbroken" / "checkpoint-2"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.slow
@on(1, backends=["cpu"])
def test_a_resume_goes_on_with_the_loss_scale(make, tmp_path):
    fp16 = {"precision": "fp16", "loss_scale_growth_interval": 3}
    unbroken = train(make().backend, tmp_path / "unbroken", is_random=True, **fp16)
    resume = str(tmp_path / "unbroken" / "checkpoint-4")
    resumed = train("cpu", tmp_path / "resumed", is_random=True, resume=resume, **fp16)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    first, *last = (torch.load(path / "scaler.pt") for path in [Path(resume), *tmp_path.glob("*/checkpoint-12")])
    assert first != last[0] == last[1]
