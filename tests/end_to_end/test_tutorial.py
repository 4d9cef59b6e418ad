"""docs/tutorial.md, followed as a reader would: each edit is made, and each command prints what is shown."""

import re
import shlex
import sys

from tests.manual.test_docs import side
from tests.support.jobs import ACCEL, ROOT, run

PROGRAMS = {"python": [sys.executable], "accel": ACCEL}
# The words that mark the commands which are meant to fail.
FAILURES = ("--crash", "diff smooth.record other.record")


def without_decimals(text):
    """Those differ a little between machines."""
    return re.sub(r"\d+\.\d+(e-\d+)?", "#", text)


def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "error::UserWarning")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script, output, accuracies, losses = tmp_path / "train.py", "", [], []
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.S | re.M):
        if language == "python":
            script.write_text(text)
        elif language == "yaml":
            (tmp_path / "exact.yaml").write_text(text)
        elif language == "diff":
            assert script.read_text().count(side(text, "-")) == 1
            script.write_text(script.read_text().replace(side(text, "-"), side(text, "+")))
        elif language == "sh":
            for line in text.splitlines():
                program, *arguments = shlex.split(line)
                status = int(any(words in line for words in FAILURES))
                output = "".join(run(*PROGRAMS[program], *arguments, status=status, cwd=tmp_path))
                print(f"$ {line}\n{output}")
                accuracies += map(float, re.findall(r"^accuracy (.*)", output, re.M))
                losses += map(float, re.findall(r"^last loss (.*)", output, re.M))
        else:
            for line in text.splitlines():
                assert without_decimals(line) in without_decimals(output)
    one_process, two_processes, resumed, unbroken, _ = accuracies
    assert one_process > 0.95
    plain, ported = losses
    assert max(plain, ported) < 0.4  # by chance it would be 0.69
    assert one_process == two_processes
    assert resumed == unbroken
