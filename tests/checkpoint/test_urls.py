"""Checkpoints behind a URL keep the promises of those on a disk."""

import errno
import io
import itertools
import logging
import os
import pickle
import secrets
import sys
import time
import traceback
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import safetensors.torch
import torch
from fsspec.implementations.memory import MemoryFileSystem
from torch.utils.data import DataLoader

import accel
from accel import AccelError
from accel.checkpoint import remote, store
from accel.checkpoint.connection import Connection
from accel.checkpoint.store import resolve
from accel.runner import Checkpoint, Runner
from accel.tools.cli import main
from tests.support.pool import on
from tests.support.toys import Toy, feed, gap, mlp, toy

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def acc():
    with accel.get_accelerator("cpu") as acc:
        acc.model, _ = toy(acc)
        yield acc


@pytest.fixture(params=["memory", "s3"])
def url(request):
    """On a file system with folders and renames, and on an object store."""
    return (
        f"memory://{secrets.token_hex(4)}/run"
        if request.param == "memory"
        else f"{request.getfixturevalue('bucket').url}/run"
    )


def files(url):
    system, path = fsspec.url_to_fs(str(url))
    system.invalidate_cache()
    return sorted(file.removeprefix(f"{path}/") for file in system.find(path))


def names(url):
    return sorted({file.partition("/")[0] for file in files(url)})


def put(url, content):
    with fsspec.open(os.fspath(url), "wb") as file:
        file.write(content)


def get(url):
    with fsspec.open(os.fspath(url)) as file:
        return file.read()


def test_saving_rotating_replacing_and_loading(acc, url, tmp_path, capsys):
    assert acc.load(url) is None
    for number in range(3):
        feed(acc, acc.model, 1)
        last = acc.save(url, keep=2, extra={"n": number}, blocking=number != 1)
        if number == 0:
            put(last / "notes/mine.txt", b"mine")
        else:
            acc.save(url, name="best", extra={"best": number})
    *own, left = names(url)
    assert own == ["best", "ckpt-000002-step-2", "ckpt-000004-step-3"]
    assert get(f"{url}/{left}/notes/mine.txt") == b"mine"
    assert str(last) == f"{url}/{own[2]}"
    assert safetensors.torch.load(get(last / "model.safetensors"))["table.weight"].tolist() == [[-1.5]] * 4
    feed(acc, acc.model, 1)
    assert [acc.load(file) for file in (f"{url}/best/", f"{url}/{own[1]}", last)] == [{"best": 2}, {"n": 1}, {"n": 2}]
    assert acc.model.w.item() == -3

    system, path = fsspec.url_to_fs(url)
    system.get(f"{path}/best", str(tmp_path / "copy"), recursive=True)
    assert acc.load(tmp_path / "copy") == {"best": 2}
    assert [main(["diff", url, other]) for other in (str(tmp_path / "copy"), f"{url}/{own[1]}", f"{url}/no")] == [
        0,
        1,
        2,
    ]
    assert main(["inspect", url]) == 0

    put(last / "model.safetensors", get(last / "model.safetensors")[:-1] + b"?")
    with pytest.warns(UserWarning, match="damaged checkpoint, .*model.safetensors does not match its checksum"):
        assert acc.load(url) == {"n": 1}
    system.rm_file(f"{path}/{own[1]}/manifest.json")
    with pytest.raises(AccelError, match=r"Every checkpoint .*manifest\.json is missing"):
        acc.load(url)
    assert main(["inspect", url]) == 1
    assert capsys.readouterr().out.count("damaged: ") == 2


def cut_off_at_every_write(acc, url, cut, **options):
    """`cut(n)` lets n writes through and no more, so not even tidying up, as after a kill."""
    for writes in itertools.count():
        directory, error = f"{url}/{writes}", None
        acc.save(directory, extra={"n": 0}, **options)
        with cut(writes) as was_cut:
            try:
                acc.save(directory, extra={"n": 1}, **options)
            except AccelError as failure:
                error = str(failure)
        assert error is None or "Cannot write" in error
        found = acc.load(directory)
        assert found in ([{"n": 0}, {"n": 1}] if error else [{"n": 1}])
        assert acc.load(f"{directory}/{options.get('name', '')}") == found
        assert main(["inspect", directory]) == 0
        last = acc.save(directory, extra={"n": 2}, **options)
        assert (acc.load(directory), names(directory)) == ({"n": 2}, [last.name])
        if not was_cut:
            return writes


