"""Images, text, histograms and hyperparameters, read back as each tracker's own code reads them."""

import argparse
import dataclasses
import enum
import html
import io
import json
import re
import warnings
from pathlib import Path
from unittest import mock

import numpy
import PIL.Image
import pytest
import torch
from omegaconf import OmegaConf

import accel
from tests.support.pool import on
from tests.support.toys import feed, told, toy
from tests.tracking.test_trackers import (
    READERS,
    _local_clients,  # noqa: F401 (a fixture)
    read_jsonl,
    read_mlflow,
    read_wandb,
    trackers,
    wandb_items,
    wandb_records,
)

PIXELS = numpy.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=numpy.uint8)
CHW = torch.from_numpy(PIXELS).permute(2, 0, 1)
TEXT = "# *a* <b>b</b> & [c](d)\n\n```\n</pre>\n\n| e |\x1b[2J é"
SHOWN = TEXT.replace("\x1b", "\\x1b")


def pixels(file):
    with PIL.Image.open(file) as image:
        return numpy.asarray(image).tolist()


# Each reader gives (step, name, value), with an image as its pixels and a histogram as its counts and edges.


def from_jsonl(folder, pattern="log.jsonl"):
    def value_of(value):
        if not isinstance(value, dict):
            return value
        if value["type"] == "image":
            return pixels(folder / value["path"])
        return (value["counts"], value["edges"]) if value["type"] == "histogram" else (value["columns"], value["data"])

    return [(step, name, value_of(value)) for step, name, value in read_jsonl(folder, pattern)]


def from_tensorboard(folder):
    from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
    from tensorboard.plugins.text.text_plugin import text_array_to_html
    from tensorboard.util.tensor_util import make_ndarray

    def text_of(event):
        (page,) = {text_array_to_html(make_ndarray(event.tensor_proto), markdown) for markdown in (True, False)}
        if page.startswith("<table>"):
            head, *rows = ([*map(html.unescape, re.findall("<t[hd]>(.*?)</", row))] for row in page.split("<tr>")[1:])
            return head, rows
        return html.unescape(re.fullmatch("<pre>([^<]*)</pre>", page)[1])

    def bins_of(event):
        return event.histogram_value.bucket, [event.histogram_value.min, *event.histogram_value.bucket_limit]

    board = event_accumulator.EventAccumulator(str(folder / "board"), {"images": 0, "histograms": 0}).Reload()
    (texts := plugin_event_accumulator.EventAccumulator(str(folder / "board"))).Reload()  # the other purges no text
    kinds = {
        "scalars": (board.Scalars, lambda event: event.value),
        "images": (board.Images, lambda event: pixels(io.BytesIO(event.encoded_image_string))),
        "histograms": (board.Histograms, bins_of),
        "tensors": (texts.Tensors, text_of),
    }
    tags = [(tag, *kinds[kind]) for kind in kinds for tag in board.Tags()[kind] if "_hparams_" not in tag]
    return [(event.step, tag, read(event)) for tag, events, read in tags for event in events(tag)]


def from_wandb(folder):
    def file_of(path):
        return next(folder.glob(f"wandb/offline-run-*/files/{path}"))

    def values_of(name, value):
        match value:
            case {"_type": "image-file"}:
                return {name: pixels(file_of(value["path"]))}
            case {"_type": "images/separated"}:
                return {f"{name}/{n}": pixels(file_of(path)) for n, path in enumerate(value["filenames"])}
            case {"_type": "histogram"}:
                return {name: (value["values"], value["bins"])}
            case {"_type": "table-file"}:
                table = json.loads(file_of(value["path"]).read_text())
                return {name: (table["columns"], table["data"])}
            case {"_type": "html-file"}:
                return {name: file_of(value["path"]).read_text()}
        return {name: value}

    return [(step, *entry) for step, name, value in read_wandb(folder) for entry in values_of(name, value).items()]


def mlflow_run(folder):
    import mlflow

    client = mlflow.MlflowClient((folder / "mlruns").as_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("toys").experiment_id])
    return client, run


