"""`accel verify`, on scripts with faults planted, and on correct ones. One run can find two faults."""

import json
import signal
import socket
import sys
from pathlib import Path

import pytest

from tests.support.jobs import ACCEL, ROOT, SECONDS, finish, is_running, run, script, started

PLANTED = Path(__file__).with_name("planted.py")
trials = pytest.mark.trials


def verify(folder, *arguments, status, **options):
    out, _ = run(*ACCEL, "verify", "--json", *arguments, status=status, cwd=folder, seconds=400, **options)
    findings = json.loads(out)
    assert findings["same"] is {0: True, 1: False, 2: None}[status]
    return findings


def snapshot(folder):
    paths = sorted(folder.rglob("*"))
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns) for path in [folder, *paths]}


# By the planted words: for each check that fails, the update, what parts, and words of the cause.
# An epoch has 10 updates, and the script is stopped after the 21st, or with no size after the 49th of 60.
FAULTS = {
    "scale average": [(1, "gradient", "divided by the process count"), (22, "variable", "average")],
    "rate counter": [(1, "learning rate", "depends on the process count"), (22, "gradient", "counter")],
    "late-rate schedule": [(None, "learning rate", "schedule that depends"), (22, "optimizer", "schedule")],
    "input-by-rank repeats": [(1, "gradient", "data by rank"), (22, "data", "repeats or skips")],
    "shard-by-rank limit": [(1, "data", "chosen by rank"), (22, "variable", "counter")],
    "subset-by-rank epochs": [(1, "data", "chosen by rank"), (31, "length", "from where it resumes")],
    "no-size scale repeats": [(1, "gradient", "divided by the process count"), (50, "data", "repeats or skips")],
    "no-size input-by-rank no-resume": [(1, "gradient", "data by rank")],
    "split-batch scale no-resume": [(1, "gradient", "divided by the process count")],
    "preemptible skips": [(26, "length", "repeats or skips")],
    "paced no-resume": [(1, "variable", "each micro-batch")],
    "unseeded": [(1, "gradient", "unseeded")],
    "unseeded-dataset": [(1, "data", "unseeded")],
    "torch-seed": [(1, "gradient", "unseeded")],
}


@pytest.mark.parametrize(
    "words", [words if words == "scale average" else pytest.param(words, marks=trials) for words in FAULTS]
)
def test_a_planted_fault_is_found_with_its_cause(tmp_path, words):
    findings = verify(tmp_path, PLANTED, *words.split(), status=1)
    parted = [check for check in findings["checks"] if check["verdict"] == "different"]
    assert [(check["update"], check["what"]) for check in parted] == [fault[:2] for fault in FAULTS[words]]
    for check, (*_, cause) in zip(parted, FAULTS[words], strict=True):
        assert cause in check["cause"]
    assert (findings["update"], findings["what"]) == FAULTS[words][0][:2]
    assert not any(tmp_path.iterdir())


@trials
@pytest.mark.parametrize(
    "arguments",
    [
        "planted.py",
        "planted.py no-size preemptible",
        "planted.py split-batch",
        "planted.py own-accumulation",
        "--nproc 3 --set backend=ddp --set precision=bf16 planted.py no-size",
        "--set backend=fsdp planted.py",
        "--set bitwise=true --updates 10 planted.py",
        "--set sync_batchnorm=true planted.py",
    ],
)
def test_a_correct_script_is_the_same_run(tmp_path, arguments):
    findings = verify(tmp_path, *(PLANTED if word == PLANTED.name else word for word in arguments.split()), status=0)
    assert [(check["name"], check["verdict"]) for check in findings["checks"]] == [
        ("processes", "same"),
        ("resume", "same"),
    ]
    assert findings["checks"][1]["gap"] == 0
    assert "`launched` is " in " ".join(findings["notes"])


@trials
@pytest.mark.parametrize(
    ("example", "has_resume"),
    [
        ("char_lm.py --resume run", True),
        ("digits.py --out run", True),
        ("finetune.py --paragraphs 96 --checkpoints run", True),
        ("contrastive.py --log run", False),
        ("gan.py", False),
    ],
)
def test_the_examples_are_the_same_run(tmp_path, example, has_resume):
    name, *arguments = example.split()
    out, _ = run(*ACCEL, "verify", ROOT / "examples" / name, *arguments, cwd=tmp_path, seconds=590)
    assert out.startswith("It is the same run")
    assert "- 1 and 2 processes: " in out
    assert ("- Not checked: a resume" in out, "- Stopped and resumed" in out) == (not has_resume, has_resume)
    assert not any(tmp_path.iterdir())


NO_LOADER = """
    import torch, accel
    acc, model = accel.get_accelerator(seed=0), torch.nn.Linear(4, 1)
    acc.set_up(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
    for step in range(10**6):
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@trials
def test_it_says_what_it_has_not_checked(tmp_path):
    left_out = " ".join(verify(tmp_path, "--updates", 5, script(tmp_path, NO_LOADER), status=0)["not_checked"])
    for words in ("A resume, as the script neither", "The rates after update 5", "The other ranks' data"):
        assert words in left_out


NAMED_SAVES = """
    import sys, torch, accel
    acc, model = accel.get_accelerator(seed=0, batches_per_update=2), torch.nn.Linear(4, 1)
    acc.set_up(model, optimizer := torch.optim.AdamW(model.parameters()))
    loader = acc.set_up_loader(torch.utils.data.DataLoader(torch.arange(480.0).sin().view(-1, 4), 2, shuffle=True))
    if len(sys.argv) > 1:
        acc.load(sys.argv[1])
        optimizer.state.clear() if "forgets" in sys.argv else None
    for x in loader:
        model(x).square().mean().backward()
        if (step := acc.optimizer_step()) and step.index % 5 == 0:
            acc.save("run", name=f"after-{step.index}")
