"""Time per update: accel beside Accelerate, Fabric and hand-written loops. See docs/performance.md."""

import argparse
import json
import os
import sys
from pathlib import Path

import torch
from measure import measure
from workloads import WORKLOADS

import accel

VARIANTS = {
    "fp32": {},
    "accumulate": {"accumulation_steps": 4},
    "bf16": {"precision": "bf16"},
    "compile": {"compile": True},
    "O2": {"opt_level": "O2"},  # only for apex
}
BACKENDS = ["cpu", "ddp", "apex", "xla", "fsdp"]
LARGEST_EARLY_GAP = 1e-3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", nargs="+", default=BACKENDS, choices=BACKENDS)
    parser.add_argument("--nproc", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--workload", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--variant", nargs="+", default=["fp32"], choices=VARIANTS)
    parser.add_argument("--size", type=int, default=1, help="widens models and batches: 4 suits a GPU or TPU")
    parser.add_argument("--exact", action="store_true", help="time bitwise, shard_optimizer and record")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--out", type=Path, default=Path("runs/speed.json"))
    args = parser.parse_args()

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints each start and stop
    rows = []
    for backend, nproc, variant in ((b, n, v) for b in args.backend for n in args.nproc for v in args.variant):
        if (variant == "O2" and backend != "apex") or (backend == "fsdp" and nproc == 1):
            continue
        job = {"backend": backend, "processes": nproc, "variant": variant}
        try:
            results = accel.launch(
                measure, backend, VARIANTS[variant], args.workload, args.size, args.rounds, args.exact, nproc=nproc
            )
        except accel.AccelError as error:
            if "BackendUnavailableError" not in str(error):
                raise
            rows.append(job | {"not_run": str(error).rpartition("BackendUnavailableError: ")[2]})
            print(f"\n{backend} on {nproc}: not run. {rows[-1]['not_run']}")
            continue
        for result in results[0]:
            rows.append(job | result)
            _print(rows[-1])
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(json.dumps({"torch": torch.__version__, "rows": rows}, indent=1))

    exact = (row for row in rows if "contenders" in row and row["variant"] not in ("bf16", "O2"))
    gaps = [figures.get("early_weight_gap", 0) for row in exact for figures in row["contenders"].values()]
    if not all(gap <= LARGEST_EARLY_GAP for gap in gaps):
        print("\nSome contenders did not get the same weights, so their times cannot be compared.")
        return 1
    return 0


def _print(row: dict) -> None:
    print(f"\n{row['workload']}, {row['variant']}, {row['backend']} on {row['processes']}")
    speed_up = f"speed-up over {row['baseline']}"
    print(f"{'':23}ms/update  {speed_up:25} over accel  peak MB  collectives  compiles  weight gap: early, end")
    for label, figures in row["contenders"].items():
        low, median, high = figures["speed_up"]
        gap = f"{figures['early_weight_gap']:.0e}, {figures['weight_gap']:.0e}" if "weight_gap" in figures else ""
        peak = "" if figures["peak_mb"] is None else f"{figures['peak_mb']:.1f}"
        counts = (
            f"{figures['against_accel'][1]:10.2f}  {peak:>7}  {figures['collectives']:11}  {figures['xla_compiles']:8}"
        )
        print(
            f"{label:23}{figures['ms']:9.2f}  {f'{median:.2f} ({low:.2f} to {high:.2f})':25} {counts}  {gap}",
            flush=True,
        )


if __name__ == "__main__":
    sys.exit(main())
