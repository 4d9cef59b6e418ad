"""Saves go on where a store keeps empty folders, may not delete, or cannot rename."""

import errno
import itertools
import os
from contextlib import contextmanager
from unittest import mock

import fsspec
import pytest
import safetensors.torch
from fsspec.implementations.local import LocalFileSystem

import accel
from accel import AccelError
from accel.checkpoint import local, store
from accel.checkpoint.format import add_file
from accel.tools.cli import main
from tests.support.pool import on
from tests.support.toys import feed, toy

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Hierarchical(LocalFileSystem):
    """An object store with real folders, in which the first part of a path says what its credentials may not do."""

    async_impl, cachable = True, False

    def __init__(self):
        super().__init__(auto_mkdir=True)

    @classmethod
    def _strip_protocol(cls, path):
        return LocalFileSystem._strip_protocol(path.removeprefix("folders://") if isinstance(path, str) else path)

    def rm_file(self, path):
        if "no-delete" in path or os.path.isdir(path):
            raise PermissionError(errno.EACCES, "Access Denied")
        super().rm_file(path)

    def rm(self, paths):
        for path in paths:  # as S3's, it does not raise for a key that it may not delete
            if "no-delete" not in path:
                self.rm_file(path)

    def rmdir(self, path):
        if "no-" in path:
            raise PermissionError(errno.EACCES, "Access Denied")
        super().rmdir(path)


fsspec.register_implementation("folders", Hierarchical)


@contextmanager
def no_rename(of_files):
    """As on a mount of an object store. With too many files, gcsfuse fails only once they are there."""

    def refusing(rename):
        def call(source, target, **options):
            if of_files == "neither" or (os.path.isdir(source) and (of_files == "files" or os.listdir(source))):
                raise OSError(errno.EMFILE if of_files == "files and empty folders" else errno.ENOSYS, "Cannot")
            rename(source, target, **options)

        return call

    with mock.patch("os.rename", refusing(os.rename)), mock.patch("os.replace", refusing(os.replace)):
        yield


def save_four_times(acc, model, place, **options):
    """Returns the checkpoints' names, once each save has been read back."""
    for number in range(4):
        feed(acc, model, 1)
        last = acc.save(place, keep=2, extra={"n": number}, blocking=number % 2 == 0, **options)
        best = acc.save(place, name="best", extra={"best": number}, **options)
        expected = model.w.item()
        feed(acc, model, 1)
        assert (acc.load(best), acc.load(place), model.w.item()) == ({"best": number}, {"n": number}, expected)
    assert acc.list_checkpoints(place)[0].name == last.name
    return [path.name.partition("-step")[0] for path in acc.list_checkpoints(place)]


@pytest.mark.parametrize("rights", ["all", "no-rmdir", "no-delete"])
@on(1, 2, backends=["cpu"])
def test_a_store_with_real_folders(make, tmp_path, rights):
    directory = tmp_path.parent / f"{tmp_path.name[-1]}{os.environ.get('WORLD_SIZE', '')}-{rights}"
    acc, url = make(), f"folders://{directory}"
    model, _ = toy(acc)
    with mock.patch.object(store, "warn") as warn:
        names = save_four_times(acc, model, url, sharded=acc.world_size > 1)
    numbers = (7, 5, 3, 1) if rights == "no-delete" else (7, 5)
    assert names == [*(f"ckpt-{number:06}" for number in numbers), "best"]
    assert warn.called == (rights == "no-delete" and acc.is_main)
    assert main(["inspect", url]) == 0
    if rights == "all":
        assert sorted(path.name.partition("-step")[0] for path in directory.iterdir()) == sorted(names)
    if acc.world_size == 1:  # as another tool reads it
        weights = safetensors.torch.load_file(directory / "best" / "model.safetensors")
        assert weights["table.weight"].equal(model.table.weight)


