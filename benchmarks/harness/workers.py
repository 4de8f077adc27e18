"""Persistent worker processes. Each hosts one object, and its failure ends that worker alone."""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import random
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

from benchmarks.harness.turns import GpuLock

Factory = Callable[[GpuLock], object]
Key = TypeVar("Key")

_CACHE_VARIABLES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CODA_CACHE_DIR",
    "CUTE_DSL_CACHE_DIR",
    "CUDA_CACHE_PATH",
)
_EXIT_GRACE_S = 10.0
_STACK_DUMP_S = 0.5


def _serve(pipe: Connection, factory: Factory, lock_path: Path, log_path: Path, turn_limit_s: float) -> None:
    with log_path.open("w") as crash_log:
        faulthandler.enable(crash_log)
        faulthandler.register(signal.SIGUSR1, crash_log)
        lock = GpuLock(lock_path, turn_limit_s, crash_log)
        try:
            hosted = factory(lock)
            while request := pipe.recv():
                method, arguments = request
                reply = getattr(hosted, method)(*arguments)
                lock.end_turn()
                pipe.send((reply, None))
        except Exception:
            # The lock stays held: only this process's exit is sure to free its GPU memory.
            pipe.send((None, traceback.format_exc()))


class Worker:
    """The parent's handle on one process. After a failure, `failure` says why and calls return None."""

    def __init__(self, name: str, factory: Factory, pool: Pool, environment: Mapping[str, str]) -> None:
        self.name = name
        self.failure: str | None = None
        self._time_limit_s = pool.time_limit_s
        self._deadline = 0.0
        self._log_path = pool.scratch / f"{len(pool.workers)}.log"
        self._log_path.touch()
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        arguments = (child_pipe, factory, pool.scratch / "gpu.lock", self._log_path, pool.turn_limit_s)
        # Not a daemon: the compilers start processes of their own.
        self._process = context.Process(target=_serve, args=arguments, name=name)
        # torch reads its variables on import, before any of our code runs in the child.
        with mock.patch.dict(os.environ, environment):
            self._process.start()
        child_pipe.close()

    def call(self, method: str, *arguments: object) -> Any:
        if self.failure:
            return None
        self.submit(method, *arguments)
        return self.receive()

    def submit(self, method: str, *arguments: object) -> None:
        self._deadline = time.monotonic() + self._time_limit_s
        self._send((method, arguments))

    def has_answer(self, wait_s: float = 0.0) -> bool:
        """Whether `receive` would return at once, with a reply or a failure."""
        return bool(wait([self._pipe, self._process.sentinel], wait_s)) or time.monotonic() > self._deadline

    def receive(self) -> Any:
        while not self.has_answer(wait_s=1.0):
            pass
        reply = None
        try:
            reply, self.failure = self._pipe.recv() if self._pipe.poll() else (None, self._end_silent())
        except (EOFError, ConnectionError):
            self._process.join(_EXIT_GRACE_S)
            self.failure = self._end_silent()
        if self.failure:
            print(f"{self.name} FAILED:\n{self.failure}", flush=True)
            self.join()
        return reply

    def dismiss(self) -> None:
        self._send(None)

    def join(self, grace_s: float = _EXIT_GRACE_S) -> None:
        self._process.join(grace_s)
        self._process.kill()
        self._process.join()

    def _send(self, request: object) -> None:
        with suppress(ConnectionError):  # `receive` reports the death.
            self._pipe.send(request)

    def _end_silent(self) -> str:
        """End a worker that gave no reply, and say where it was."""
        reason = f"The worker died with exit code {self._process.exitcode}."
        if self._process.is_alive() and self._process.pid is not None:
            os.kill(self._process.pid, signal.SIGUSR1)
            self.join(_STACK_DUMP_S)
            reason = f"No reply within the time limit of {self._time_limit_s:g} s."
        log = self._log_path.read_text()
        if log.startswith("Timeout"):
            reason = "The worker held the GPU for longer than the turn limit."
        return log + reason


class Pool:
    """Starts workers that share one GPU lock, and ends them on exit."""

    def __init__(self, time_limit_s: float, turn_limit_s: float) -> None:
        self.time_limit_s = time_limit_s
        self.turn_limit_s = turn_limit_s
        self.workers: list[Worker] = []
        self._folder = tempfile.TemporaryDirectory(prefix="coda-benchmark-", ignore_cleanup_errors=True)
        self.scratch = Path(self._folder.name)

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self.workers:
            worker.join(grace_s=0)
        self._folder.cleanup()

    def empty_caches(self) -> dict[str, str]:
        """An environment in which nothing has been compiled yet."""
        return {name: tempfile.mkdtemp(dir=self.scratch) for name in _CACHE_VARIABLES}

    def start(self, name: str, factory: Factory, environment: Mapping[str, str]) -> Worker:
        self.workers.append(Worker(name, factory, self, environment))
        return self.workers[-1]


def call_together(workers: Iterable[Worker], method: str) -> dict[Worker, Any]:
    """Run `method` in every worker at once, and return the replies of those that succeed."""
    pending = list(workers)
    started = time.monotonic()
    for worker in pending:
        worker.submit(method)
    replies = {}
    while pending:
        time.sleep(0.1)
        for worker in [worker for worker in pending if worker.has_answer()]:
            pending.remove(worker)
            reply = worker.receive()
            if not worker.failure:
                replies[worker] = reply
                elapsed = time.monotonic() - started
                print(f"{worker.name}: ready after {elapsed:.0f} s, {len(pending)} to go", flush=True)
    return replies


def retire(workers: Iterable[Worker]) -> None:
    """Wait for the workers to exit, so that their teardown disturbs no later timing."""
    leaving = list(workers)
    for worker in leaving:
        worker.dismiss()
    for worker in leaving:
        worker.join()


def shuffled_rounds(workers: Mapping[Key, Worker], rounds: int) -> Iterator[tuple[Key, Worker]]:
    """A power-limited card's clock depends on what ran just before, so no order may be favoured."""
    for _ in range(rounds):
        yield from random.sample(list(workers.items()), len(workers))
