"""A record across resumes, kills and failures, and files that are not records."""

import contextlib
import json
import os
import resource
import warnings
import zlib
from unittest import mock

import pytest
import torch

import accel
from accel.tools import record
from tests.support.jobs import wait_until
from tests.support.pool import on
from tests.support.toys import feed, forbid_warnings, gap, told, toy
from tests.tools.record.runs import UPDATES, alone, diff, finding, is_main, lines_of, run


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run(alone, path := tmp_path_factory.mktemp("record") / "whole")
    return path


def numbers(record):
    return [line["update"] for line in lines_of(record)]


def go_on(make, folder):
    forbid_warnings()
    run(make, folder / "record", saves=folder / "saves", loads=True)


def stop(make, folder):
    run(make, folder / "record", saves=folder / "saves", save_at=[2], stop_at=5)


@pytest.mark.parametrize(
    ("before", "after", "verdict"), [((1, "cpu"), (1, "cpu"), "identical"), ((2, "fsdp"), (3, "ddp"), "rounding")]
)
def test_a_resume_replaces_the_updates_past_its_checkpoint(pools, whole, tmp_path, before, after, verdict):
    pools.run(before[0], __name__, "stop", before[1], {"folder": tmp_path})
    record = tmp_path / "record"
    record.write_bytes(record.read_bytes()[:-50])  # as a kill may leave it
    status, text = diff(whole, record)
    assert (status, "A has updates 1 to 6, and B has updates 1 to 4" in text) == (0, True)
    pools.run(after[0], __name__, "go_on", after[1], {"folder": tmp_path})
    assert numbers(record) == [1, 2, 3, 4, 5, 6]
    assert [finding(whole, record)[key] for key in ("verdict", "updates_compared")] == [verdict, UPDATES]
    assert numbers(tmp_path / "record.1") == [3, 4]
    assert [finding(whole, tmp_path / "record.1")[key] for key in ("verdict", "updates_compared")] == [verdict, 2]


def bitwise_part(make, folder, name, **options):
    run(make, folder / f"{name}.record", saves=folder / name, bitwise=True, global_batch_size=20, **options)


def test_bitwise_runs_are_identical_across_splits_and_a_resume(pools, tmp_path):
    for count, backend, options in [
        (1, "cpu", {"name": "whole", "save_at": [6]}),
        (2, "fsdp", {"name": "resumed", "save_at": [2], "stop_at": 4}),
        (3, "ddp", {"name": "resumed", "save_at": [6], "loads": True, "shard_optimizer": True}),
    ]:
        pools.run(count, __name__, "bitwise_part", backend, {"folder": tmp_path, **options})
    status, text = diff(tmp_path / "whole.record", tmp_path / "resumed.record")
    assert (status, text.splitlines()[0]) == (0, "The runs are the same to the last bit, over 6 updates."), text
    status, text = diff(tmp_path / "whole", tmp_path / "resumed")
    assert (status, "same to the last bit" in text, text.splitlines()[1]) == (0, True, "largest weight difference: 0")


@on(2, backends=["ddp"])
def test_a_save_is_never_ahead_of_the_record_and_a_load_rolls_it_back(make, tmp_path):
    with make(record=tmp_path / f"rank-{os.environ['RANK']}") as acc:
        model, _ = toy(acc)
        feed(acc, model, 1, 2)
        acc.save(tmp_path / "saves")
        assert numbers(tmp_path / "rank-0") == [1, 2]
        feed(acc, model, 3, 4)
        acc.load(tmp_path / "saves")
        feed(acc, model, 5)
    if is_main():
        assert [line["loss"] for line in lines_of(tmp_path / "rank-0")] == [0, -2, -15]
        assert sorted(os.listdir(tmp_path)) == ["rank-0", "saves"]


@on(2, backends=["cpu"])
def test_closing_waits_for_no_slow_process(make, tmp_path):
    for slow in (0, 1):
        acc, marker = make(record=tmp_path / str(slow)), tmp_path / f"closed-{slow}"
        feed(acc, toy(acc)[0], 1, 2)
        if acc.rank == slow:
            wait_until(marker.exists)
        with (
            mock.patch("accel.tools.record.CLOSING_SECONDS", 0.1),
            warnings.catch_warnings(record=True) as caught,
        ):
            acc.close()
        marker.touch()
        if is_main():
            assert numbers(tmp_path / str(slow)) == ([1] if slow else [1, 2])
            assert ["lacks the last update" in str(warning.message) for warning in caught] == [True] * slow


def test_an_older_runs_record_is_kept(whole, tmp_path):
    record = tmp_path / "record"
    run(alone, record, saves=tmp_path / "saves", save_at=[2])
    with alone(record=record) as acc:  # it only evaluates
        toy(acc)
    for number in (1, 2):
        with pytest.warns(UserWarning, match=f"another run's record, which is now record.{number}"):
            run(alone, record, fault="initial weights", stop_at=3)
    assert (tmp_path / "record.1").read_bytes() == whole.read_bytes()
    with pytest.warns(UserWarning, match="lacks the checkpoint's updates.*now record.3"):
        run(alone, record, saves=tmp_path / "saves", loads=True)
    assert (numbers(record), numbers(tmp_path / "record.3")) == ([3, 4, 5, 6], [1, 2, 3])
    assert [finding(whole, record)[key] for key in ("verdict", "updates_compared")] == ["identical", 4]
    run(alone, tmp_path / "short", stop_at=1)
    assert diff(tmp_path / "short", record)[1].startswith("accel: The records have no update in common")


