"""The code in the docs runs, and their links lead somewhere."""

import copy
import importlib.util
import os
import re
import shlex
import sys
import warnings
from unittest import mock

import pytest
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

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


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
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters())
    loader = val_loader = DataLoader(samples(16), batch_size=8)
    with accel.get_accelerator("cpu") as acc:
        found = {name: value for name, value in locals().items() if name not in ("tmp_path", "monkeypatch")}
        yield found | {
            **{module.__name__: module for module in (accel, sys, torch)},
            "F": F,
            "nn": nn,
            "DataLoader": DataLoader,
            "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
            **{"x": torch.ones(2, 6), "target": torch.ones(2, 3), "mask": torch.ones(2, 3, dtype=torch.bool)},
            "cfg": "cpu",
            "best_accuracy": 0,
            "epochs": 2,
        }


# The first two of those pages are followed from start to end in tests/end_to_end, and the third below.
PYTHON = blocks("python", [page for page in PAGES if page.stem not in ("new-backend", "tutorial", "large-models")])
SCRIPTS = [block for block in PYTHON if "\nimport accel\n" in block.values[0]]
SNIPPETS = [block for block in PYTHON if block not in SCRIPTS and block.values[0] not in RECIPES.values()]
(RECIPE_CONFIG,) = (block for block in blocks("yaml") if block.values[0].startswith("optimizer:"))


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


@pytest.mark.parametrize("code", SNIPPETS)
def test_python(names, code):
    acc, model = names["acc"], names["model"]
    if "build_optimizer" in code:
        names["cfg"] = yaml.safe_load(RECIPE_CONFIG.values[0])
    if not re.search(r"set_up\(|Runner\(", code):  # it goes on from an earlier snippet
        acc.set_up(model, names["optimizer"])
        if "set_up_loader" not in code:
            names["loader"] = acc.set_up_loader(names["loader"])
            names["val_loader"] = acc.set_up_loader(names["val_loader"], train=False)
        names["loss"] = model(torch.ones(6)).mean()
    before = [parameter.clone() for parameter in model.parameters()]
    exec(code, names)
    trains = re.search(r"optimizer[._]step\(", code)
    assert all(map(torch.equal, before, model.parameters())) != bool(trains)


@pytest.mark.parametrize("code", blocks("python", [DOCS / "large-models.md"]))
def test_fine_tuning(names, code):
    import peft
    import transformers

    causal_lm().save_pretrained("Llama-3-8B")
    exec(code, names := names | {"peft": peft, "transformers": transformers, "token_loader": DataLoader(TOKENS, 2)})
    if "save_weights" in code:
        assert gap(transformers.AutoModelForCausalLM.from_pretrained("tuned"), names["model"]) == 0
    assert torch.equal(logits_of(names["model"]), logits_of(causal_lm())) == ("peft" in code)


def trained_plainly(model, dataset, batch_size, **adamw):
    optimizer = torch.optim.AdamW(model.parameters(), **adamw)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    train_plainly(model, optimizer, dataset, batch_size, 2, scheduler, clip=1)
    return model


def run_adopted(make, backend):
    (diff,) = blocks("diff", [DOCS / "adopting.md"])[0].values
    names = {"accel": accel, "torch": torch, "nn": nn, "F": F, "DataLoader": DataLoader, "Net": mlp}
    warnings.simplefilter("error", UserWarning)
    with mock.patch.dict(os.environ, ACCEL_DEVICE="cpu", ACCEL_BACKEND=backend):
        exec(side(diff, "+"), names := names | {"dataset": samples(24), "epochs": 2})
    with names["acc"] as acc:
        assert acc.backend == backend
        weights = acc.state_dict(names["model"])
    return gap(weights, trained_plainly(mlp(), samples(24), 8, lr=0.01))


@pytest.mark.xla
@pytest.mark.parametrize("backend", ["cpu", "ddp", "apex", "xla"])
def test_the_adopted_script_gives_the_plain_loops_weights(pools, backend):
    if backend == "xla" and not importlib.util.find_spec("torch_xla"):
        pytest.skip("needs torch_xla: make test-xla")
    assert pools.run(1, __name__, "run_adopted", "xla" if backend == "xla" else "cpu", {"backend": backend})[0] < 1e-5


def test_the_readmes_diff(names):
    (diff,) = blocks("diff", PAGES[:1])[0].values
    plain = trained_plainly(copy.deepcopy(names["model"]), samples(16), 256)
    exec(side(diff, "+"), names)
    with names["acc"]:
        assert gap(names["model"], plain) < 1e-5


@pytest.mark.parametrize(("page", "diffs"), [(PAGES[0], 1), (DOCS / "tutorial.md", 2)], ids=["README", "tutorial"])
def test_a_port_adds_three_lines_and_the_import_and_changes_none(page, diffs):
    port = "".join(diff.values[0] for diff in blocks("diff", [page])[:diffs])
    assert re.findall(r"^-.*", port, re.M) == []
    assert len(re.findall(r"^\+(?!import accel$).+", port, re.M)) == 3


@pytest.mark.parametrize("text", [block for block in blocks("yaml") if block != RECIPE_CONFIG])
def test_yaml(text):
    assert accel.Config(**yaml.safe_load(text)).model_fields_set == yaml.safe_load(text).keys()


@pytest.mark.parametrize("commands", [block for block in blocks("sh") if re.search("^accel ", block.values[0], re.M)])
def test_commands(commands):
    for line in re.findall(r"^accel (.*)", commands, re.M):
        filled_in = re.sub(r"[\[\]]|\.\.\.", "", line).replace(" N", " 2")
        assert callable(cli._parser().parse_args(shlex.split(filled_in, comments=True)).command)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text(), re.M)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings)], file
    assert page.parent == ROOT or f"(docs/{page.name})" in PAGES[0].read_text()


def test_the_source_names_only_pages_that_exist():
    files = (file for folder in ("accel", "benchmarks", "examples", "tests") for file in (ROOT / folder).rglob("*.py"))
    named = {name for file in files for name in re.findall(r"docs/([\w-]+\.md)", file.read_text())}
    assert named <= {page.name for page in PAGES}
