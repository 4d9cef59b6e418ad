"""A process in the sandbox sees its own changes, as it would with none, and leaves the real files as they were."""

import http.server
import json
import os
import sys
import threading
from pathlib import Path

import pytest

from accel.tools.trial import launcher, sandbox
from accel.tools.trial.sandbox import programs
from tests.support.jobs import run, script

BOOT = Path(launcher.__file__).with_name("boot")


def snapshot(folder):
    found = [folder, *sorted(folder.rglob("*"))]
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in found
    }


def in_sandbox(tmp_path, code, *arguments, cwd, has_kernel_guard=False):
    """Without the kernel's guard, so that it hides no fault of the overlay's."""
    (scratch := tmp_path / "scratch" / "tmp").mkdir(parents=True, exist_ok=True)
    variables = {
        sandbox.SETTINGS: json.dumps([str(scratch.parent), [f"{scratch.parent}/", "/dev/", "/proc/"]]),
        "PYTHONPATH": os.pathsep.join([str(BOOT), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "TMPDIR": str(scratch),
        "PYTHONDONTWRITEBYTECODE": "1",
        **launcher._NO_TRACKERS,
        **({} if has_kernel_guard else {sandbox._IS_LOCKED: "1"}),
    }
    return run(sys.executable, script(tmp_path, code), *arguments, cwd=cwd, env=variables)[0]


DRAWN = """
    import glob, os, pathlib, random, shutil, sys, tempfile

    def through_a_draft(a, b):
        with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(a) or ".", delete=False) as file:
            file.write(b)
        try:
            os.replace(file.name, a)
        finally:
            pathlib.Path(file.name).unlink(missing_ok=True)

    def write(path, mode, text):
        with open(path, mode) as file:
            file.write(text)

    def from_inside(a, b):
        home = os.getcwd()
        os.chdir(a)
        try:
            return os.path.relpath(os.getcwd(), home), sorted(os.listdir()), write("f", "a", b)
        finally:
            os.chdir(home)

    ACTIONS = [
        *(lambda a, b, mode=mode: write(a, mode, b) for mode in ("w", "a", "x", "r+")),
        lambda a, b: pathlib.Path(a).read_text(),
        lambda a, b: pathlib.Path(a).touch(),
        lambda a, b: os.mkdir(a),
        lambda a, b: os.makedirs(a, exist_ok=True),
        lambda a, b: os.remove(a),
        lambda a, b: os.rmdir(a),
        lambda a, b: os.truncate(a, 1),
        lambda a, b: shutil.rmtree(a),
        lambda a, b: os.replace(a, b),
        lambda a, b: shutil.copy2(a, b),
        lambda a, b: os.symlink(os.path.abspath(b) if len(a) % 2 else os.path.basename(b), a),
        lambda a, b: sorted(glob.glob(a + "/*")),
        through_a_draft,
        from_inside,
    ]

    def view():
        found = []
        for folder, folders, files in os.walk("."):
            for path in (os.path.join(folder, name) for name in folders + files):
                is_plain = os.path.isfile(path) and not os.path.islink(path)
                found.append((path, os.path.islink(path), os.path.exists(path), is_plain and open(path).read()))
        return sorted(found)

    for seed in os.listdir():
        os.chdir(seed)
        draws = random.Random(seed)
        for number in range(40):
            a, b = ("/".join(draws.choices("def", k=draws.choice([1, 1, 2, 2, 3]))) for _ in range(2))
            try:
                result = (action := draws.choice(ACTIONS))(a, b)
            except OSError:
                result = "failed"
            print(seed, number, ACTIONS.index(action), a, b, result, view())
        os.chdir("..")
"""


@pytest.mark.slow
def test_drawn_file_operations_do_what_they_would_on_the_real_files(tmp_path):
    for tree in ("plain", "guarded"):
        for seed in range(60):
            (root := tmp_path / tree / str(seed)).joinpath("d/d").mkdir(parents=True)
            for name in ("f", "d/f", "d/d/e"):
                (root / name).write_text(f"was {name}")
            (root / "d/e").symlink_to("../f" if seed % 2 else "d")
    before = snapshot(tmp_path / "guarded")
    wanted = run(sys.executable, script(tmp_path, DRAWN), cwd=tmp_path / "plain")[0].splitlines()
    seen = in_sandbox(tmp_path, DRAWN, cwd=tmp_path / "guarded").splitlines()
    assert snapshot(tmp_path / "guarded") == before
    in_order = (sorted(lines, key=lambda line: [*map(int, line.split()[:2])]) for lines in (seen, wanted))
    assert next((pair for pair in zip(*in_order, strict=True) if pair[0] != pair[1]), None) is None
    assert 0.2 < sum("failed" not in line for line in wanted) / len(wanted) < 0.8


NATIVE = """
    import multiprocessing, sqlite3, numpy, safetensors.torch, tokenizers, torch

    def in_a_worker():
        open("text", "w").write("new")

    if __name__ == "__main__":
        new = {"w": torch.arange(3.0)}
        torch.save(new, "torch"), safetensors.torch.save_file(new, "safe"), new["w"].numpy().tofile("raw")
        torch.jit.script(torch.nn.ReLU()).save("jit")
        tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).save("tokenizer")
        with sqlite3.connect("database") as database:
            database.execute("create table new as select 7")
        (worker := multiprocessing.get_context("spawn").Process(target=in_a_worker)).start(), worker.join(60)
        print(torch.load("torch", mmap=True)["w"].sum().item(), safetensors.torch.load_file("safe")["w"].sum().item())
        print(numpy.fromfile("raw", "f4").sum(), torch.jit.load("jit")(-new["w"]).sum().item(), open("text").read())
        print(tokenizers.Tokenizer.from_file("tokenizer").get_vocab())
        print(*sqlite3.connect("database").execute("select * from new"))
"""


@pytest.mark.slow
def test_native_writers_and_spawned_workers_get_copies_too(tmp_path):
    (work := tmp_path / "work").mkdir()
    for name in ("torch", "safe", "raw", "jit", "tokenizer", "text", "database"):
        (work / name).write_text("old" * (name != "database"))
    before = snapshot(work)
    assert in_sandbox(tmp_path, NATIVE, cwd=work).split() == ["3.0", "3.0", "3.0", "0.0", "new", "{'a':", "0}", "(7,)"]
    assert snapshot(work) == before


def test_another_program_changes_nothing(tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "kept").write_text("old")
    before = snapshot(work)
    code = """
        import os
        for command in ("rm kept", "echo new > kept", "mv kept other", "truncate -s 0 kept", "mkdir new"):
            try:
                print(os.system(command) != 0)
            except PermissionError:  # where the kernel has no guard
                print(True)
    """
    assert in_sandbox(tmp_path, code, cwd=work, has_kernel_guard=True).split() == ["True"] * 5
    assert snapshot(work) == before


def test_with_no_guard_in_the_kernel_only_harmless_programs_start():
    for command in ([sys.executable, "-c", "1"], "git rev-parse HEAD", ["/usr/bin/x86_64-linux-gnu-g++-12", "a.cpp"]):
        programs._check(command, shell=isinstance(command, str))
    for command in (["rm", "-rf", "runs"], "cp a b", "git checkout .", "git diff > patch", "uname; rm x", ""):
        with pytest.raises(PermissionError, match="does not start it"):
            programs._check(command, shell=isinstance(command, str))


SENDER = """
    import sys, urllib.request, httpx, mlflow, requests, wandb
    url = sys.argv[1]
    for send in (requests.get, requests.put, requests.delete, httpx.put, lambda url: httpx.post(url + "/commit/main")):
        try:
            send(url)
        except Exception as error:
            print("refuses this" in str(error))
    wandb.login(key="a" * 40, host=url)
    wandb.init(mode="online", settings={"base_url": url}).log({"loss": 1})
    mlflow.set_tracking_uri(url)
    with mlflow.start_run():
        mlflow.log_metric("loss", 1)
    print(len(mlflow.MlflowClient(url).search_runs(["0"])))
"""


@pytest.mark.slow
def test_nothing_is_uploaded_or_sent_to_a_tracker(tmp_path, monkeypatch):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            requests.append(self.command)
            self.send_error(404)

        do_GET = do_PUT = do_POST = do_DELETE = answer

    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "scratch" / "mlruns").as_uri())
    (work := tmp_path / "work").mkdir()
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        out = in_sandbox(tmp_path, SENDER, f"http://127.0.0.1:{server.server_port}", cwd=work)
        server.shutdown()
    assert (out.split(), requests, [*work.iterdir()]) == (["True"] * 4 + ["1"], ["GET"], [])


def test_a_sitecustomize_of_the_users_still_runs(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    script(tmp_path / "site", "print('mine')", "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    assert in_sandbox(tmp_path, "print('script')", cwd=tmp_path).split() == ["mine", "script"]