@on(2, backends=["ddp"])
def test_a_full_disk_ends_the_record_and_not_the_run(make, tmp_path):
    expected, limits = run(make, None), resource.getrlimit(resource.RLIMIT_FSIZE)

    def make_then_limit(**config):
        acc = make(**config)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2500, limits[1]))
        return acc

    try:
        with told("Cannot write the record.*File too large") if is_main() else contextlib.nullcontext():
            model = run(make_then_limit, tmp_path / "record")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert gap(model, expected) == 0
    assert not is_main() or 0 < finding(tmp_path / "record", tmp_path / "record")["updates_compared"] < UPDATES


def test_a_second_writer_costs_no_update(tmp_path):
    with alone(record=tmp_path / "record") as acc:
        model, _ = toy(acc)
        feed(acc, model, 1)
        with open(tmp_path / "record", "a") as other:
            other.write("{}\n")
        with pytest.warns(UserWarning, match="Another job is writing.*goes on in record.1"):
            feed(acc, model, 1, 1)
    assert (numbers(tmp_path / "record.1"), diff(tmp_path / "record.1", tmp_path / "record.1")[0]) == ([2, 3], 0)


def test_a_file_that_the_script_has_taken_for_itself_stays_in_its_place(tmp_path):
    with alone(record=tmp_path / "record") as acc:
        (tmp_path / "record").write_text("mine")
        with pytest.warns(UserWarning, match="the record is record.1"):
            feed(acc, toy(acc)[0], 1)
    assert ((tmp_path / "record").read_text(), numbers(tmp_path / "record.1")) == ("mine", [1])


@on(1, backends=["cpu"])
def test_lines_wait_while_the_disk_is_full(make, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with make(record=tmp_path / "record") as acc:
        model, _ = toy(acc)
        feed(acc, model, 1)
        resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "record").stat().st_size + 9, limits[1]))
        try:
            with told("its lines wait"):
                feed(acc, model, 1, 1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (numbers(tmp_path / "record"), diff(tmp_path / "record", tmp_path / "record")[0]) == ([1, 2, 3], 0)


@on(2, backends=["cpu"])
def test_a_path_that_cannot_serve_is_refused_at_the_start(make, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    faults = {"notes.txt": "is not a record", ".": "is not a record", "notes.txt/record": "cannot write"}
    for path, fault in {**{tmp_path / name: fault for name, fault in faults.items()}, "memory://a": "is a URL"}.items():
        with pytest.raises(accel.AccelError, match=fault):
            make(record=path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def signed(entries):
    """A file with right checksums, by the format in the docs."""
    checksum, lines = 0, []
    for entry in entries:
        body = json.dumps({key: tensor for key, tensor in entry.items() if key != "crc32"}, separators=(",", ":"))[:-1]
        checksum = zlib.crc32(body.encode(), checksum)
        lines.append(f'{body},"crc32":{checksum}}}\n')
    return "".join(lines).encode()


def test_damaged_and_foreign_files(whole, tmp_path):
    good = whole.read_bytes()
    lines, entries = good.splitlines(keepends=True), [*map(json.loads, good.splitlines())]
    assert signed(entries) == good
    torch.save({}, tmp_path / "model.pt")
    cases = [
        (good.replace(b'"update":6', b'"update":7'), "line 9 does not match its checksum"),
        (b"".join(lines[:4] + lines[5:]), "line 5 does not match its checksum"),
        (good + b"\xff\0\n", "line 10 is not valid JSON"),
        (lines[0] + b"[" * 10**5 + b"\n", "line 2 is not valid JSON"),
        (lines[0] + b" " * record.MAX_LINE_BYTES, "line 2 is longer than"),
        (signed([*entries[:3], entries[3] | {"weights": "AAAA"}]), "line 4 is not one that accel writes"),
        (signed([entries[0], entries[3]]), "line 2 is not one that accel writes"),
        (good.replace(b'"version":1', b'"version":2'), "Upgrade accel-torch"),
        (b'{"loss": 1}\n', "is not a record"),
        ((tmp_path / "model.pt").read_bytes(), "is not a record"),
        (b"", "has no update"),
    ]
    for content, fault in cases:
        (tmp_path / "bad").write_bytes(content)
        status, text = diff(whole, tmp_path / "bad")
        assert (status, fault in text) == (2, True), text
    for path, fault in [(tmp_path / "missing", "No such file"), (tmp_path, "is a folder")]:
        status, text = diff(path, whole)
        assert (status, fault in text) == (2, True), text


def test_text_from_a_file_is_shown_safely(whole, tmp_path):
    entries = [*map(json.loads, whole.read_bytes().splitlines())]
    entries[1]["settings"]["backend"] = entries[2]["parameters"][0][0] = "\x1b[2J\ud800" + "x" * 10**5
    (tmp_path / "odd").write_bytes(signed(entries))
    status, text = diff(whole, tmp_path / "odd")
    assert (status, text.replace("\n", "").isprintable(), len(text) < 2000) == (1, True, True)
