"""Two gloo ranks on the reference target, and one NCCL rank on the GPU."""

import os
import subprocess
import sys
from pathlib import Path


def run_ranks(device, folder):
    ranks, script = (
        1 if device == "cuda" else 2,
        Path(__file__).parents[1] / "helpers" / "distributed_rank.py",
    )
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    logs = [folder / f"{rank}.log" for rank in range(ranks)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                command = [sys.executable, script, device, str(rank), str(ranks), folder / "store"]
                processes.append(subprocess.Popen(command, env=environment, stdout=file, stderr=file))
        codes = [process.wait(800) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(codes), "\n".join(log.read_text()[-3000:] for log in logs)


def test_gradients_agree_with_one_rank(device, tmp_path):
    """All cases share one set of processes, which take long to start. A traceback names the one
    that fails.
    """
    run_ranks(device, tmp_path)