@pytest.mark.parametrize("options", [{"keep": 1}, {"name": "best"}, {"keep": 1, "sharded": True}], ids=str)
def test_a_save_that_is_cut_off_anywhere_leaves_a_whole_checkpoint(acc, options):
    @contextmanager
    def cut(writes):
        left, failed = itertools.count(writes, -1), []

        def unless_cut(method):
            def call(*arguments):
                if next(left) <= 0:
                    failed.append(method)
                    raise ConnectionError("cut off")
                return method(*arguments)

            return call

        with mock.patch.multiple(Connection, write=unless_cut(Connection.write), delete=unless_cut(Connection.delete)):
            yield failed

    assert cut_off_at_every_write(acc, f"memory://{secrets.token_hex(4)}", cut, **options) > 10


def test_what_a_killed_job_left_is_not_seen_and_is_cleared_once_it_is_old(acc, bucket):
    acc.save(bucket.url, extra={"n": 0})
    bucket.fail("refuse", after_writes=3)
    with pytest.raises(AccelError, match=r"Cannot write s3://.*Access Denied\. Earlier checkpoints are untouched"):
        acc.save(bucket.url, keep=1)
    bucket.recover()
    remote._ended_marks.clear()  # as in a new process
    assert acc.load(bucket.url) == {"n": 0}
    acc.save(bucket.url, keep=1)
    assert names(bucket.url) == [".accel-unfinished-ckpt-000002-step-0", "ckpt-000002-step-0", "ckpt-000003-step-0"]
    with mock.patch.object(remote, "time", wraps=time) as clock:
        clock.time.return_value = time.time() + 3700
        acc.save(bucket.url, keep=1)
    assert names(bucket.url) == ["ckpt-000004-step-0"]


@pytest.mark.parametrize("how", ["stall", "hang up"])
@on(2, backends=["fsdp"])
def test_a_server_that_goes_away_is_an_error_on_all(make, bucket, how):
    with bucket.in_use():
        acc, model = make(), mlp()
        acc.set_up(model)
        acc.save(bucket.url, keep=1, extra={"n": 0})
        hasty = make(timeout=3)
        hasty.set_up(mlp())
        if acc.is_main:
            bucket.fail(how, after_writes=2)
        for call in (lambda: hasty.save(bucket.url, keep=1), lambda: hasty.load(bucket.url)):
            with pytest.raises(AccelError, match=r"Cannot (write|read) s3://.*Check the URL"):
                call()
        bucket.recover()
        assert acc.load(bucket.url) == {"n": 0}
        assert gap(model, mlp()) == 0


@on(2, backends=["fsdp"])
def test_a_sharded_save_that_the_store_cuts_off_is_never_seen(make, bucket):
    with bucket.in_use():
        acc, model = make(), mlp()
        acc.set_up(model)
        acc.save(bucket.url, sharded=True, extra={"n": 0})
        for writes, blocking in [(2, True), (3, True), (5, True), (5, False)]:  # a mark, two shards, two or three more
            acc.barrier()
            if acc.is_main:
                bucket.fail("refuse", after_writes=writes)
            if not blocking:
                acc.save(bucket.url, keep=1, sharded=True, blocking=False)
            with pytest.raises(AccelError, match=r"Cannot write s3://.*Access Denied"):
                acc.save(bucket.url, keep=1, sharded=True)
            if acc.is_main:
                bucket.recover()
                storage, directory = resolve(bucket.url, 60)
                store.reserve(storage, directory, 0, None, 0)  # so that the next save's writes are all its own
            assert acc.load(bucket.url) == {"n": 0}
        last = acc.save(bucket.url, keep=1, sharded=True, blocking=False)
        model.load_state_dict(mlp(seed=1).state_dict())
        assert (acc.load(bucket.url), gap(model, mlp()), names(bucket.url)) == ({}, 0, [last.name])
        assert len(files(last)) == 5


def test_two_jobs_never_write_to_one_numbered_checkpoint(acc, bucket):
    def begin_as_another_job(name):
        storage, directory = resolve(bucket.url, 60)
        storage.begin(directory / name)

    def reserve_and_be_overtaken(*arguments, reserve=store.reserve):
        target, sequence = reserve(*arguments)
        begin_as_another_job(target.name)
        return target, sequence

    begin_as_another_job("ckpt-000001-step-0")
    assert acc.save(bucket.url).name == "ckpt-000002-step-0"
    with mock.patch.object(store, "reserve", reserve_and_be_overtaken), pytest.raises(AccelError, match="Another job"):
        acc.save(bucket.url, keep=1)
    assert names(bucket.url) == [f".accel-unfinished-ckpt-00000{n}-step-0" for n in (1, 3)] + ["ckpt-000002-step-0"]


