"""Backends that other packages add."""

import sys

import pytest

import accel
from accel.backends import choice


class Mine(accel.CPUAccelerator):
    backend = "mine"


def offer(folder, package, line):
    (info := folder / f"{package}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[accel.backends]\n{line}\n")


def test_register_backend(request):
    request.addfinalizer(choice.registered.clear)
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
