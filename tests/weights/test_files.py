"""`load_weights` and `save_weights`, against plain PyTorch and the safetensors library."""

import copy
import itertools
import json
import os
import shutil
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

import accel
from accel import AccelError
from accel.checkpoint.local import LocalStorage
from accel.weights import loading, reading, saving
from tests.support.pool import ALL_BACKENDS, on
from tests.support.toys import forbid_warnings, gap, mlp
from tests.weights.models import TOKENS, Net, built_empty, check_trains_like, net, train

pytestmark = pytest.mark.torch_version
INDEX = "model.safetensors.index.json"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{64 * '0'}\nsize 12345\n"


@pytest.fixture
def acc():
    with accel.get_accelerator("cpu") as acc:
        yield acc


def write_folder(folder, model, dtype=torch.float32, suffix="safetensors"):
    """Three files and an index, with the tied weight once, as transformers writes them."""
    folder.mkdir(parents=True, exist_ok=True)
    state = {key: tensor.to(dtype) for key, tensor in model.state_dict().items() if key != "head.weight"}
    names = {key: f"part-{number % 3}.{suffix}" for number, key in enumerate(state)}
    for name in set(names.values()):
        save = safetensors.torch.save_file if suffix == "safetensors" else torch.save
        save({key: tensor for key, tensor in state.items() if names[key] == name}, folder / name)
    index = INDEX if suffix == "safetensors" else "pytorch_model.bin.index.json"
    (folder / index).write_text(json.dumps({"weight_map": names}))
    return folder


def read_folder(folder):
    if (folder / "model.safetensors").exists():
        return safetensors.torch.load_file(folder / "model.safetensors")
    names = json.loads((folder / INDEX).read_text())["weight_map"]
    return {key: safetensors.torch.load_file(folder / name)[key] for key, name in names.items()}


def check_equal(found, model):
    torch.testing.assert_close(found, dict(model.state_dict()), atol=0, rtol=0)


@on(1, 2, backends=ALL_BACKENDS)
def test_a_folder_fills_an_empty_model_and_what_is_saved_loads_plainly(make, tmp_path):
    forbid_warnings()
    acc = make()
    if acc.is_main:
        write_folder(tmp_path / "base", net())
    model, _ = built_empty(acc, Net)
    assert acc.load_weights(model, tmp_path / "base") == ([], [])
    assert not any(module._forward_pre_hooks for module in model.modules())
    check_trains_like(acc, model, plain := net())

    plain.load_state_dict(acc.state_dict(model))
    acc.save_weights(model, tmp_path / "new" / "one.safetensors")
    check_equal(safetensors.torch.load_file(tmp_path / "new" / "one.safetensors"), plain)
    with mock.patch.object(saving, "FILE_BYTES", 1500):
        acc.save_weights(model, tmp_path / "several")
    assert len(list((tmp_path / "several").glob("model-0000?-of-00003.safetensors"))) == 3
    check_equal(read_folder(tmp_path / "several"), plain)


@on(3, backends=["fsdp"])
def test_each_process_reads_only_its_rows(make, tmp_path):
    acc = make()
    read_rows, counts = reading.WeightReader.read_rows, []

    def counting(self, tensor, first_row, out):
        counts.append(out.numel())
        read_rows(self, tensor, first_row, out)

    for dtype, piece in [(torch.float32, 2**20), (torch.float64, 1), (torch.bfloat16, 70)]:
        if acc.is_main:
            write_folder(tmp_path, net(), dtype)
        with acc.init_empty():
            model = Net()
        acc.set_up(model)
        counts.clear()
        with (
            mock.patch.object(reading.WeightReader, "read_rows", counting),
            mock.patch.object(loading, "PIECE_BYTES", piece),
        ):
            acc.load_weights(model, tmp_path / INDEX)
        assert sum(counts) == sum(param.to_local().numel() for param in model.parameters()) + model.offset.numel()
        check_equal(acc.state_dict(model), net().to(dtype).float())


