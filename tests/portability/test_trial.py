"""A trial run, as `accel verify` begins with one, leaves the script's files as they were."""

from accel.tools.trial.launcher import Script, trial
from accel.tools.trial.probe import Plan
from accel.tools.verify import comparing
from accel.tools.verify.probe import VerifyProbe
from tests.support.jobs import script

WRITER = """
    import os, pathlib, shutil, torch, accel
    acc, model = accel.get_accelerator("cpu"), torch.nn.Linear(2, 1)
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1))
    shutil.copy2("a.txt", "b.txt"), os.replace("b.txt", "c.txt"), os.remove("a.txt"), torch.save(7, "d.txt")
    assert (sorted(os.listdir()), open("c.txt").read(), torch.load("d.txt")) == (["c.txt", "d.txt", "train.py"], "a", 7)
    while True:
        model(torch.ones(2)).backward()
        acc.optimizer_step()
        assert acc.save("run", keep=1).is_dir() and len(list(pathlib.Path("run").glob("ckpt-*"))) == 1
"""


def test_the_script_sees_its_writes_and_no_one_else_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abcd":
        (tmp_path / f"{name}.txt").write_text(name)
    with trial("verify", Script([script(tmp_path, WRITER)], False, {}), threads="1") as runs:
        run = runs.run_afresh("on 1 process", VerifyProbe, Plan(3), 1)
        assert [update.number for update in comparing.read(run)] == [1, 2, 3]
    assert [path.read_text() for path in sorted(tmp_path.iterdir()) if path.name != "train.py"] == [*"abcd"]