def test_a_bucket_that_does_not_exist_is_no_fresh_start_and_is_not_made(acc, bucket):
    for call, message in [(acc.load, "bucket does not exist"), (acc.save, "Cannot write .*bucket does not exist")] * 2:
        with pytest.raises(AccelError, match=message):
            call(f"{bucket.url}-typo/run")


def test_the_runner_resumes_from_a_url(url):
    for epochs in (1, 3):
        with accel.get_accelerator("cpu") as acc:
            model, steps = Toy(), []
            optimizer, hooks = torch.optim.SGD(model.parameters(), lr=1), [Checkpoint(url, keep=1)]
            runner = Runner(
                acc, model, optimizer, step=lambda model, x, steps=steps: steps.append(x) or model(x), hooks=hooks
            )
            runner.fit(DataLoader([1.0]), epochs=epochs)
    assert (model.w.item(), len(steps), len(names(url))) == (-3, 2, 1)


def test_one_file_appears_whole_or_not_at_all_and_is_read_in_ranges(url, tmp_path, request):
    def cut_short():
        yield b"new"
        raise KeyError

    for storage, folder in (resolve(file, 60) for file in (url, f"file://{tmp_path}")):
        file, content = folder / "deep" / "a.bin", os.urandom(2**20)
        storage.write_file(file, [content[:5], memoryview(content)[5:]])
        with pytest.raises(KeyError):
            storage.write_file(file, cut_short())
        assert (storage.children(file.parent), storage.local_file(file).read_bytes()) == ([file], content)
        bucket = request.getfixturevalue("bucket") if str(file).startswith("s3") else None
        before = bucket and bucket.bytes_served()
        with storage.open(file) as opened:
            assert (opened.seek(1000), opened.read(10), opened.tell()) == (1000, content[1000:1010], 1010)
            opened.seek(-3, io.SEEK_END)
            assert (opened.read(), opened.read(1)) == (content[-3:], b"")
        assert bucket is None or bucket.bytes_served() - before == 13
        for _ in range(2):
            storage.remove_file(file)
        for call in (storage.open, storage.size):
            with pytest.raises(FileNotFoundError):
                call(file)
    assert folder == tmp_path


def test_a_full_temporary_folder_is_named(acc, url):
    acc.save(url)
    full = mock.patch("shutil.copyfileobj", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full, pytest.raises(AccelError, match="Set TMPDIR to a larger disk"):
        acc.load(url)


def test_an_s3fs_that_is_too_old_is_named(acc, bucket):
    with mock.patch("s3fs.S3FileSystem.async_impl", False), pytest.raises(AccelError, match="needs a newer s3fs"):
        acc.save(bucket.url)


def test_a_url_that_cannot_work_is_named(acc):
    with mock.patch.dict(sys.modules, gcsfs=None), pytest.raises(AccelError, match="pip install gcsfs"):
        acc.load("gs://bucket/run")
    for given, message in [("my-store://run", "scheme fsspec does not know"), ("simplecache::memory://run", "chain")]:
        with pytest.raises(AccelError, match=message):
            acc.save(given)


class Guarded(MemoryFileSystem):
    """It takes credentials from the URL, as sftp does, and tells them in its errors."""

    protocol = "guarded"
    is_down = False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("@")[2].partition("?")[0])

    def ls(self, path, **options):
        if self.is_down:
            raise RuntimeError("Cannot log in as me with hunter2/and-more or topsecret")
        return super().ls(path, **options)


def test_credentials_reach_no_log_and_no_error(acc, bucket, caplog, capsys):
    fsspec.register_implementation("guarded", Guarded, clobber=True)
    url, shown = f"guarded://me:hunter2/and-more@{secrets.token_hex(4)}/run?token=topsecret", []
    with caplog.at_level(logging.INFO, "accel"):
        assert acc.load(url) is None
    path = acc.save(url)
    assert acc.load(pickle.loads(pickle.dumps(path))) == {}
    assert (main(["inspect", url]), main(["diff", url, url])) == (0, 0)
    with mock.patch.object(Guarded, "is_down", True):
        assert main(["inspect", url]) == 2
        for call, given in itertools.product((acc.save, acc.load), (url, Path(url), f"s3://me:hunter2@{bucket.name}")):
            with pytest.raises(AccelError) as failure:
                call(given)
            shown += traceback.format_exception(failure.value)
    shown = "".join([*shown, *caplog.messages, *capsys.readouterr(), str(path), repr(path)])
    assert "no checkpoint at guarded://***@" in shown
    assert [secret for secret in ("hunter2", "and-more", "topsecret") if secret in shown] == []
