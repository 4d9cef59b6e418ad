"""`make test-gpu`: the CUDA tests, `accel check` and the benchmarks on this host's GPUs, as one Markdown report.

It runs on the Python that starts it, installs nothing, and needs no network. Each part has a time limit, and what it
had not finished by then is reported as failed.
"""

import argparse
import contextlib
import dataclasses
import datetime
import importlib.util
import json
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
# By import name, with the name to install it by.
NEEDED = {name: name for name in ("torch", "cloudpickle", "numpy", "pydantic", "safetensors", "tqdm", "pytest")}
NEEDED["yaml"] = "PyYAML"
# Seconds from the start by which each part must have ended, so that one gets what those before it have left.
CHECK_BY, TESTS_BY, BENCHMARKS_BY = 100, 340, 570


@dataclasses.dataclass
class Section:
    title: str
    lines: list[str]
    passed: bool


class Session:
    """Runs commands on the working tree's accel, and keeps their output in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._start = folder, time.monotonic()

    def seconds(self) -> float:
        return time.monotonic() - self._start

    def run(self, name: str, arguments: list[object], deadline: float) -> str | None:
        """Runs Python with these arguments. Returns what went wrong, or None."""
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        print(f"{name} ...", flush=True)
        with open(self.folder / f"{name}.out", "w") as out, open(self.folder / f"{name}.err", "w") as err:
            options = {"cwd": ROOT, "env": os.environ | {"PYTHONPATH": path}, "stdout": out, "stderr": err}
            process = subprocess.Popen([sys.executable, "-u", *map(str, arguments)], start_new_session=True, **options)
        try:
            status = process.wait(max(0, deadline - self.seconds()))
        except subprocess.TimeoutExpired:
            return f"It ran out of time: see {name}.out."
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # also its workers, which would keep the GPUs' memory
        return f"It exited with status {status}: see {name}.out and {name}.err." if status else None


def run_check(session: Session, backends: list[str], nproc: int) -> Section:
    lines, failures = table_head("backend", "layout", "passed", "failed"), []
    for backend in backends:
        name = f"check-{backend}"
        failure = session.run(
            name, ["-m", "accel", "check", "--json", "--backend", backend, "--nproc", nproc], CHECK_BY
        )
        failures += [f"`{backend}`: {failure}"] if failure else []
        with contextlib.suppress(json.JSONDecodeError):  # it was cut off, which `failure` says
            (report,) = json.loads((session.folder / f"{name}.out").read_text())["backends"]
            failed = [result["scenario"] for result in report["results"] if not result["passed"]]
            passed = f"{len(report['results']) - len(failed)} of {len(report['results'])}"
            lines.append(table_row(f"`{backend}`", report["detail"], passed, "; ".join(failed)))
    return Section("accel check", [*lines, "", *failures], not failures)


def run_tests(session: Session, options: list[str]) -> Section:
    results = session.folder / "tests.xml"
    results.unlink(missing_ok=True)
    failure = session.run("tests", ["-m", "pytest", "-v", "tests/cuda", f"--junitxml={results}", *options], TESTS_BY)
    lines = [failure] if failure else []
    if results.exists():
        cases = list(ElementTree.parse(results).iter("testcase"))
        failed = [case.get("name") for case in cases if any(child.tag in ("failure", "error") for child in case)]
        reasons = [skip.get("message") for case in cases for skip in case.iter("skipped")]
        lines += [
            f"{len(cases) - len(failed) - len(reasons)} passed, {len(failed)} failed, {len(reasons)} skipped.",
            "",
        ]
        lines += [f"- Failed: `{name}`" for name in failed]
        lines += [f"- {reasons.count(reason)} skipped: {reason}" for reason in dict.fromkeys(reasons)]
    if importlib.util.find_spec("apex") is None:
        lines.append("- Apex is not installed, so the `apex` tests ran on a stand-in for it.")
    return Section("CUDA tests", lines, not failure)


def run_benchmarks(session: Session, jobs: list[tuple[str, str]], nproc: int, options: list[object]) -> Section:
    columns = ["ms per update", "speed against hand-tuned", "against the faster of Accelerate and Fabric"]
    lines = table_head("backend", "variant", "workload", *columns, "peak MB: accel, hand-tuned")
    failures = []
    for backend, variant in jobs:
        name = f"speed-{backend}-{variant}"
        results = session.folder / f"{name}.json"
        results.unlink(missing_ok=True)
        job = ["--backend", backend, "--variant", variant, "--nproc", nproc, "--out", results]
        failure = session.run(name, [ROOT / "benchmarks" / "speed.py", *job, *options], BENCHMARKS_BY)
        failures += [f"`{backend}`, {variant}: {failure}"] if failure else []
        for row in json.loads(results.read_text())["rows"] if results.exists() else ():
            if "not_run" in row:
                failures.append(f"`{backend}`, {variant}: not run. {row['not_run']}")
                continue
            ours, by_hand = row["contenders"]["accel"], row["contenders"]["hand-tuned"]
            rivals = "not run" if row["baseline"] == "hand-tuned" else quartiles(ours["speed_up"])
            peaks = ", ".join(
                "?" if figures["peak_mb"] is None else f"{figures['peak_mb']:.0f}" for figures in (ours, by_hand)
            )
            figures = f"{ours['ms']:.1f}", quartiles(ours["against_hand_tuned"]), rivals, peaks
            lines.append(table_row(f"`{backend}`", variant, row["workload"], *figures))
    method = f"From `benchmarks/speed.py --nproc {nproc} {' '.join(map(str, options))}`."
    return Section("Speed", [method, "", *lines, "", *failures], not failures)


def quartiles(ratios: list[float]) -> str:
    return "{1:.2f} ({0:.2f} to {2:.2f})".format(*ratios)


def table_head(*columns: str) -> list[str]:
    return [table_row(*columns), "|---" * len(columns) + "|"]


def table_row(*cells: str) -> str:
    return f"| {' | '.join(' '.join(cell.replace('|', '/').split()) for cell in cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="the folder for report.md and the logs")
    parser.add_argument("--rehearse", action="store_true", help="try a small part of it on the CPU")
    args = parser.parse_args()
    if missing := [package for name, package in NEEDED.items() if importlib.util.find_spec(name) is None]:
        return fail(f"{sys.executable} lacks {' '.join(missing)}. Install those, or name another Python with PYTHON=.")
    args.out.mkdir(parents=True, exist_ok=True)
    session = Session(args.out.absolute())

    import torch

    if args.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        hardware, nproc, backends, jobs = "the CPU, as a rehearsal", 2, ["ddp"], [("ddp", "fp32")]
        tests, sizes = ["-k", "test_peak_memory"], ["--workload", "tiny", "--rounds", 2]
    elif nproc := torch.cuda.device_count():
        hardware = f"{nproc} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda or torch.version.hip}"
        backends = ["ddp", *(["fsdp"] if nproc > 1 else []), *(["apex"] if importlib.util.find_spec("apex") else [])]
        jobs = [*((backend, "bf16") for backend in backends), ("ddp", "fp32")]
        tests, sizes = [], ["--size", 4, "--rounds", 7]
    else:
        return fail(f"torch {torch.__version__} sees no GPU. `make test-cuda` runs the tests on a simulated one.")

    sections = [run_check(session, backends, nproc), run_tests(session, tests)]
    sections.append(run_benchmarks(session, jobs, nproc, sizes))
    software = f"torch {torch.__version__}, Python {platform.python_version()}"
    lines = [f"# accel on {hardware}", "", f"{software}, on {datetime.date.today()}, in {session.seconds():.0f} s."]
    for section in sections:
        lines += ["", f"## {section.title}: {'passed' if section.passed else 'FAILED'}", "", *section.lines]
    (args.out / "report.md").write_text(text := "\n".join(lines).replace("\n\n\n", "\n\n").rstrip() + "\n")
    print(f"\n{text}\nThis report is in {args.out / 'report.md'}.")
    return 0 if all(section.passed for section in sections) else 1


def fail(message: str) -> int:
    print(message, file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
