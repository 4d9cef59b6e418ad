"""A script that also uses a tracker by itself: through `get_tracker`, or in a run that it has opened."""

import os
from unittest import mock

import pytest

import accel
from tests.support.toys import feed, told, toy
from tests.tracking.test_trackers import (
    READERS,
    _local_clients,  # noqa: F401 (a fixture)
    read_jsonl,
    read_mlflow,
    read_tensorboard,
    read_wandb,
    trackers,
    wandb_records,
    wandb_rows,
)


def curves_of_wandb(folder):
    """By name, the points that W&B draws, on the axis that is defined for each."""
    axes = {metric.name: metric.step_metric for metric in wandb_records(folder, "metric") if metric.step_metric}
    curves = {}
    for row in wandb_rows(folder):
        for name, value in row.items():
            curves.setdefault(name, []).append((row.get(axes.get(name, "_step")), value))
    return curves


def test_wandb_takes_any_name(tmp_path):
    names = ["a*b", "*", "c*", "**d", "", "_step", "_runtime", "e\x1b[2J"]
    with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "wandb")) as acc:
        acc.log({name: 10 + number for number, name in enumerate(names)}, 1)
        acc.log({"loss": 5}, 2)
    first, second = wandb_rows(tmp_path)
    found = [name for number in range(len(names)) for name in first if first[name] == 10 + number]
    assert (found[:4], len(found), second["loss"]) == (names[:4], len(names), 5)
    assert "\x1b" not in "".join(found)
    assert "a*" in {metric.glob_name for metric in wandb_records(tmp_path, "metric") if metric.step_metric == "step"}


@pytest.mark.parametrize("opener", ["script", "accel"])
def test_the_script_s_own_wandb_steps_are_kept(tmp_path, opener):
    import wandb

    if opener == "script":
        wandb.init(**trackers(tmp_path, "wandb")["wandb"])
    with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "wandb")) as acc:
        run = acc.get_tracker("wandb")
        assert run is wandb.run
        for update in range(6):
            run.log({"before": update}, step=update)
            acc.log({"loss": update, "a*b": update}, update + 1)
            acc.log({"rate": update}, update + 1)
            wandb.log({"after": update}, step=update)
        wandb.log({"epochs": 0}, step=6)
        for epoch in range(1, 4):
            for update in range(3 + 3 * epoch, 6 + 3 * epoch):
                acc.log({"loss": update}, update + 1)
            wandb.log({"epochs": epoch}, step=6 + epoch, commit=epoch == 2)
        acc.log({"loss": 15}, 16)
        wandb.log({"step": 99, "plain": 1})
    if opener == "script":
        wandb.log({"epochs": 4}, step=10)
        run.finish()
    curves = curves_of_wandb(tmp_path)
    assert curves["before"] == curves["after"] == [(update, update) for update in range(6)]
    assert curves["epochs"] == [(6 + epoch, epoch) for epoch in range(5 if opener == "script" else 4)]
    assert curves["loss"] == [(update + 1, update) for update in range(16)]
    assert (curves["rate"], len(curves["a*b"]), len(curves["plain"])) == (curves["loss"][:6], 6, 1)
    assert [metric.glob_name for metric in wandb_records(tmp_path, "metric") if metric.glob_name] == []


def test_wandb_log_in_a_run_that_accel_has_opened(tmp_path):
    import wandb

    with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "wandb")) as acc:
        acc.load(tmp_path / "run")
        acc.log({"loss": 0}, 0)
        for step in range(1, 4):
            acc.log({"loss": step}, step)
            wandb.log({"own": step}, step=step - 1)
    curves = curves_of_wandb(tmp_path)
    assert (curves["own"], curves["loss"], wandb.run) == ([(0, 1), (1, 2), (2, 3)], [(n, n) for n in range(4)], None)


@pytest.fixture
def mlflow(tmp_path):
    import mlflow

    with mock.patch.dict(os.environ), mock.patch("mlflow.tracking.fluent._active_experiment_id", None):
        mlflow.set_tracking_uri((tmp_path / "mlruns").as_uri())
        yield mlflow
        while mlflow.active_run():
            mlflow.end_run()
        mlflow.set_tracking_uri(None)


def test_mlflow_follows_the_experiment_that_is_chosen(mlflow):
    def experiment(**options):
        with accel.get_accelerator("cpu", trackers={"mlflow": options}) as acc:
            return mlflow.get_experiment(acc.get_tracker("mlflow").info.experiment_id).name

    assert experiment() == "Default"
    os.environ["MLFLOW_EXPERIMENT_NAME"] = "named"
    assert (experiment(), experiment(), experiment(experiment_name="config")) == ("named", "named", "config")
    mlflow.set_experiment("set")
    assert experiment() == "set"
    del os.environ["MLFLOW_EXPERIMENT_NAME"]
    os.environ["MLFLOW_EXPERIMENT_ID"] = mlflow.create_experiment("numbered")
    assert experiment() == "numbered"


