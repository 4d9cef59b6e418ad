"""`accel check`, on accel's own backends and on the one in docs/new-backend.md."""

import json

import pytest

from accel.tools.scenarios import SCENARIOS
from tests.end_to_end.test_package import PIP
from tests.manual.test_docs import blocks
from tests.support.jobs import ACCEL, ROOT, run

WITHOUT_MESH = sum(not scenario.name.startswith("a mesh") for scenario in SCENARIOS)
(CODE,), (PROJECT,) = (blocks(value, [ROOT / "docs" / "new-backend.md"])[0].values for value in ("python", "toml"))


@pytest.mark.xla
def test_the_command_lists_every_backend():
    report = json.loads(run(*ACCEL, "check", "--json", "--nproc", 1, env={"ACCEL_ACCUMULATION_STEPS": "7"})[0])
    assert report["passed"]
    assert [backend["backend"] for backend in report["backends"]] == ["cpu", "ddp", "apex", "xla", "fsdp"]
    for name in report["backends"]:
        lacks_bitwise = name["backend"] in ("apex", "xla")
        assert len(name["results"]) == (WITHOUT_MESH - lacks_bitwise) * name["available"]
        assert name["available"] or "se backend: " in name["detail"]
    assert set(report["backends"][0]["results"][0]) == {"scenario", "difference", "tolerance", "error", "passed"}


def test_the_guides_package_installs_and_passes_the_check(tmp_path):
    assert len((CODE + PROJECT).splitlines()) < 60
    (project := tmp_path / "project").mkdir()
    (project / "accel_chip.py").write_text(CODE)
    (project / "pyproject.toml").write_text(PROJECT)
    run(*PIP, "install", "--target", tmp_path / "installed", project)
    out, _ = run(*ACCEL, "check", "--backend", "Chip", "--json", env={"PYTHONPATH": str(tmp_path / "installed")})
    (report,) = json.loads(out)["backends"]
    assert (report["backend"], report["detail"][:11]) == ("chip", "2 processes")
    assert [result["passed"] for result in report["results"]] == [True] * (WITHOUT_MESH - 1)  # it has no bitwise


def test_the_check_catches_a_registered_backend_that_is_wrong(tmp_path):
    wrong = "ChipRuntime.all_sum = lambda *_: None\naccel.register_backend('chip', ChipAccelerator)\n"
    (tmp_path / "mine.py").write_text(CODE + wrong)
    out, _ = run(*ACCEL, "check", "--import", "mine", "--backend", "chip", cwd=tmp_path, status=1)
    lines = out.splitlines()
    assert lines[0] == "chip: available. 2 processes, device cpu, over shared memory"
    assert lines[1].split() == ["scenario", "difference", "tolerance", "verdict"]
    assert next(line for line in lines if "unequal token counts" in line).endswith("1e-05  FAIL")
