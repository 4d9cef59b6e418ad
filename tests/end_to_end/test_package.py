"""The package as a user gets it, and the demo."""

import os
import re
import shutil
import sys

import pytest

from tests.support.jobs import ROOT, run

PIP = [sys.executable, "-m", "pip", "--quiet"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(tmp_path, source):
    project, target = tmp_path / "project", tmp_path / "installed"
    shutil.copytree(ROOT / "accel", project / "accel", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, project)
        (requirement,) = tmp_path.glob("accel_torch-*.whl")
    else:
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Start"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *command, cwd=project)
        requirement = f"git+{project.as_uri()}"
    run(*PIP, "install", "--no-deps", "--target", target, requirement)

    (tmp_path / "where.py").write_text("import accel; print(accel.__file__, accel.get_accelerator('cpu').backend)")
    command = [sys.executable, target / "bin" / "accel", "run", "--nproc", 1, "where.py"]
    out, _ = run(*command, cwd=tmp_path, env={"PYTHONPATH": os.fspath(target)})
    assert out.splitlines()[-1].split() == [str(target / "accel" / "__init__.py"), "cpu"]
    assert (target / "accel" / "py.typed").exists()


def test_the_demo_gives_the_same_run_twice(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "error::UserWarning")
    # Its length is odd, so that the passages start at every place in it.
    (tmp_path / "text.txt").write_text("Change one key and get the same run. " * 600)
    out, err = run(sys.executable, ROOT / "examples" / "demo.py", "--data", tmp_path / "text.txt", "--epochs", 4)
    one, two = re.findall(r"^validation loss (\S+), and the model writes:\n(.*)", out, re.MULTILINE)
    assert one == two
    assert float(one[0]) < 0.5
    assert {"get", "same", "run."} <= set(one[1].split())
    killed_after = re.search(r"update +(\d+)/\d+  is done, and rank 0 now gets a SIGKILL", out)[1]
    assert re.search(rf"rank 0 is lost. Rank 1 has saved \S+-step-{killed_after},", err)
    assert "largest weight difference: 0" in out.splitlines()
