"""`accelerate launch` starts a script on accel, which follows what it exports."""

import socket
import sys

from tests.support.jobs import run, script

SCRIPT = """
    import torch
    from accel.accelerate import Accelerator

    accelerator, model = Accelerator(gradient_accumulation_steps=2), torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.zeros_(model.weight)
    loader = torch.utils.data.DataLoader(torch.arange(8.0).view(4, 2))
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1), loader)
    for x in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(x).sum())
            optimizer.step()
            optimizer.zero_grad()
    acc, weights = accelerator.accel, accelerator.get_state_dict(model)
    accelerator.print(acc.backend, acc.world_size, acc.precision, acc.accumulation_steps, weights["weight"][0].tolist())
"""


def test_its_processes_precision_and_sharding_are_followed(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--main_process_ip", "127.0.0.1", "--main_process_port", free.getsockname()[1]]
    settings = ["--use_fsdp", "--num_processes", 2, "--mixed_precision", "bf16"]
    launch = [sys.executable, "-m", "accelerate.commands.launch", *meeting, *settings]
    out, _ = run(*launch, script(tmp_path, SCRIPT), env={"HF_HOME": str(tmp_path), "ACCEL_DEVICE": "cpu"})
    assert "fsdp 2 bf16 2 [-3.0, -4.0]" in out  # one step down the mean of the four samples
