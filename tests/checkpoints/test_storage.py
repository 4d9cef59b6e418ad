"""Checkpoints reach a disk only through the storage protocol."""

import io
from pathlib import Path
from unittest import mock

import accel
from accel.checkpoint.storage import Storage
from tests.support.toys import Toy, feed, toy


class InMemory(Storage):
    """As an object store is: with no links and no renames."""

    def __init__(self, downloads):
        self.files, self.downloads = {}, downloads

    def locate(self, path):
        return path

    def is_file(self, path):
        return path in self.files

    def is_committed(self, path):
        return any(file.parent == path for file in self.files)

    def is_link(self, path):
        return False

    def exists(self, path):
        return self.is_file(path) or bool(self.children(path))

    def children(self, folder):
        return list({each for file in self.files for each in (file, *file.parents) if each.parent == folder})

    def size(self, file):
        return len(self.open(file).read())

    def open(self, file):
        if file not in self.files:
            raise FileNotFoundError(file)
        return io.BytesIO(self.files[file])

    def local_file(self, file):
        download = self.downloads / str(len(list(self.downloads.iterdir())))
        download.write_bytes(self.open(file).read())
        return download

    def prepare(self, directory):
        return []

    def commit(self, folder, files):
        self.files |= {folder / name: b"".join(parts) for name, parts in files}
        return []

    def remove(self, folder, names):
        for name in names:
            del self.files[folder / name]


def test_saving_rotating_and_loading_on_another_storage(tmp_path):
    storage, directory = InMemory(tmp_path), Path(tmp_path, "nowhere")
    with mock.patch("accel.accelerator.LocalStorage", return_value=storage), accel.get_accelerator("cpu") as acc:
        model, _ = toy(acc)
        for number in range(3):
            feed(acc, model, 1)
            acc.save(directory, keep=2, extra={"number": number})
        assert sorted(path.name for path in storage.children(directory)) == ["ckpt-000002-step-2", "ckpt-000003-step-3"]
        feed(acc, model, 1)
        assert (acc.load(directory), model.w.item()) == ({"number": 2}, -3)
        acc.load_weights(other := Toy(), directory / "ckpt-000002-step-2")
        assert other.w.item() == -2
    assert not directory.exists()