"""


@pytest.mark.parametrize(("more", "status"), [("", 0), pytest.param("forgets", 1, marks=trials)])
def test_a_resume_from_an_earlier_save_is_compared_from_there(tmp_path, more, status):
    findings = verify(tmp_path, f"--resume-with=run/after-5 {more}", script(tmp_path, NAMED_SAVES), status=status)
    assert findings["checks"][1]["verdict"] == ("different" if status else "same")
    assert findings["update"] == (6 if status else None)
    assert "its save of update 5, and its latest was of 25" in " ".join(findings["notes"])


WRITER = """
    import os, shutil, sys, torch, transformers, accel
    acc = accel.get_accelerator(seed=0, batches_per_update=2, trackers={"jsonl": "log.jsonl"}, record="old.record")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=11, n_positions=4)
    model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = acc.set_up_loader(torch.utils.data.DataLoader(torch.randint(11, (16, 4)), 2, shuffle=True))
    acc.set_up(model, optimizer)
    first = 0
    if "own" in sys.argv and os.path.exists("last.pt"):
        saved = torch.load("last.pt")
        model.load_state_dict(saved["model"]), optimizer.load_state_dict(saved["optimizer"])
        first = saved["epoch"] + 1
    elif "own" not in sys.argv and os.path.exists("run"):
        first = acc.load("run")["epoch"] + 1
    for epoch in range(first, 3):
        loader.set_epoch(epoch)
        for tokens in loader:
            model(tokens, labels=tokens).loss.backward()
            acc.log({"loss": acc.optimizer_step().loss})
        if "own" not in sys.argv:
            acc.save("run", keep=1, extra={"epoch": epoch})
        if acc.is_main:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "last.pt")
            shutil.rmtree("tuned", ignore_errors=True)
            model.save_pretrained("tuned")
            print(epoch, file=open("notes.txt", "a"))
            assert transformers.GPT2LMHeadModel.from_pretrained("tuned").lm_head.weight.equal(model.lm_head.weight)
"""


@trials
@pytest.mark.parametrize("kind", ["accel", "own"])
def test_a_finished_runs_files_are_hidden_and_stay_as_they_are(tmp_path, kind):
    run(sys.executable, script(tmp_path, WRITER), kind, cwd=tmp_path)
    before = snapshot(tmp_path)
    findings = verify(tmp_path, "train.py", kind, status=0, env={"HF_HUB_CACHE": str(tmp_path)})  # which holds the run
    assert [check["updates_compared"] for check in findings["checks"]] == [12, 12]
    assert snapshot(tmp_path) == before


@trials
def test_a_store_is_left_alone(tmp_path, bucket):
    url = {"CHECKPOINTS": f"{bucket.url}/run"}
    run(sys.executable, PLANTED, cwd=tmp_path, env=url)
    listed = run(*ACCEL, "inspect", url["CHECKPOINTS"])[0]
    assert [check["verdict"] for check in verify(tmp_path, PLANTED, status=0, env=url)["checks"]] == ["same"] * 2
    assert run(*ACCEL, "inspect", url["CHECKPOINTS"])[0] == listed


@trials
def test_what_cannot_be_judged_ends_with_2_and_the_scripts_own_error(tmp_path):
    _, err = run(*ACCEL, "verify", PLANTED, "fails", status=2, cwd=tmp_path)
    assert "runs on 1 process, and fails on 2." in err
    assert "Rank 1 failed first" in err
    assert err.rstrip().endswith("ValueError: the script's own error")
    plain = "import torch\noptimizer = torch.optim.SGD([torch.ones(1)])\nwhile True: optimizer.step()"
    for text, message in {
        plain: "Port it to accel first",
        "import argparse; argparse.ArgumentParser().error('give --data')": "error: give --data",
        "import accel; accel.get_accelerator()": "the arguments that make it train",
    }.items():
        assert message in run(*ACCEL, "verify", script(tmp_path, text), status=2, cwd=tmp_path)[1]


STUBBORN = """
    import os, signal, socket, subprocess, sys, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"], start_new_session=True)
    with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as test:
        test.sendall(f"{os.getpid()} {child.pid}".encode())
    if "fails" in sys.argv:
        raise KeyError("mine")
    time.sleep(300)
"""


@pytest.mark.parametrize("ending", ["SIGINT", *(pytest.param(name, marks=trials) for name in ("SIGTERM", "fails"))])
def test_no_process_or_file_is_left(tmp_path, ending):
    (scratch := tmp_path / "scratch").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(SECONDS)
        command = *ACCEL, "verify", script(tmp_path, STUBBORN), server.getsockname()[1], ending
        with started(*command, env={"TMPDIR": str(scratch)}) as job, server.accept()[0] as connection:
            connection.settimeout(SECONDS)
            ids = connection.recv(99).split()
            if ending != "fails":
                job.send_signal(signal.Signals[ending])
            finish(job, status=2 if ending == "fails" else 128 + signal.Signals[ending], seconds=30)
    assert [*map(is_running, ids)] == [False, False]
    assert not any(scratch.iterdir())