@pytest.mark.parametrize("renames", ["neither", "files", "files and empty folders"])
@on(1, 2, backends=["cpu"])
def test_a_mount_that_cannot_rename_a_folder(make, tmp_path, renames):
    with no_rename(renames):
        other = make()
        toy(other)
        other.save(tmp_path, name="best")
        other.close()
        acc = make()
        model, _ = toy(acc)
        names = save_four_times(acc, model, tmp_path, sharded=acc.world_size > 1)
        for _ in range(2):
            acc.save_weights(model, tmp_path / "weights" / "model.safetensors")
    assert names == ["ckpt-000008", "ckpt-000006", "best", "best-earlier-000001"]
    assert sorted(path.name.partition("-step")[0] for path in tmp_path.iterdir()) == sorted([*names, "weights"])
    assert safetensors.torch.load_file(tmp_path / "weights" / "model.safetensors")["table.weight"].equal(
        model.table.weight
    )


class Killed(BaseException):
    pass


@pytest.mark.parametrize("options", [{"keep": 1}, {"name": "best"}], ids=str)
@pytest.mark.parametrize("renames", ["neither", "files and empty folders"])
def test_on_such_a_mount_a_save_that_is_killed_anywhere_leaves_a_whole_checkpoint(tmp_path, renames, options):
    def until_killed(function):
        def call(*arguments, **keywords):
            if next(left) <= 0 and ".accel-lock" not in str(arguments[0]):
                raise Killed
            return function(*arguments, **keywords)

        return call

    with accel.get_accelerator("cpu") as acc, no_rename(renames), mock.patch("os.fsync"):
        toy(acc)
        for steps in itertools.count():
            directory, left, was_killed = tmp_path / str(steps), itertools.count(steps, -1), False
            acc.save(directory, extra={"n": 0}, **options)
            with (
                mock.patch.multiple(
                    os, **{name: until_killed(getattr(os, name)) for name in ("unlink", "mkdir", "rmdir")}
                ),
                mock.patch.multiple(local, _write_durably=until_killed(local._write_durably)),
            ):
                try:
                    acc.save(directory, extra={"n": 1}, **options)
                except Killed:
                    was_killed = True
            found = acc.load(directory)
            assert found in ([{"n": 0}, {"n": 1}] if was_killed else [{"n": 1}])
            assert acc.load(directory / options.get("name", "")) == found
            last = acc.save(directory, extra={"n": 2}, **options)
            assert (acc.load(directory), [*directory.iterdir()]) == ({"n": 2}, [last])
            if not was_killed:
                break
    assert steps > 8


@pytest.mark.parametrize("folder", ["run", "run[12]"])
def test_rotation_takes_a_few_requests_however_many_shards_there_are(bucket, folder):
    storage, directory = store.resolve(f"{bucket.url}/{folder}", 60)
    lineage, connection = store.Lineage.new(), storage._connection
    storage.write_file(bystander := directory.with_name("run1") / "ckpt-000001-step-0" / "shard-00001.safetensors", [])
    for sequence, shards in ((1, 40), (2, 1)):
        target = directory / f"ckpt-{sequence:06}-step-0"
        files = {
            name: add_file(storage, target / name, [b"."])
            for name in map("shard-{:05}.safetensors".format, range(shards))
        }
        storage.write_file(target / "manifest.json", [store.format.manifest_of(files, 2, 0, sequence, lineage)])
    with mock.patch.object(connection, "request", wraps=connection.request) as requests:
        store.rotate(storage, directory, 1, lineage, ())
    assert (storage.children(directory), storage.is_file(bystander)) == ([target], True)
    assert requests.call_count < (30 if folder == "run" else 70)


@pytest.mark.parametrize("given", [None, 3, b"run", ["run"]])
def test_what_is_no_path_is_named(given):
    with accel.get_accelerator("cpu") as acc:
        model, _ = toy(acc)
        for call in (acc.load, acc.save, acc.list_checkpoints):
            with pytest.raises(AccelError, match="A path or a URL is needed, not"):
                call(given)
        for call in (acc.load_weights, acc.save_weights):
            with pytest.raises(AccelError, match="A path or a URL is needed, not"):
                call(model, given)
