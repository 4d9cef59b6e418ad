"""The code in the docs runs, and their links lead somewhere."""

import importlib.util
import os
import re
import shlex
import sys
import warnings
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import yaml
from torch import nn
from torch.utils.data import DataLoader

import accel
from accel.tools import cli
from tests.manual.test_recipes import RECIPES
from tests.support.jobs import ROOT
from tests.support.toys import gap, mlp, samples, train_plainly
from tests.weights.models import TOKENS, causal_lm, logits_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, pages=PAGES):
    found = ((page, re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)) for page in pages)
    return [pytest.param(code, id=f"{page.stem}-{n}") for page, codes in found for n, code in enumerate(codes, 1)]


def side(diff, mark):
    return "\n".join(line[1:] for line in diff.splitlines() if line[:1] in ("", " ", mark))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.ModuleDict({"layers": mlp()}), nn.Linear(3, 3)

    def forward(self, x):
        return self.head(self.encoder["layers"](x))


@pytest.fixture
def names(tmp_path, monkeypatch):
    """What the snippets take for granted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCEL_DEVICE", "cpu")
    model, critic, generator = Classifier(), mlp(), nn.Linear(6, 6)
    optimizer, critic_optimizer, generator_optimizer = (
        torch.optim.AdamW(each.parameters()) for each in (model, critic, generator)
    )
    loader = train_loader = val_loader = test_loader = DataLoader(samples(16), batch_size=8)
    with accel.get_accelerator("cpu") as acc:
        found = {name: value for name, value in locals().items() if name not in ("tmp_path", "monkeypatch")}
        yield found | {
            **{module.__name__: module for module in (accel, safetensors, sys, torch)},
            "F": F,
            "nn": nn,
            "DataLoader": DataLoader,
            "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
            "critic_step": lambda models, batch: models["critic"](batch[0]).mean(),
            "generator_step": lambda models, batch: models["critic"](models["generator"](batch[0])).mean(),
            **{"x": torch.ones(2, 6), "target": torch.ones(2, 3), "mask": torch.ones(2, 3, dtype=torch.bool)},
            "cfg": "cpu",
            "best_accuracy": 0,
            "tokens": torch.arange(100),
            "context": 4,
            "updates": 3,
            "global_batch_size": 16,
            "epochs": 2,
        }


# The first two of those pages are followed from start to end in tests/end_to_end, and the third below.
PYTHON = blocks("python", [page for page in PAGES if page.stem not in ("new-backend", "tutorial", "weights")])
SCRIPTS = [each for each in PYTHON if "\nimport accel\n" in each.values[0]]
SNIPPETS = [each for each in PYTHON if each not in SCRIPTS]


@pytest.mark.parametrize("code", SCRIPTS)
def test_a_complete_example_trains_with_nothing_given(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCEL_DEVICE", "cpu")
    names = {}
    try:
        exec(code, names)
        assert names["optimizer"].state
    finally:
        if "acc" in names:
            names["acc"].close()


@pytest.mark.parametrize("code", [each for each in SNIPPETS if each.values[0] not in RECIPES.values()])
def test_python(names, code):
    acc, model = names["acc"], names["model"]
    if "build_optimizer" in code:
        names["cfg"] = yaml.safe_load(blocks("yaml", [ROOT / "docs" / "optim.md"])[0].values[0])
    if not re.search(r"set_up\(|Runner\(", code):  # it goes on from an earlier snippet
        acc.set_up(model, names["optimizer"])
        acc.save("runs/first", name="best")
        if "set_up_loader" not in code:
            names["loader"] = acc.set_up_loader(names["loader"])
            names["val_loader"] = acc.set_up_loader(names["val_loader"], train=False)
        names["loss"] = model(torch.ones(6)).mean()
    before = [parameter.clone() for parameter in model.parameters()]
    exec(code, names)
    steps = r"^ {0,8}(\w+ = |if step := )?(acc.optimizer_step|optimizer.step\(closure|runner.fit)"
    trains = re.search(steps, code, re.M) and "launch" not in code
    assert all(map(torch.equal, before, model.parameters())) != bool(trains)


@pytest.mark.parametrize("code", blocks("python", [ROOT / "docs" / "weights.md"]))
def test_fine_tuning(names, code):
    import peft
    import transformers

    causal_lm().save_pretrained("Llama-3-8B")
    exec(code, names := names | {"peft": peft, "transformers": transformers, "token_loader": DataLoader(TOKENS, 2)})
    if "save_weights" in code:
        assert gap(transformers.AutoModelForCausalLM.from_pretrained("tuned"), names["model"]) == 0
    assert torch.equal(logits_of(names["model"]), logits_of(causal_lm())) == ("peft" in code)


def run_adopted(make, diff):
    names = {"accel": accel, "torch": torch, "F": F, "DataLoader": DataLoader, "Net": mlp, "dataset": samples(24)}
    warnings.simplefilter("error", UserWarning)
    with mock.patch.dict(os.environ, ACCEL_DEVICE="cpu"):
        exec(side(diff, "+"), names := names | {"epochs": 2})
    plain = mlp()
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01)
    train_plainly(plain, optimizer, samples(24), 8, 2, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), clip=1)
    with names["acc"] as acc:
        return gap(acc.state_dict(names["model"]), plain)


@pytest.mark.xla
@pytest.mark.parametrize("diff", blocks("diff", [ROOT / "docs" / "adopting.md"]))
def test_each_adopted_script_gives_the_plain_loops_weights(pools, diff):
    if "torch_xla" in diff and not importlib.util.find_spec("torch_xla"):
        pytest.skip("needs torch_xla: make test-xla")
    assert pools.run(1, __name__, "run_adopted", "xla" if "torch_xla" in diff else "cpu", {"diff": diff})[0] < 1e-5


def test_the_readmes_diff(names):
    (diff,) = blocks("diff", PAGES[:1])[0].values
    plain = Classifier()
    plain.load_state_dict(names["model"].state_dict())
    optimizer = torch.optim.AdamW(plain.parameters())
    train_plainly(plain, optimizer, samples(16), 256, 2, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), clip=1)
    exec(side(diff, "+"), names)
    assert gap(names["model"], plain) < 1e-5


@pytest.mark.parametrize("text", blocks("yaml", [page for page in PAGES if page.stem != "optim"]))
def test_yaml(text):
    assert accel.Config(**yaml.safe_load(text)).model_fields_set == yaml.safe_load(text).keys()


@pytest.mark.parametrize("commands", [each for each in blocks("sh") if re.search("^accel ", each.values[0], re.M)])
def test_commands(commands):
    for line in re.findall(r"^accel (.*)", commands, re.M):
        filled_in = re.sub(r"[\[\]]|\.\.\.", "", line).replace(" N", " 2")
        assert callable(cli._parser().parse_args(shlex.split(filled_in, comments=True)).command)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text(), re.M)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)], file
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()
