"""Two gloo ranks on the reference target, and one NCCL rank on the GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def run_ranks(case, device, folder):
    ranks, script = 1 if device == "cuda" else 2, Path(__file__).with_name("distributed_rank.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    logs = [folder / f"{rank}.log" for rank in range(ranks)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                command = [sys.executable, script, case, device, str(rank), str(ranks), folder / "store"]
                processes.append(subprocess.Popen(command, env=environment, stdout=file, stderr=file))
        codes = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(codes), "\n".join(log.read_text()[-3000:] for log in logs)


@pytest.mark.parametrize("case", ["DDP", "FSDP2", "tensor parallel", "sequence parallel"])
def test_gradients_agree_with_one_rank(case, device, tmp_path):
    run_ranks(case, device, tmp_path)


def test_cuts_at_gradient_buckets_get_one_warning_with_the_cure(tmp_path):
    run_ranks("DDP with cuts", "cpu", tmp_path)
