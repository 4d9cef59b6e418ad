"""Draws the `cpu` backend's fp32 rows of speed.py's JSON: python benchmarks/chart.py runs/speed.json docs/speed.svg"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"accel": "#0b6bcb", "hand-tuned": "#9aa5b1"}


def main(source: str, target: str) -> None:
    rows = [row for row in json.loads(Path(source).read_text())["rows"] if "contenders" in row]
    rows = [row for row in rows if (row["backend"], row["variant"]) == ("cpu", "fp32")]
    counts = sorted({row["processes"] for row in rows})
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "accel", "font.size": 10})
    figure, panels = plt.subplots(1, len(counts), figsize=(8, 2.8), sharey=True, squeeze=False, layout="constrained")
    for panel, count in zip(panels[0], counts, strict=True):
        shown = [row for row in rows if row["processes"] == count]
        for offset, (label, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
            low, median, high = zip(*(row["contenders"][label]["speed_up"] for row in shown), strict=True)
            spread = [[abs(end - middle) for end, middle in zip(ends, median, strict=True)] for ends in (low, high)]
            places = [place + offset for place in range(len(shown))]
            panel.bar_label(panel.bar(places, median, 0.38, yerr=spread, color=colour, label=label), fmt="%.2f")
        panel.axhline(1, color="black", linewidth=0.6, zorder=0)
        panel.set_xticks(range(len(shown)), [row["workload"] for row in shown])
        panel.set_title(f"{count} process{'es' * (count > 1)}, CPU")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0, 0].set_ylabel("speed-up over the faster\nof Accelerate and Fabric")
    panels[0, -1].legend(frameon=False)
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