@on(2, backends=["ddp", "fsdp"])
def test_rank_0s_files_count_where_others_see_none_or_other_ones(make, tmp_path):
    acc = make()
    own = write_folder(tmp_path / f"host-{acc.rank}", net(acc.rank))
    for file in own.iterdir():
        os.utime(file, (acc.rank, acc.rank))
    pickled = write_folder(tmp_path / f"pickled-{acc.rank}", net(acc.rank), suffix="bin")
    for path in (own, tmp_path / "nowhere" if acc.rank else own, pickled):
        with acc.init_empty():
            model = Net()
        acc.set_up(model)
        acc.load_weights(model, path)
        assert gap(acc.state_dict(model), net()) == 0


@on(1, 2, backends=["cpu", "fsdp"])
def test_what_a_file_lacks_stays_empty_for_init_weights(make, tmp_path):
    acc = make()
    kept = {key: tensor.clone() for key, tensor in net().state_dict().items() if not key.startswith("gate")}
    kept["offset"] += 1
    if acc.is_main:
        safetensors.torch.save_file(kept, tmp_path / "model.safetensors")
    model, _ = built_empty(acc, Net)
    assert acc.load_weights(model, tmp_path, strict=False).missing_keys == ["gate.weight", "gate.bias"]
    with pytest.raises(AccelError, match=r"still empty: gate\.weight, gate\.bias\."):
        model(TOKENS)
    acc.init_weights(model)
    state = acc.state_dict(model)
    assert all(torch.equal(state[key], tensor) for key, tensor in kept.items())
    assert 0 < state["gate.weight"].abs().max() < 10**-0.5


def test_bad_folders_are_named_and_change_nothing(acc, tmp_path):
    def edit_index(change):
        return lambda folder: (folder / INDEX).write_text(change((folder / INDEX).read_text()))

    def edit_part(change):
        return lambda folder: (part := folder / "part-1.safetensors").write_bytes(change(part.read_bytes()))

    model = net(1)
    for damage, message in [
        (lambda folder: (folder / "part-1.safetensors").unlink(), "files that are missing: part-1"),
        (lambda folder: (folder / INDEX).unlink(), "no weights at"),
        (edit_index(lambda text: text[:-9]), "damaged, or has no weight_map"),
        (edit_index(lambda text: '{"weight_map": {"a": 1}}'), "damaged, or has no weight_map"),
        (edit_index(lambda text: text.replace("part-1", "../part-1")), "no file in its own folder"),
        (edit_index(lambda text: text.replace("part-1", "part-2")), "part-2.safetensors lacks"),
        (edit_part(lambda raw: raw[:-4]), "cut short .it has"),
        (edit_part(lambda raw: b"\xff" * 8 + raw[8:]), "header is too long"),
        (edit_part(lambda raw: raw.replace(b'"F32"', b'"F64"')), "does not fit its shape"),
        (edit_part(lambda raw: raw.replace(b'"F32"', b'"Q32"')), "unknown type Q32"),
        (edit_part(lambda raw: raw.replace(b'"shape"', b'"shapo"')), "damaged"),
        (edit_part(lambda raw: b"<html>Not found</html>"), "neither safetensors nor"),
        (edit_part(lambda raw: POINTER.encode()), "part-1.safetensors is a Git LFS pointer"),
        (edit_index(lambda text: POINTER), "index.json is a Git LFS pointer"),
    ]:
        damage(write_folder(tmp_path, net()))
        with pytest.raises(AccelError, match=message):
            acc.load_weights(model, tmp_path)
    assert gap(model, net(1)) == 0


@on(1, 2, backends=ALL_BACKENDS)
def test_numbers_that_are_no_weights_are_refused(make, tmp_path):
    acc, state = make(), {key: value for key, value in net().state_dict().items() if key != "head.weight"}
    weight = state["blocks.1.0.weight"]
    cases = {
        r"blocks\.1\.0\.weight holds NaN": {"blocks.1.0.weight": weight.index_fill(0, torch.tensor(9), torch.nan)},
        r"blocks\.1\.0\.weight is torch\.int8 in": {"blocks.1.0.weight": (weight * 127).to(torch.int8)},
        r"is torch\.float8_e4m3fn in": {
            "blocks.1.0.weight": weight.to(torch.float8_e4m3fn),
            "blocks.1.0.weight_scale": torch.ones(1),
        },
    }
    (empty, _), (filled, _, _) = built_empty(acc, Net), acc.set_up(net(1))
    for number, (message, changes) in enumerate(cases.items()):
        if acc.is_main:
            safetensors.torch.save_file(state | changes, tmp_path / f"{number}.safetensors")
            torch.save(state | changes, tmp_path / f"{number}.pt")
        for model, suffix in itertools.product((filled, empty), ("safetensors", "pt")):
            with pytest.raises(AccelError, match=message):
                acc.load_weights(model, tmp_path / f"{number}.{suffix}", strict=False)
    assert gap(acc.state_dict(filled), net(1)) == 0
    with pytest.raises(AccelError, match="11 of the parameters are still empty"):
        empty(TOKENS.to(acc.device))


