"""`acc.log`, with each tracker's real client, offline and on local files."""

import contextlib
import functools
import io
import json
import os
import threading
import warnings
from unittest import mock

import numpy
import pytest
import torch

import accel
from accel.runner import Checkpoint, Metrics, Progress
from tests.support.pool import on
from tests.support.toys import Toy, feed, told, toy


def read_jsonl(folder, pattern="log.jsonl"):
    rows = [json.loads(line) for path in sorted(folder.glob(pattern)) for line in path.read_text().splitlines()]
    return [(row["step"], name, value) for row in rows for name, value in row.items() if name != "step"]


def read_tensorboard(folder, name="board"):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / name)).Reload()
    return [(event.step, name, event.value) for name in events.Tags()["scalars"] for event in events.Scalars(name)]


def read_mlflow(folder):
    import mlflow

    client = mlflow.MlflowClient((folder / "mlruns").as_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("toys").experiment_id])
    assert (run.info.status, run.info.run_name) == ("FINISHED", "first")
    histories = (client.get_metric_history(run.info.run_id, name) for name in run.data.metrics)
    return [(row.step, row.key, row.value) for history in histories for row in history]


def read_wandb(folder):
    rows = wandb_rows(folder)
    return [(row["step"], name, row[name]) for row in rows for name in row if name != "step" and name[0] != "_"]


def wandb_records(folder, kind):
    from wandb.proto.wandb_internal_pb2 import Record

    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1  # which is the run's id
    records = (Record.FromString(data) for file in files for data in leveldb_records(file.read_bytes()))
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def wandb_rows(folder):
    return [wandb_items(history.item) for history in wandb_records(folder, "history")]


def wandb_items(items):
    found = {}
    for item in items:
        *outer, last = item.nested_key or [item.key]
        functools.reduce(lambda inner, key: inner.setdefault(key, {}), outer, found)[last] = json.loads(item.value_json)
    return found


def leveldb_records(log, block=2**15, header=7):
    """W&B's file is LevelDB's log, after a header of its own."""
    at, record = header, b""
    while at + header <= len(log):
        size, kind = int.from_bytes(log[at + 4 : at + 6], "little"), log[at + 6]
        record, at = record + log[at + header : at + header + size], at + header + size
        if kind in (1, 4):  # a whole record, or its last part
            yield record
            record = b""
        at += left if (left := -at % block) < header else 0


READERS = {"jsonl": read_jsonl, "tensorboard": read_tensorboard, "wandb": read_wandb, "mlflow": read_mlflow}


def trackers(folder, *names):
    given = {
        "jsonl": folder / "log.jsonl",
        "tensorboard": folder / "board",
        "wandb": {"dir": str(folder), "mode": "offline", "settings": {"silent": True, "x_disable_stats": True}},
        "mlflow": {"tracking_uri": (folder / "mlruns").as_uri(), "experiment_name": "toys", "run_name": "first"},
    }
    return {name: given[name] for name in names}


@pytest.fixture(autouse=True)
def _local_clients(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # where rows go that no tracker takes
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))


def train(folder, names, until):
    """Saves between update 2's two rows, and goes on. The loss of update n is 1 - n."""
    with accel.get_accelerator("cpu", trackers=trackers(folder, *names)) as acc:
        model, _ = toy(acc)
        if (resumed := acc.load(folder / "run")) is not None:
            acc.log({"val": {"w": model.w}})
        for _ in range(0 if resumed is None else 2, until):
            (step,) = feed(acc, model, 1)
            acc.log({"loss": step.loss})
            if step.index == 2:
                acc.save(folder / "run")
            if step.index % 2 == 0:
                acc.log({"val": {"w": model.w}})


EXPECTED = sorted([(n, "loss", 1 - n) for n in range(1, 6)] + [(n, "val/w", -n) for n in (2, 4)])


@pytest.mark.parametrize("name", READERS)
def test_a_resume_leaves_no_gap_or_repeat(name, tmp_path):
    train(tmp_path, [name], until=3)
    train(tmp_path, [name], until=5)
    assert sorted(READERS[name](tmp_path)) == EXPECTED


