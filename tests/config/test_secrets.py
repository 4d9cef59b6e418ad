"""No password or token of a config is ever shown."""

import pickle
import traceback
from argparse import Namespace
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import accel
from accel.tools.cli import main

SECRET = "hunter2hunter2"
URLS = [
    f"https://me:{SECRET}@127.0.0.1/a.yaml",
    f"https://{SECRET}@127.0.0.1/{'long/' * 30}a.yaml",
    f"postgresql+psycopg2://me:a/b?{SECRET}@127.0.0.1/a.json",
    f"https://127.0.0.1/a.yaml?sig={SECRET}",
]


@pytest.mark.parametrize("url", URLS)
def test_a_config_prints_without_them_and_still_has_them(url):
    trackers = {
        "mlflow": {"tracking_uri": url, "experiment_name": "toys"},
        "wandb": {"settings": {"api_key": SECRET, "x_extra_http_headers": {"X-Auth": SECRET}}},
    }
    config = accel.Config(trackers=trackers, record=url)
    boxed = accel.Config(trackers={"wandb": {"settings": Namespace(api_key=SECRET)}})
    for shown in (str(config), repr(config), repr(config.trackers), str(config.model_dump()), config.model_dump_json()):
        assert ("hunter" in shown, "toys" in shown, "127.0.0.1" in shown) == (False, True, True)
    assert "hunter" not in f"{boxed} {boxed.trackers}"
    assert pickle.loads(pickle.dumps(config)).trackers == accel.config.read_settings(config).config.trackers == trackers


@pytest.mark.parametrize("url", URLS)
def test_errors_do_not_have_them(url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("twice.yaml").write_text(f"trackers: {{wandb: {{settings: {{api_key: {SECRET}, api_key: {SECRET}x}}}}}}")
    for cfg in [
        url,
        Path(url),
        "twice.yaml",
        {"record": url},
        {"record": Path(url)},
        {"record": [url]},
        {"backend": url},
        {"seed": OmegaConf.create({"token": SECRET})},
        {"trackers": {"jsonl": url}},
        {"trackers": {"tensorboard": Path(url)}},
        {"trackers": {"wandb": SECRET}},
        {"trackers": {"mlflow": {"tracking_url": url}}},
        {"trackers": f"{{wandb: {{settings: {{api_key: {SECRET}}}"},
        {"trackers": {"mlflow": {"tracking_uri": url}}, "TRACKERS": {"wandb": True}},
        {"trackers": {"mlflow": {"tracking_uri": url}}, "min_loss_scale": 8, "max_loss_scale": 4},
    ]:
        with pytest.raises(accel.AccelError) as caught:
            accel.get_accelerator(cfg)
        assert "hunter" not in "".join(traceback.format_exception(caught.value))
    for options in (["--config", url], ["--set", f"trackers={{jsonl: '{url}'}}"]):
        assert main(["run", *options, "twice.yaml"]) == 2
        assert "hunter" not in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["twice.yaml"]
