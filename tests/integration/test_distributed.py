"""Two gloo ranks on the reference target, and on the GPU one NCCL rank, or two gloo ranks that share it."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest


def run_ranks(device, ranks, folder, *cases, script="distributed_rank.py"):
    script = Path(__file__).parents[1] / "helpers" / script
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    logs = [folder / f"{rank}.log" for rank in range(ranks)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                command = [sys.executable, script, device, str(rank), str(ranks), folder / "store", *cases]
                processes.append(subprocess.Popen(command, env=environment, stdout=file, stderr=file))
        codes = [process.wait(800) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(codes), "\n".join(log.read_text()[-3000:] for log in logs)


def test_gradients_agree_with_one_rank(device, tmp_path):
    """All cases share one set of processes, which take long to start. The log names the one that fails."""
    run_ranks(device, 1 if device == "cuda" else 2, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["DDP", "FSDP2"])
def test_two_ranks_that_share_a_gpu_agree_with_eager(case, tmp_path):
    run_ranks("cuda", 2, tmp_path, case)


@pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="see .ci/requirements-torchtitan.txt")
@pytest.mark.parametrize("model", ["llama3", "qwen3"])
def test_the_recipe_for_torchtitan(model, tmp_path):
    run_ranks("cpu", 2, tmp_path, model, script="titan_rank.py")