def from_mlflow(folder):
    from mlflow import artifacts

    (client, run), found = mlflow_run(folder), read_mlflow(folder)
    readers = {
        "images": lambda uri: numpy.asarray(artifacts.load_image(uri)).tolist(),
        "texts": artifacts.load_text,
        "histograms": lambda uri: tuple(artifacts.load_dict(uri).values()),
        "tables": lambda uri: tuple(artifacts.load_dict(uri).values()),
    }
    for kind, read in readers.items():
        for path in (file.path for file in client.list_artifacts(run.info.run_id, kind) if ".webp" not in file.path):
            name, _, step, *_ = Path(path).name.split("+")
            uri = f"{run.info.artifact_uri}/{path}".replace("file://", "")
            found.append((int(step), name.replace("~", "/"), read(uri)))
    return found


MEDIA_READERS = {"jsonl": from_jsonl, "tensorboard": from_tensorboard, "wandb": from_wandb, "mlflow": from_mlflow}


def hyperparameters_of(folder, name, board="board"):
    if name == "jsonl":
        return json.loads((folder / "log.jsonl.hyperparameters.json").read_text())
    if name == "mlflow":
        return mlflow_run(folder)[1].data.params
    if name == "wandb":
        return wandb_items(item for config in wandb_records(folder, "config") for item in config.update)
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams import metadata

    (events := EventAccumulator(str(folder / board))).Reload()
    (content,) = events.PluginTagToContent("hparams").values()
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    return {key: getattr(value, value.WhichOneof("kind")) for key, value in values.items()}


def in_order(values):
    return sorted(values, key=repr)


