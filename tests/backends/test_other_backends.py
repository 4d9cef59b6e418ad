"""Backends that other packages add."""

import json
import sys

import pytest

import accel
from accel.backends import registry
from accel.check.scenarios import SCENARIOS
from tests.end_to_end.test_package import PIP
from tests.manual.test_docs import blocks
from tests.support.jobs import ACCEL, ROOT, run

(CODE,), (PROJECT,) = (blocks(each, [ROOT / "docs" / "new-backend.md"])[0].values for each in ("python", "toml"))


class Mine(accel.CPUAccelerator):
    backend = "mine"


def offer(folder, package, line):
    (info := folder / f"{package}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[accel.backends]\n{line}\n")


def test_the_guides_package_installs_and_passes_the_check(tmp_path):
    assert len((CODE + PROJECT).splitlines()) < 60
    (project := tmp_path / "project").mkdir()
    (project / "accel_chip.py").write_text(CODE)
    (project / "pyproject.toml").write_text(PROJECT)
    run(*PIP, "install", "--target", tmp_path / "installed", project)
    out, _ = run(*ACCEL, "check", "--backend", "Chip", "--json", env={"PYTHONPATH": str(tmp_path / "installed")})
    (report,) = json.loads(out)["backends"]
    assert (report["backend"], report["detail"][:11]) == ("chip", "2 processes")
    assert [each["passed"] for each in report["results"]] == [True] * len(SCENARIOS)


def test_the_check_catches_a_registered_backend_that_is_wrong(tmp_path):
    wrong = "ChipRuntime.all_sum = lambda *_: None\naccel.register_backend('chip', ChipAccelerator)\n"
    (tmp_path / "mine.py").write_text(CODE + wrong)
    out, _ = run(*ACCEL, "check", "--import", "mine", "--backend", "chip", cwd=tmp_path, status=1)
    assert "chip: available" in out
    assert "FAIL" in next(line for line in out.splitlines() if "unequal token counts" in line)


def test_register_backend(request):
    request.addfinalizer(registry.registered.clear)
    with pytest.raises(accel.ConfigError, match="not a known backend"):
        accel.get_accelerator("mine")
    for _ in range(2):
        accel.register_backend("Mine", Mine)
    assert type(accel.get_accelerator("MINE")) is Mine
    for name, cls, message in [
        ("nccl", Mine, "a plain word that is not accel's"),
        ("other", Mine, 'must say backend = "other"'),
        ("other", accel.Accelerator, r"subclass of accel\.Accelerator with open_runtime"),
        ("mine", type("Second", (Mine,), {}), "already registered"),
    ]:
        with pytest.raises(accel.AccelError, match=message):
            accel.register_backend(name, cls)


def test_a_broken_package_harms_no_other_backend(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    offer(tmp_path, "broken", "lost = missing:Lost\ncpu = missing:Lost\nodd = json:loads\ntwice = missing:One")
    offer(tmp_path, "rival", "twice = missing:Two")
    assert accel.get_accelerator("cpu").backend == "cpu"
    for name, message in [("lost", "reinstall broken"), ("odd", "must be a subclass"), ("twice", "broken and rival")]:
        with pytest.raises(accel.BackendUnavailableError, match=message):
            accel.get_accelerator(name)
    with pytest.raises(accel.ConfigError, match="Did you mean 'lost'"):
        accel.get_accelerator("lots")