def test_numbers_that_are_odd_and_sound_are_loaded(acc, tmp_path):
    (source := net()).offset[0] = torch.nan  # a buffer's may be a mark
    source.gate.bias.data.fill_(-torch.inf)
    source.gate.weight.data.fill_(1e5)
    acc.save_weights(source, tmp_path)
    acc.load_weights(model := net(1), tmp_path)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0, equal_nan=True)
    for half in (net().half(), built_empty(acc, lambda: Net().half())[0]):
        acc.save_weights(source, tmp_path)
        with pytest.raises(AccelError, match=r"gate\.weight holds numbers beyond the range of float16"):
            acc.load_weights(half, tmp_path)
        acc.save_weights(narrow := copy.deepcopy(source).half().float(), tmp_path)
        acc.load_weights(half, tmp_path)
        assert torch.equal(half.gate.weight.float(), narrow.gate.weight)


def test_a_file_of_which_nothing_fits_is_refused(acc, tmp_path):
    torch.save(nn.ModuleDict({"encoder": mlp()}).state_dict(), tmp_path / "all.pt")
    with pytest.raises(AccelError, match=r"load nothing.*encoder\.0\.weight.*model's \(0\.weight"):
        acc.load_weights(mlp(), tmp_path / "all.pt", strict=False)
    with pytest.raises(AccelError, match=r"load nothing.*it has none"):
        acc.load_weights(mlp(), acc.save(tmp_path / "no-models"), strict=False)
    both = nn.ModuleDict({"encoder": mlp(), "head": mlp()})
    assert len(acc.load_weights(both, tmp_path / "all.pt", strict=False).missing_keys) == 4


def test_every_type_and_shape_that_the_library_writes_is_read(acc, tmp_path):
    def build(values):
        model = nn.Module()
        for number, dtype in enumerate([torch.bool, torch.uint16, torch.int64, torch.float16, torch.float8_e5m2]):
            for axes, shape in enumerate([(), (0,), (3, 0), (2, 3)]):
                model.register_buffer(f"b{number}{axes}", values(shape).to(dtype))
        return model

    source, model = build(lambda shape: torch.rand(shape) * 9 + 1), build(torch.zeros)
    safetensors.torch.save_file(source.state_dict(), tmp_path / "model.safetensors", {"note": "any"})
    acc.load_weights(model, tmp_path)
    assert [tensor.tolist() for tensor in model.buffers()] == [tensor.tolist() for tensor in source.buffers()]