def test_all_four_store_each_kind_and_resume_with_no_gap_or_repeat(tmp_path):
    import wandb

    def train(until, lr):
        with accel.get_accelerator("cpu", trackers=trackers(tmp_path, *READERS)) as acc:
            model, _ = toy(acc)
            acc.log(accel.Hyperparameters({"lr": lr, "model": {"depth": 2}, "hf_token": "hunter2"}))
            is_resumed = acc.load(tmp_path / "run") is not None
            acc.log(accel.Hyperparameters(argparse.Namespace(data="s3://me:hunter3@host/x")))
            for step in range(2 if is_resumed else 1, until):
                feed(acc, model, 1)
                image = CHW if step < 2 else CHW // until
                acc.log({"val": {"image": image, "text": TEXT}, "w": accel.Histogram([0, 1, 1, 2 * step], bins=2)})
                if step == 1:
                    gallery = [wandb.Image(PIXELS), wandb.Image(PIXELS[::-1])]
                    table, bins = wandb.Table(["in", "out"], [["<i>", "*"]]), wandb.Histogram([0, 4], num_bins=1)
                    acc.log({"old": gallery, "table": table, "bins": bins, "page": wandb.Html("<p>", inject=False)})
                    acc.save(tmp_path / "run")

    train(until=3, lr=0.5)
    train(until=4, lr=0.25)
    superseded = [(2, "val/image", (PIXELS // 3).tolist())]
    for name, read in MEDIA_READERS.items():
        expected = [
            *((step, "val/image", (PIXELS if step < 2 else PIXELS // 4).tolist()) for step in (1, 2, 3)),
            *((step, "val/text", SHOWN if name in ("tensorboard", "wandb") else TEXT) for step in (1, 2, 3)),
            *[(1, "w", ([1, 3], [0, 1, 2])), (2, "w", ([3, 1], [0, 2, 4])), (3, "w", ([3, 1], [0, 3, 6]))],
            *[(1, "old/0", PIXELS.tolist()), (1, "old/1", PIXELS[::-1].tolist()), (1, "bins", ([2], [0, 4]))],
            (1, "table", (["in", "out"], [["<i>", "*"]])),
            *(superseded if name in ("wandb", "mlflow") else []),
            *([(1, "page", "<p>")] if name == "wandb" else []),
        ]
        found = read(tmp_path)
        assert (len(found), [value for value in expected if value not in found]) == (len(expected), []), name
    assert superseded[0] in from_jsonl(tmp_path, "log.jsonl.replaced")

    shared = {"hf_token": "***", "data": "s3://***@host/x"}
    assert {name: hyperparameters_of(tmp_path, name) for name in READERS} == {
        "jsonl": {"lr": 0.25, "model": {"depth": 2}, **shared},
        "wandb": {"lr": 0.25, "model": {"depth": 2}, **shared},
        "tensorboard": {"lr": 0.25, "model.depth": 2, **shared},
        "mlflow": {"lr": "0.5", "lr changed 1": "0.25", "model.depth": "2", **shared},
    }
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not [content for content in written if b"hunter" in content]
    assert not list(tmp_path.glob("accel-*"))  # no tracker has refused anything


def test_no_name_leaves_the_log_s_folder_or_stops_a_tracker(tmp_path):
    names = [
        "../../../../../../up",
        str(tmp_path / "root"),
        "..\\..\\up",
        "C:*?",
        "CON",
        "é" * 300,
        "",
        "\x1b[2J\udc80",
    ]
    (folder := tmp_path / "a" / "b").mkdir(parents=True)
    with accel.get_accelerator("cpu", trackers=trackers(folder, *READERS)) as acc:
        acc.log(accel.Hyperparameters(dict.fromkeys(names, "x" * 7000)))
        for step, value in enumerate([CHW, "text\udc80"]):
            acc.log({f"{name}{'t' * step}": value for name in names}, step)
    for name, read in MEDIA_READERS.items():
        values = [value for *_, value in read(folder)]
        assert in_order(values) == ["text\\udc80"] * len(names) + [PIXELS.tolist()] * len(names), name
        assert len(hyperparameters_of(folder, name)) == len(names)
    files = [path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()]
    homes = r"wandb-home/|a/b/(log\.jsonl|board/|wandb/(debug|sent|offline-run-[^/]*/)|mlruns/\d+/(meta|\w{32}/))"
    assert [file for file in files if not re.match(homes, file.as_posix())] == []
    assert [file for file in files if re.search(r'[<>:"\\|?*\x00-\x1f]', file.as_posix())] == []  # as Windows wants


def test_each_form_of_an_image(tmp_path):
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    gray, floats, rgba = PIXELS[..., 0], CHW / 255, numpy.dstack([PIXELS, PIXELS[..., 0]])
    grid = numpy.vstack([numpy.hstack([PIXELS, 255 - PIXELS]), numpy.hstack([PIXELS, 0 * PIXELS])])
    batch, figure = torch.stack([CHW, 255 - CHW, CHW]), pyplot.figure(figsize=(0.5, 0.25), dpi=8, facecolor="red")
    (axes := figure.add_subplot()).set_visible(False)
    forms = [
        *((form, PIXELS) for form in (PIXELS, CHW, floats, PIXELS / 255, floats.clone().requires_grad_())),
        (PIL.Image.fromarray(PIXELS), PIXELS),
        (PIL.Image.fromarray(gray).convert("P"), numpy.dstack([gray] * 3)),
        (PIXELS[::-1], PIXELS[::-1]),
        (rgba, rgba),
        *((form, gray) for form in (gray, accel.Image(floats[0]), accel.Image(floats[:1]), PIXELS[..., :1])),
        (accel.Image(gray > 99), 255 * (gray > 99)),
        (accel.Image((CHW > 99).bfloat16()), 255 * (PIXELS > 99)),
        *((form, grid) for form in (batch, accel.Image(batch.permute(0, 2, 3, 1) / 255))),
        (accel.Image(batch[:, 0], layout="NHW"), grid[..., 0]),
        (accel.Image(CHW[:, :, :3], layout="CHW"), PIXELS[:, :3]),
        *((form, numpy.tile([255, 0, 0, 255], (2, 4, 1))) for form in (figure, axes, pyplot)),
    ]
    with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "jsonl")) as acc:
        with warnings.catch_warnings(action="error"):
            acc.log({"image": [form for form, _ in forms], "none": accel.Image(batch[:0])})
        with told("beyond .0, 1., so it is scaled"):
            acc.log({"signed": accel.Image(torch.tensor([[-1, -0.6, 1]]))})
        with told("holds inf or NaN"):
            acc.log({"diverged": accel.Image(torch.tensor([[torch.nan, 0.2, torch.inf]]))})
        figure.suptitle(r"$\nonsense$")
        with told("leaves out 'figure'"):
            acc.log({"figure": figure, "loss": 1})
    pyplot.close(figure)
    expected = [*(image.tolist() for _, image in forms), [[0, 51, 255]], [[0, 51, 255]], 1]
    assert [value for *_, value in from_jsonl(tmp_path)] == expected


def test_each_form_of_a_histogram(tmp_path):
    values = torch.tensor([[0.0, 1], [1, 4]])
    forms = [values, values.bfloat16(), values.long(), torch.nn.Parameter(values), values.to_sparse(), values.numpy()]
    with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "jsonl")) as acc:
        acc.log({"w": [accel.Histogram(form, bins=2) for form in [*forms, [*values.flatten()], []]]})
        acc.log({"flags": accel.Histogram(values > 0, bins=2), "same": accel.Histogram(torch.ones(5), bins=1)})
        with told("leaves out the inf or NaN"):
            acc.log({"w": accel.Histogram([0, torch.nan, 2, -torch.inf], bins=1)})
        acc.log({"close": accel.Histogram(torch.tensor([1, 1 + 2**-23]))})
    *found, (counts, _) = (value for *_, value in from_jsonl(tmp_path))
    assert found == [*[([3, 1], [0, 2, 4])] * 7, ([1, 3], [0, 0.5, 1]), ([5], [0.5, 1.5]), ([2], [0, 2])]
    assert counts == [1, *[0] * 62, 1]


def test_each_form_of_hyperparameters(tmp_path):
    @dataclasses.dataclass
    class Settings:
        kind: object = enum.Enum("Kind", "small").small
        paths: tuple = (Path("data"), torch.bfloat16, torch.optim.SGD, object())
        numbers: tuple = (numpy.float32(0.5), torch.arange(2), torch.inf, None)
        private: str = dataclasses.field(default="hunter2", repr=False)

    node = {"a": [1, "${b}"], "b": 2, "c": "???", "d": "${gone}", "api_key": "hunter222", "run": "go -k ${api_key}"}
    with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "jsonl")) as acc:
        for given in (Settings(), OmegaConf.create(node), {7: argparse.Namespace(password=1)}, {"accel": acc.config}):
            acc.log(accel.Hyperparameters(given))
    found = hyperparameters_of(tmp_path, "jsonl")
    assert found.pop("accel")["backend"] == "cpu"
    assert found == {
        "kind": "small",
        "paths": ["data", "torch.bfloat16", "SGD", "<object>"],
        "numbers": [0.5, [0, 1], "inf", None],
        "private": "***",
        **{"a": [1, 2], "b": 2, "c": "???", "d": "???", "api_key": "***", "run": "go -k ***"},
        "7": {"password": "***"},
    }


