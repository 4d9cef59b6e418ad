"""What only Windows' own Python and torch can show. `make test-windows` runs these under Wine."""

import json
import os
import signal
import socket
import sys
from contextlib import ExitStack

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import accel
from accel.tools.cli import main
from tests.portability.test_plain_agent import STUCK, wait_until_gone
from tests.support.jobs import ACCEL, finish, script, started, wait_until
from tests.support.toys import feed, toy

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows: see `make test-windows`")


def test_a_launched_process_trains_in_a_process_group_also_after_a_job_has_died():
    def dies():
        accel.get_accelerator("ddp", timeout=90)
        torch.distributed.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), use_libuv=False).set("a", "b")
        os._exit(3)

    def work():
        with accel.get_accelerator("ddp", timeout=90) as acc:
            model, _ = toy(acc)
            feed(acc, model, 1, 2)
            return torch.distributed.get_backend(), model.w.item()

    with pytest.raises(accel.AccelError, match="Rank 0 exited with status 3"):
        accel.launch(dies)
    assert accel.launch(work) == [("gloo", -3)]


def test_processes_that_were_started_by_hand_meet(tmp_path):
    """No further, because under Wine gloo itself carries nothing between processes."""
    meeting = """
        import json
        from accel.comm.rendezvous import decide_on_rank_0, with_local_rank
        from accel.comm.topology import find_topology
        ranks = with_local_rank(find_topology(), 120)
        print(json.dumps([ranks.local_rank, decide_on_rank_0(ranks, 120, "swap", ranks.rank, lambda all: all[::-1])]))
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    job["LOCAL_WORLD_SIZE"], command = "2", [sys.executable, script(tmp_path, meeting)]
    with ExitStack() as stack:
        ranks = [stack.enter_context(started(*command, env=job | {"RANK": rank})) for rank in "01"]
        assert [json.loads(finish(rank)[0]) for rank in ranks] == [[0, 1], [1, 0]]


def test_no_worker_outlives_the_launcher(tmp_path):
    with started(*ACCEL, "run", "--nproc", 1, script(tmp_path, STUCK), cwd=tmp_path) as launcher:
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        launcher.kill()
        wait_until_gone(tmp_path)


def test_several_hosts_are_sent_to_plain_python(capsys):
    assert main(["run", "--nnodes", "2", "--node-rank", "0", "--master-addr", "127.0.0.1", __file__]) == 2
    assert "Start each process with python" in capsys.readouterr().err


class Interrupted(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 4:
            signal.raise_signal(signal.SIGINT)
        return torch.tensor(1.0)


def test_ctrl_c_is_a_request_to_stop_that_spares_the_loaders_worker():
    with accel.get_accelerator("cpu", handle_signals=True) as acc:
        model, _ = toy(acc)
        loader = acc.set_up_loader(DataLoader(Interrupted(), num_workers=1))
        signal.raise_signal(signal.SIGINT)
        assert [(feed(acc, model, x), acc.should_stop)[1] for x in loader] == [True] * 6