def test_a_server_that_is_away_gets_its_rows_after_the_resume(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setattr("accel.tracking.outboxes.SECONDS_BETWEEN_TRIES", 0.01)
    with mock.patch.object(mlflow.MlflowClient, "log_batch", side_effect=ConnectionError("refused")):  # noqa: SIM117
        with told("mlflow has failed. The run goes on.*refused"):
            train(tmp_path, ["mlflow", "jsonl"], until=3)
    train(tmp_path, ["mlflow", "jsonl"], until=5)
    assert sorted(read_mlflow(tmp_path)) == sorted(read_jsonl(tmp_path)) == EXPECTED


def test_a_server_that_hangs_holds_nothing_up(tmp_path, monkeypatch):
    import mlflow

    released = threading.Event()
    monkeypatch.setattr("accel.tracking.outboxes.SECONDS_TO_WAIT", 0.1)
    with mock.patch.object(mlflow, "MlflowClient", side_effect=lambda *_: released.wait(60) / 0):
        with told("mlflow has not got its last 4 row.*does not answer"):
            train(tmp_path, ["mlflow"], until=3)
        released.set()
        for thread in (thread for thread in threading.enumerate() if thread.name == "accel-tracker"):
            thread.join(60)
    assert read_jsonl(tmp_path, "accel-mlflow-*") == [
        (1, "loss", 0),
        (2, "loss", -1),
        (2, "val/w", -2),
        (3, "loss", -2),
    ]


@pytest.mark.parametrize("most", [2, 100])
def test_the_rows_of_a_file_that_cannot_be_written_go_to_another(tmp_path, monkeypatch, most):
    monkeypatch.setattr("accel.tracking.trackers.MOST_UNSENT_ROWS", most)
    (tmp_path / "board").touch()
    with told("tensorboard has failed. The run goes on"):
        train(tmp_path, ["tensorboard", "jsonl"], until=5)
    assert sorted(read_jsonl(tmp_path)) == sorted(read_jsonl(tmp_path, "accel-tensorboard-*")) == EXPECTED


@pytest.mark.parametrize("name", ["jsonl", "tensorboard"])
def test_a_file_gets_its_rows_once_it_can_be_written(tmp_path, name):
    (folder := tmp_path / "blocked").touch()
    with accel.get_accelerator("cpu", trackers=trackers(folder, name)) as acc, told("has failed"):
        model, _ = toy(acc)
        for step in feed(acc, model, 1, 1):
            acc.log({"loss": step.loss}, step)
        folder.unlink()
    assert READERS[name](folder) == [(1, "loss", 0), (2, "loss", -1)]


def test_a_failure_shows_no_secret(tmp_path, monkeypatch):
    import mlflow

    def refuse(uri):
        raise ConnectionError(f"{uri} refused hunter2%21 (hunter2!) and {os.environ['MLFLOW_TRACKING_TOKEN']}")

    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "hunter3")
    monkeypatch.setattr(mlflow, "MlflowClient", refuse)
    given = {"mlflow": {"tracking_uri": "http://me:hunter2%21@127.0.0.1:1"}}
    with warnings.catch_warnings(record=True, action="always") as caught:  # noqa: SIM117
        with accel.get_accelerator("cpu", trackers=given, record="record") as acc:
            model, _ = toy(acc)
            acc.log({"loss": feed(acc, model, 1)[0].loss})
            acc.save("run")
    assert sum("127.0.0.1:1 refused" in str(warning.message) for warning in caught) == 2
    assert not [warning for warning in caught if "hunter" in str(warning.message)]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()]


def test_what_may_be_logged(tmp_path):
    with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "jsonl")) as acc:
        acc.log({"a": numpy.float32(0.5), "b": torch.ones(1, requires_grad=True), "c": None, "d": 2**40 + 1}, 3)
        acc.log({"lr": [0.5], "rows": torch.arange(2), "e": torch.nan, "step": 4})
        acc.log({"f": True}, 1)
        for value in (b"1", torch.ones(2, 2), torch.ones(1001), object()):
            with pytest.raises(accel.AccelError, match="cannot write 'g'"):
                acc.log({"g": value})
        with pytest.raises(accel.AccelError, match="two values for 'g/h'"):
            acc.log({"g/h": 1, "g": {"h": 2}})
        with pytest.raises(accel.AccelError, match="takes a dict"):
            acc.log("loss", 1)
    assert read_jsonl(tmp_path) == [
        *[(3, "a", 0.5), (3, "b", 1), (3, "d", 2**40 + 1)],
        *[(4, "lr/0", 0.5), (4, "rows/0", 0), (4, "rows/1", 1), (4, "e", None), (1, "f", 1)],
    ]