def test_an_mlflow_run_that_the_script_opened_is_used_and_left_open(mlflow, tmp_path):
    def log(**options):
        with accel.get_accelerator("cpu", trackers={"mlflow": options}) as acc:
            acc.log({"loss": 1}, 1)

    def state(run):
        found = mlflow.get_run(run.info.run_id)
        return found.info.status, found.data.metrics

    for by_id in (False, True):
        with mlflow.start_run() as run:
            log(**{"run_id": run.info.run_id} if by_id else {})
            assert state(run) == ("RUNNING", {"loss": 1})
    by_config, by_variable = (mlflow.MlflowClient().create_run("0") for _ in range(2))
    log(run_id=by_config.info.run_id)
    with mock.patch.dict(os.environ, MLFLOW_RUN_ID=by_variable.info.run_id):
        log()
    assert state(by_config) == state(by_variable) == ("RUNNING", {"loss": 1})

    with accel.get_accelerator("cpu", trackers={"mlflow": True}) as acc:
        own, folds = acc.get_tracker("mlflow"), []
        for fold in range(2):
            with mlflow.start_run() as run:
                acc.log({"fold": fold}, 1)
                folds.append(run)
    assert [*map(state, [own, *folds])] == [("FINISHED", {}), ("FINISHED", {"fold": 0}), ("FINISHED", {"fold": 1})]

    with accel.get_accelerator("cpu", trackers={"mlflow": True}) as acc:
        taken_over = mlflow.start_run(acc.get_tracker("mlflow").info.run_id)
    log(**trackers(tmp_path / "elsewhere", "mlflow")["mlflow"])
    assert (state(taken_over), read_mlflow(tmp_path / "elsewhere")) == (("RUNNING", {}), [(1, "loss", 1)])
    assert len(mlflow.MlflowClient().search_runs(["0"])) == 8


def test_each_tracker_s_own_object_writes_beside_accel_across_a_resume(tmp_path):
    import mlflow

    for steps in ([1, 2], [2, 3]):
        with accel.get_accelerator("cpu", trackers=trackers(tmp_path, *READERS)) as acc:
            model, _ = toy(acc)
            writer = acc.get_tracker("tensorboard")
            acc.load(tmp_path / "run")
            for step in steps:
                acc.log({"loss": step}, feed(acc, model, 1)[0])
                writer.add_scalar(f"own{steps[0]}", step, step)
                if step == 1:
                    acc.save(tmp_path / "run")
            if steps[0] == 2:
                assert acc.get_tracker("jsonl") == tmp_path / "log.jsonl"
                client = mlflow.MlflowClient((tmp_path / "mlruns").as_uri())
                client.log_metric(acc.get_tracker("mlflow").info.run_id, "own", 7, step=3)
                acc.get_tracker("wandb").log({"own": 7})
                acc.get_tracker("wandb").finish()
    losses = {(step, "loss", step) for step in (1, 2, 3)}
    assert set(read_jsonl(tmp_path)) == losses
    assert set(read_tensorboard(tmp_path)) >= losses | {(1, "own1", 1), (2, "own2", 2), (3, "own2", 3)}
    assert set(read_mlflow(tmp_path)) == losses | {(3, "own", 7)}
    rows = wandb_rows(tmp_path)
    assert ({(row["step"], "loss", row["loss"]) for row in rows if "loss" in row}, rows[-1]["own"]) == (losses, 7)


def test_a_run_from_before_the_load_stays_in_use(tmp_path):
    with accel.get_accelerator("cpu", trackers=trackers(tmp_path / "first", "wandb")) as acc:
        acc.log({"loss": 1}, 1)
        acc.save(tmp_path / "run")
    with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "wandb")) as acc:
        run = acc.get_tracker("wandb")
        with told(r"call get_tracker\(\) after load"):
            acc.load(tmp_path / "run")
        acc.log({"loss": 2}, 2)
        assert acc.get_tracker("wandb") is run
    assert read_wandb(tmp_path) == [(1, "loss", 1), (2, "loss", 2)]


def test_with_nowhere_to_write_the_same_lines_run(tmp_path):
    (tmp_path / "board").touch()
    with accel.get_accelerator("cpu", trackers=False) as acc:
        (run := acc.get_tracker("wandb")).summary["best"] = 1
    with accel.get_accelerator("cpu", trackers=trackers(tmp_path, "tensorboard")) as acc, told("does nothing"):
        (writer := acc.get_tracker("tensorboard")).add_text("a", "b")
    assert (bool(run), bool(writer), os.listdir(tmp_path)) == (False, False, ["board"])
