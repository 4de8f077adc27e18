"""The kernel cache holds code: it is private, checked, and safe to share between processes."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from agreement import options_for
from epilogues import plain, program_of, swiglu
from torch import nn

import coda_compile
from coda_compile.fingerprint import source_digest
from coda_compile.kernels import cache
from coda_compile.kernels.sm90 import launcher, source, toolchain
from coda_compile.kernels.sm90.toolchain import builder

REQUEST = """
import sys
from coda_compile.kernels.sm90.toolchain import builder
from coda_compile.ir.program import Program
print(len(builder.request(Program.from_json(sys.argv[1])).result()))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CODA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    """Builds are counted, and make a stand-in for the object file."""
    made = []

    def build(program, workspace):
        made.append(program)
        (workspace / "kernel.o").write_bytes(b"code")

    monkeypatch.setattr(builder, "build", build)
    return made


def obtain():
    """As a new process would."""
    builder.forget()
    return builder.request(program_of(plain)).result()


def start():
    command = [sys.executable, "-c", REQUEST, program_of(plain).to_json()]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def child_of(pid, folder=""):
    """One that works in a folder of this name. Imports start short processes of their own."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in listing.read_text().split():
                with contextlib.suppress(OSError):
                    if folder in os.readlink(f"/proc/{child}/cwd"):
                        return int(child)
        time.sleep(0.02)
    raise AssertionError("no worker started")


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    return False


def test_a_second_process_builds_nothing(folder, builds):
    assert obtain() == obtain()
    assert len(builds) == 1
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: b"x" + data[1:]])
def test_a_damaged_entry_is_rebuilt(folder, builds, damage):
    obtain()
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert obtain() == b"code"
    assert path.read_bytes() == whole
    assert len(builds) == 2


@pytest.mark.parametrize("part", ["source_digest", "_cpu_features", "_cuda_flavour"])
def test_other_sources_another_cpu_and_another_cuda_build_miss(part, folder, builds, monkeypatch):
    obtain()
    monkeypatch.setattr(toolchain, part, lambda *patterns: "another")
    monkeypatch.setattr(builder, "toolchain", builder.toolchain.__wrapped__)
    obtain()
    assert len(builds) == 2


def test_the_key_names_this_cpu_and_cuda_build():
    assert {"sse2", "asimd"} & set(builder.toolchain().split())
    assert "libs-cu1" in builder.toolchain().replace("_", "-")


def test_a_folder_that_is_deleted_under_a_live_process(folder):
    program = program_of(plain)
    builder.request(program).result()
    shutil.rmtree(folder)
    assert callable(launcher._load.__wrapped__(program))


def test_a_folder_that_others_can_write_to_is_not_used(folder, builds):
    obtain()
    folder.chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert obtain() == b"code"
    assert len(builds) == 2


def test_a_folder_that_cannot_be_written(folder, builds):
    folder.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="CODA_CACHE_DIR"):
        assert obtain() == b"code"
    assert folder.read_text() == "a file is in the way"


def test_eight_processes_on_a_cold_cache(folder):
    processes = [start() for _ in range(8)]
    sizes = {int(process.communicate()[0]) for process in processes}
    (path,) = folder.iterdir()
    assert len(cache.read(path)) in sizes


@pytest.mark.parametrize(
    "find", [child_of, lambda pid: child_of(child_of(pid), "coda-build-")], ids=["server", "worker"]
)
def test_a_killed_worker_is_an_error_and_leaves_no_entry(find, folder):
    process = start()
    os.kill(find(process.pid), signal.SIGKILL)
    assert "KernelError" in process.communicate(timeout=60)[1]
    assert not folder.exists()


def test_a_worker_dies_with_its_parent(folder):
    process = start()
    server = child_of(process.pid)
    worker = child_of(server, "coda-build-")
    os.kill(worker, signal.SIGSTOP)  # so that it cannot simply finish
    process.kill()
    process.wait()
    os.kill(worker, signal.SIGCONT)
    deadline = time.monotonic() + 30
    while (is_running(server) or is_running(worker)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(server) and not is_running(worker)
    assert not folder.exists()


def test_builds_share_one_server_which_is_replaced_if_it_dies(folder):
    builder.forget()
    builder.request(program_of(plain)).result()
    server, _ = builder._server
    builder.request(program_of(plain).without_gemm()).exception()
    assert builder._server[0] is server
    server.kill()
    server.wait()
    assert builder.request(program_of(swiglu)).result()


def test_no_name_of_the_users_reaches_generated_source():
    name = "up'); import os; ('"
    model = nn.Sequential()
    model.add_module(name, nn.Sequential(nn.Linear(64, 64), nn.ReLU()))
    report = coda_compile.explain(model.bfloat16(), options_for("cpu"))(torch.randn(8, 64).bfloat16())
    assert "import os" in report.fusions[0].module
    assert "import os" not in source.module_source(report.fusions[0].program)


def test_a_source_path_that_matches_nothing_is_an_error():
    with pytest.raises(FileNotFoundError, match="moved"):
        source_digest("moved/*.py")
