"""`make demo`: one run of char_lm.py, and another that loses a process and changes backend, are the same to the bit.

Its arguments are passed on to char_lm.py.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).with_name("char_lm.py")


def accel(*arguments: object, cwd: str, must_fail: bool = False) -> None:
    shown = " ".join(map(str, arguments)).replace(str(SCRIPT), f"examples/{SCRIPT.name}")
    print(f"$ accel {shown}", flush=True)
    status = subprocess.call([sys.executable, "-m", "accel", *map(str, arguments)], cwd=cwd)
    if bool(status) != must_fail:
        sys.exit(status or "The job was not killed.")


def train(name: str, backend: str, processes: int, *options: object, cwd: str, must_fail: bool = False) -> None:
    keys = [f"--set={key}" for key in (f"backend={backend}", "bitwise=true", f"record={name}.record")]
    passed_on = [Path(word).resolve() if Path(word).is_file() else word for word in sys.argv[1:]]
    script = SCRIPT, "--resume", name, *options, *passed_on
    accel("run", "--nproc", processes, *keys, *script, cwd=cwd, must_fail=must_fail)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print("1. Train on one process.")
        train("first", "cpu", 1, cwd=folder)
        print("\n2. Train again on two, one of which is killed half-way. The other saves what it has.")
        train("second", "ddp", 2, "--kill-at", 0.5, cwd=folder, must_fail=True)
        print("\n3. Go on from that very update, on three.")
        train("second", "ddp", 3, cwd=folder)
        print("\n4. Compare the two runs: update by update, and then their final weights.")
        accel("diff", "first.record", "second.record", cwd=folder)
        accel("diff", "first", "second", cwd=folder)


if __name__ == "__main__":
    main()