def test_a_fresh_start_sets_the_earlier_hyperparameters_aside_with_their_curves(tmp_path):
    for values in ({"lr": 1, "seed": 2**63 + 1}, {"lr": 2}):
        with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "jsonl", "tensorboard")) as acc:
            acc.log(accel.Hyperparameters(values))
            acc.log({"loss": values["lr"]}, feed(acc, toy(acc)[0], 1)[0])
    assert hyperparameters_of(tmp_path, "jsonl") == hyperparameters_of(tmp_path, "tensorboard") == {"lr": 2}
    assert hyperparameters_of(tmp_path, "tensorboard", "board/replaced-1") == {"lr": 1, "seed": str(2**63 + 1)}
    assert json.loads((tmp_path / "log.jsonl.hyperparameters.json.replaced").read_text())["lr"] == 1


def test_what_is_ambiguous_or_secret_is_refused_whole(tmp_path):
    import wandb

    loop = {}
    loop["loop"] = loop
    with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "jsonl")) as acc:
        for make, advice in [
            *((lambda s=s: torch.rand(s), "Histogram.*accel.Image") for s in [(8, 8), (8, 3, 5, 5), (3, 9, 3), 1001]),
            (lambda: accel.Image(torch.rand(3, 9, 3)), "layout=.*'CHW' or 'HWC'"),
            (lambda: accel.Image(torch.rand(9, 9, 9)), "layout=.*'NHW'"),
            (lambda: accel.Image(torch.rand(9, 9, 9, 9)), "C is 1, 3 or 4"),
            (lambda: accel.Image(CHW.long()), "Convert it to uint8"),
            (lambda: accel.Image("cat.png"), "PIL.Image.open"),
            (lambda: accel.Histogram(["a"]), "real numbers"),
            (lambda: accel.Histogram(torch.ones(2, dtype=torch.cfloat)), "real numbers"),
            (lambda: accel.Histogram([1], bins=513), "from 1 to 512"),
            (lambda: {"hf_token": "hunter2"}, "named like a secret"),
            (lambda: argparse.Namespace(lr=1), "accel.Hyperparameters"),
            (lambda: accel.Hyperparameters({}), "call of their own"),
            (lambda: accel.Hyperparameters([1]), "takes a dict"),
            (lambda: accel.Hyperparameters(loop), "contains itself"),
            (lambda: accel.Hyperparameters({"a.b": 1, "a": {"b": 2}}), "two values for 'a.b'"),
            (lambda: wandb.Html("<p>"), "Add wandb"),
        ]:
            with pytest.raises(accel.AccelError, match=advice):
                acc.log({"loss": 1, "value": make()})
    assert read_jsonl(tmp_path) == []