def test_a_folders_weights_are_replaced_at_once_or_not_at_all(acc, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    acc.save_weights(old := net(0), tmp_path)
    for seed, limit in enumerate([1500, 1500, 3000, 10**6, 10**6], 1):
        seen, models = [], {module.gate.bias.item(): module for module in (old, net(seed))}

        def then_look(method, seen=seen, models=models):
            def patched(*arguments):
                method(*arguments)
                seen.append(read_folder(tmp_path)["gate.bias"].item())
                check_equal(read_folder(tmp_path), models[seen[-1]])

            return mock.patch.object(LocalStorage, method.__name__, patched)

        before = sorted(tmp_path.iterdir())
        with mock.patch.object(saving, "FILE_BYTES", limit):
            full = OSError(28, "No space left on device")
            outcomes = [None, None, full] if limit < 10**6 else full
            with mock.patch("os.fsync", side_effect=outcomes), pytest.raises(AccelError, match="No space left"):
                acc.save_weights(net(seed), tmp_path)
            assert sorted(tmp_path.iterdir()) == before
            check_equal(read_folder(tmp_path), old)
            with then_look(LocalStorage.write_file), then_look(LocalStorage.remove_file):
                acc.save_weights(old := net(seed), tmp_path)
        assert seen[-1] == old.gate.bias.item()
        assert len(list(tmp_path.iterdir())) == {1500: 5, 3000: 4, 10**6: 2}[limit]


@on(2, backends=["ddp", "fsdp"])
def test_a_save_that_cannot_be_raises_on_all(make, tmp_path):
    acc = make()
    model, _, _ = acc.set_up(net())
    checkpoint = acc.save(tmp_path)
    for path, message in [
        (checkpoint, "into a checkpoint"),
        (checkpoint / "model.safetensors", "into a checkpoint"),
        (checkpoint / "state.json", "is a file"),
        (checkpoint / "state.json" / "below", "Cannot write"),
        (tmp_path / "model.pt", "writes safetensors"),
    ]:
        with pytest.raises(AccelError, match=message):
            acc.save_weights(model, path)
    (odd := mlp()).register_buffer("waves", torch.ones(2, dtype=torch.complex64))
    with pytest.raises(AccelError, match="cannot hold waves"):
        acc.save_weights(odd, tmp_path / "odd")
    assert acc.load(tmp_path) == {}


def test_checkpoints_and_weights_in_one_folder_are_not_chosen_between(acc, tmp_path):
    acc.set_up(net(0))
    checkpoint = acc.save(tmp_path)
    acc.save_weights(net(1), tmp_path)
    with pytest.raises(AccelError, match="both checkpoints and a file of weights"):
        acc.load_weights(net(2), tmp_path)
    acc.load_weights(model := net(2), checkpoint)
    assert gap(model, net(0)) == 0
    shutil.rmtree(checkpoint)
    acc.load_weights(model, tmp_path)
    assert gap(model, net(1)) == 0


@on(1, backends=["apex"])
def test_apexs_master_weights_are_what_is_saved(make, tmp_path):
    acc = make(opt_level="O2", loss_scale=4)
    model, _ = built_empty(acc, Net)
    acc.load_weights(model, write_folder(tmp_path / "base", net()))
    train(acc, model)
    acc.save_weights(model, tmp_path / "tuned")
    torch.testing.assert_close(read_folder(tmp_path / "tuned"), read_folder(acc.save(tmp_path / "run")), atol=0, rtol=0)
    assert read_folder(tmp_path / "tuned")["gate.weight"].dtype == torch.float32


@on(1, 2, backends=["cpu", "fsdp"])
def test_on_an_object_store(make, bucket, tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(200, 200) for _ in range(3)))

    acc, size = make(), 3 * 4 * 200 * 201
    with bucket.in_use() as store:
        source, _, _ = acc.set_up(build())
        with mock.patch.object(saving, "FILE_BYTES", size // 2):
            acc.save_weights(source, f"{bucket.url}/folder")
        acc.save_weights(source, f"{bucket.url}/one.safetensors")
        check_equal(safetensors.torch.load(store.cat(f"{bucket.name}/one.safetensors")), build())
        if acc.is_main:
            torch.save(build().state_dict(), tmp_path / "pickled.pt")
            store.put(str(tmp_path / "pickled.pt"), f"{bucket.name}/pickled.pt")
        for name in ("folder", f"folder/{INDEX}", "one.safetensors", "pickled.pt"):
            with acc.init_empty():
                model = build()
            acc.set_up(model)
            before = bucket.bytes_served()
            acc.load_weights(model, f"{bucket.url}/{name}")
            assert bucket.bytes_served() - before < 1.2 * size  # over all processes
            check_equal(acc.state_dict(model), build())

        source.apply(lambda module: [nn.init.zeros_(param) for param in module.parameters(recurse=False)])
        if acc.is_main:
            bucket.fail("refuse", after_writes=1)
        with mock.patch.object(saving, "FILE_BYTES", size // 2), pytest.raises(AccelError, match="Cannot write s3"):
            acc.save_weights(source, f"{bucket.url}/folder")
        acc.load_weights(model, f"{bucket.url}/folder")
        check_equal(acc.state_dict(model), build())
        with pytest.raises(AccelError, match="no weights at s3"):
            acc.load_weights(model, f"{bucket.url}/nothing")