def test_a_step_is_never_rounded_or_dropped_in_silence(tmp_path):
    with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "jsonl")) as acc:
        for step in ("first", "1", 0.5, torch.nan, torch.inf, torch.ones(2), numpy.ones(2)):
            with pytest.raises(accel.AccelError, match="Give a whole number"):
                acc.log({"loss": 1}, step)
        acc.log({"a": 1}, 2.0)
        acc.log({"b": 1, "step": 2**53 + 1}, torch.tensor(2**53 + 1))
        acc.log({"c": 1, "step": 7}, 2**54)
    assert read_jsonl(tmp_path) == [(2, "a", 1), (2**53 + 1, "b", 1), (2**54, "logged_step", 7), (2**54, "c", 1)]


def test_a_step_stands_for_its_index_as_the_argument_or_as_a_value(tmp_path):
    model = torch.nn.Linear(1, 1)
    with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "jsonl")) as acc:
        acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1))
        steps = []
        for _ in range(3):
            acc.backward_step(model(torch.ones(1, 1)).sum())
            steps.append(acc.optimizer_step())
        acc.log({"a": 1}, steps[0])
        acc.log({"b": 1, "step": steps[1]})
        acc.log({"c": 1, "step": steps[2]}, steps[2])
    assert read_jsonl(tmp_path) == [(1, "a", 1), (2, "b", 1), (3, "c", 1)]


def test_an_earlier_cell_s_error_does_not_fail_a_notebook_s_run(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.ps1", "In : ", raising=False)
    monkeypatch.setattr("sys.last_value", NameError("a slip"), raising=False)
    with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "mlflow")) as acc:
        acc.log({"loss": 1}, 1)
    assert read_mlflow(tmp_path) == [(1, "loss", 1)]  # which also wants it FINISHED


def test_the_config(monkeypatch):
    monkeypatch.setenv("ACCEL_TRACKERS", "{JSONL: log.jsonl, wandb: true, mlflow: false}")
    with accel.get_accelerator("cpu") as acc:
        assert acc.config.trackers == {"jsonl": "log.jsonl", "wandb": {}}
    with mock.patch("importlib.util.find_spec", return_value=None), pytest.raises(accel.ConfigError, match="pip inst"):
        accel.get_accelerator("cpu")
    for given, message in [
        ("wandb", "must be a mapping"),
        ({"wanb": {}}, "wandb"),
        ({"jsonl": True}, "needs a path"),
        ({"tensorboard": "s3://bucket"}, "on this host"),
        ({"wandb": "project"}, "mapping of its options"),
        ({"mlflow": {"experiment": "x"}}, "experiment_name"),
    ]:
        with pytest.raises(accel.ConfigError, match=message):
            accel.Config(trackers=given)


@on(2, backends=["cpu"])
def test_only_the_main_process_logs_and_the_runner_uses_the_trackers(make, tmp_path):
    with make(trackers=trackers(tmp_path, "jsonl")) as acc:
        acc.log({"rank": acc.rank})
        acc.print("a", "b", sep="-", file=(printed := io.StringIO()))
        assert printed.getvalue() == ("a-b\n" if acc.is_main else "")
        acc.barrier()
        assert read_jsonl(tmp_path) == [(0, "rank", 0)]
        acc.barrier()
    for steps, hooks in [(2, [Metrics(1, jsonl=tmp_path / "log.jsonl")]), (5, [])]:
        with make(trackers=trackers(tmp_path, "jsonl")) as acc:
            model, hooks = Toy(), [*hooks, Checkpoint(tmp_path / "run"), Progress(enabled=False)]
            runner = accel.Runner(acc, model, torch.optim.SGD(model.parameters(), 1), step=Toy.loss, hooks=hooks)
            runner.fit([torch.ones(1)] * 10, max_steps=steps)
    if acc.is_main:
        assert [row for row in read_jsonl(tmp_path) if row[1] == "loss"] == [
            (1, "loss", 0),
            (2, "loss", -1),
            (5, "loss", -3),
        ]


@pytest.mark.parametrize("name", ["jsonl", "tensorboard"])
def test_no_curve_is_cut_until_training_goes_on(name, tmp_path):
    train(tmp_path, [name], until=5)
    with accel.get_accelerator("cpu", trackers=trackers(tmp_path, name)) as acc:
        model, _ = toy(acc)
        acc.log({"parameters": 1})
        acc.load(tmp_path / "run")
        acc.log({"test": model.w})
    assert sorted(READERS[name](tmp_path)) == sorted([*EXPECTED, (0, "parameters", 1), (2, "test", -2)])