def test_media_that_a_server_cannot_take_go_to_a_file(tmp_path, monkeypatch):
    import mlflow

    with mock.patch.object(mlflow.MlflowClient, "log_artifact", side_effect=ImportError("no boto3")):  # noqa: SIM117
        with told("refused some.*no boto3"), accel.get_accelerator("cpu", trackers=trackers(tmp_path, "mlflow")) as acc:
            for step in (1, 2):
                acc.log({"image": CHW, "loss": step}, step)
    assert read_mlflow(tmp_path) == [(1, "loss", 1), (2, "loss", 2)]
    assert from_jsonl(tmp_path, "accel-mlflow-*.jsonl") == [(step, "image", PIXELS.tolist()) for step in (1, 2)]

    monkeypatch.setattr("accel.tracking.trackers.MOST_UNSENT_BYTES", 100)
    (tmp_path / "board").touch()
    with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "tensorboard")) as acc, told("has not got"):
        acc.log({"image": CHW})
        assert from_jsonl(tmp_path, "accel-tensorboard-*.jsonl") == [(0, "image", PIXELS.tolist())]


@on(2, backends=["fsdp"])
def test_shards_are_made_whole_and_no_process_fails_alone(make, tmp_path):
    with make(trackers=trackers(tmp_path, "jsonl", "tensorboard")) as acc:
        model = torch.nn.Linear(2, 4, bias=False)
        (kept := model.weight).data = torch.tensor([[0, 0.2], [0.2, 0.2], [0.8, 1], [1, 0]])
        acc.set_up(model, torch.optim.SGD(model.parameters()))
        acc.log({"w": accel.Histogram(model.weight, bins=2), "image": accel.Image(kept)})
        with warnings.catch_warnings(action="ignore"):
            acc.log({"own": torch.full((3, 5, 5), 9.0 * acc.rank)})
        acc.log(accel.Hyperparameters({"rank": acc.rank, "w": model.weight}))
        (writer := acc.get_tracker("tensorboard")).add_scalar("rank", acc.rank, 0)
        assert bool(writer) == bool(acc.get_tracker("jsonl")) == acc.is_main
        with pytest.raises(accel.AccelError, match="has only jsonl, tensorboard"):
            acc.get_tracker("wandb")
    if acc.is_main:
        whole = [(0, "w", ([5, 3], [0, 0.5, 1])), (0, "image", [[0, 51], [51, 51], [204, 255], [255, 0]])]
        assert from_jsonl(tmp_path) == [*whole, (0, "own", [[[0] * 3] * 5] * 5)]
        assert (READERS["tensorboard"](tmp_path), hyperparameters_of(tmp_path, "jsonl")["rank"]) == (
            [(0, "rank", 0)],
            0,
        )