def test_rows_from_before_the_first_update_stand_once(tmp_path):
    for is_first in (True, False):
        with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "jsonl", "tensorboard")) as acc:
            model, _ = toy(acc)
            acc.log({"val": 3})
            acc.log({"loss": 4}, feed(acc, model, 1)[0])
        assert read_jsonl(tmp_path) == read_tensorboard(tmp_path) == [(0, "val", 3), (1, "loss", 4)]
        assert (tmp_path / "log.jsonl.replaced").exists() != is_first


def test_the_step_goes_on_with_a_second_optimizer(tmp_path):
    def update(model, optimizer):
        acc.backward_step(model(1), optimizer)
        acc.optimizer_step(optimizer)
        acc.log({"x": 0})

    for is_resumed in (False, True):
        with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "jsonl")) as acc:
            first, second = toy(acc), toy(acc)
            for stage in [second] if acc.load(tmp_path / "run") is not None else [first, first, second]:
                update(*stage)
            acc.save(tmp_path / "run")
        assert [step for step, *_ in read_jsonl(tmp_path)] == [1, 2, 3, 4][: 3 + is_resumed]


def test_mlflow_takes_any_name_and_another_experiment_gets_a_run_of_its_own(tmp_path):
    given = trackers(tmp_path, "mlflow")
    with accel.get_accelerator("cpu", trackers={"mlflow": given["mlflow"] | {"experiment_name": "earlier"}}) as acc:
        acc.log({"old": 1}, 1)
        acc.save(tmp_path / "run")
    with accel.get_accelerator("cpu", trackers=given) as acc:
        acc.load(tmp_path / "run")
        acc.log({"acc@1": 2, "/a/../b": 3}, 2)
    assert sorted(read_mlflow(tmp_path)) == [(1, "old", 1), (2, "_/a/_/b", 3), (2, "acc_1", 2)]


def test_mlflow_keeps_names_apart_that_it_would_spell_alike(tmp_path):
    with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "mlflow")) as acc:
        acc.log({"p<1": 1, "p>1": 2, "p_1": 3}, 1)
        acc.log({"p_1": 3, "p>1": 2, "p<1": 1}, 2)
    curves = {(name, value) for _, name, value in read_mlflow(tmp_path)}
    assert (sorted(value for _, value in curves), len(dict(curves)), dict(curves)["p_1"]) == ([1, 2, 3], 3, 3)


def test_mlflow_keeps_them_apart_across_rows_and_a_resume(tmp_path):
    for step, names in enumerate([["p<1", "p>1", "q_1"], ["p_1", "p>1", "q@1", "p<1"]]):
        with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "mlflow")) as acc:
            acc.load(tmp_path / "run")
            for name in names:
                acc.log({name: ord(name[0]) * ord(name[1])}, step)
                acc.save(tmp_path / "run")
    curves = {(name, value) for _, name, value in read_mlflow(tmp_path)}
    assert len(curves) == len(dict(curves)) == len({value for _, value in curves}) == 5


def test_the_script_may_end_its_own_wandb_run(tmp_path):
    import wandb

    run = wandb.init(**trackers(tmp_path, "wandb")["wandb"])
    with accel.get_accelerator("cpu", trackers={"wandb": True}) as acc, warnings.catch_warnings():
        warnings.filterwarnings("error", "The tracker")
        for step in range(50):
            acc.log({"x": step}, step)
        run.finish()
    assert read_wandb(tmp_path) == [(step, "x", step) for step in range(50)]


@on(2, backends=["cpu"])
def test_rows_with_no_tracker_go_to_a_file_and_all_processes_refuse_a_matrix(make, tmp_path):
    with contextlib.chdir(tmp_path):
        with make(trackers=False) as acc:
            acc.log({"a": 1})
        with make() as acc, told("No trackers are set") if acc.is_main else contextlib.nullcontext():
            acc.log({"b": 2})
            with pytest.raises(accel.AccelError, match="cannot write 'c'"):
                acc.log({"c": torch.ones(5, 5)})
    assert not acc.is_main or read_jsonl(tmp_path, "*.jsonl") == [(0, "b", 2)]
