"""`torch.compile` for workers that share a GPU. The benchmarks' private torch imports are all here."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness.turns import GpuLock

Function = Callable[..., Any]

FP8 = ("torchao-rowwise", "torchao-tensorwise", "coda-fp8", "coda-fp8-forward")
BY_HAND = "inductor-by-hand"
PREPARED = "coda-prepare"
WITH_EPILOGUE = "coda-epilogue"
PORTABLE = "coda-portable"
COMPILED = (
    *FP8,
    "inductor",
    "inductor-max-autotune",
    BY_HAND,
    "coda",
    PREPARED,
    WITH_EPILOGUE,
    PORTABLE,
    "coda-low-memory",
    "coda-no-masks",
    "coda-no-flash-4",
)
_MODULES = {"liger": "liger_kernel", "quack": "quack", "torchao": "torchao", "unsloth": "unsloth"}
_MASK_RULES = ["causal", "masks"]


def unavailable(contender: str, settings: Mapping[str, Any]) -> str | None:
    """Why the contender cannot run here, if it cannot. A setting of its name says where it is installed."""
    module = _MODULES.get(contender.split("-")[0])
    if module and not settings.get(module) and importlib.util.find_spec(module) is None:
        return f"{module} is not installed"
    if contender in ("liger", "quack", "unsloth") and settings["device"] != "cuda":
        return "it needs a GPU"
    return None


def graphs_compiled() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def spin(cycles: int) -> None:
    """Keep one thread of the GPU busy on the current stream."""
    torch.cuda._sleep(cycles)


class QuickProducts(TorchDispatchMode):
    """For eager on a CPU without bf16 instructions: the same float32 sum and one rounding, much sooner."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.mm.default:
            return op(args[0].float(), args[1].float()).to(args[0].dtype)
        return op(*args, **(kwargs or {}))


def strict_options(device: str) -> dict[str, Any]:
    """An explicit target and strict mode: a fallback to Inductor must never be measured under our name."""
    if device == "cpu":
        return {"coda.target": "reference", "coda.strict": True, "coda.min_rows": 0}
    return {"coda.target": "sm90", "coda.strict": True}


def fp8_options(contender: str) -> dict[str, Any]:
    """`coda-fp8-NAME` also sets `coda.fp8_NAME`."""
    return {"coda.precision": "fp8"} | {f"coda.fp8_{name}": True for name in contender.split("-")[2:]}


def convert_for(contender: str, model: torch.nn.Module, device: str) -> None:
    """torchao's recipes replace the linear layers. As for us, the head stays in bfloat16."""
    library, _, recipe = contender.partition("-")
    if library == "torchao":
        float8 = importlib.import_module("torchao.float8")
        config = replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=device == "cpu")
        float8.convert_to_float8_training(
            model, config=config, module_filter_fn=lambda _, name: "lm_head" not in name
        )


def _backend(contender: str, device: str, coda_options: dict[str, Any]) -> Function:
    if contender.startswith("coda"):
        from coda_compile.backend import compile_graph
        from coda_compile.ops import flash_kernels

        options = strict_options(device)
        if contender == "coda-low-memory":
            options["coda.low_memory_loss"] = True
        if contender == PORTABLE:
            options["coda.target"] = "portable"
        if contender in FP8:
            options |= fp8_options(contender)
        if contender == "coda-no-flash-4":
            vars(flash_kernels).update(
                dict.fromkeys(("version", "flash_4"), lambda: None)
            )  # as if it were not installed
        options |= coda_options
        if contender == "coda-no-masks":
            options["coda.disable"] = [*options.get("coda.disable", ()), *_MASK_RULES]
        backend = functools.partial(compile_graph, options=options)
        vars(backend)["coda_options"] = options  # for the rules that act while Dynamo traces
        return backend

    from torch._dynamo.backends.registry import lookup_backend
    from torch._inductor import list_mode_options

    # A CUDA graph would keep its activations on the GPU through the other workers' turns.
    mode = "max-autotune-no-cudagraphs" if contender == "inductor-max-autotune" else "default"
    inductor: Function = lookup_backend("inductor")
    return lambda graph, inputs: inductor(graph, inputs, config_patches=list_mode_options(mode))


def _tune_under(lock: GpuLock) -> None:
    """Inductor times padded GEMMs and templates while it compiles. On a busy GPU it would choose badly."""
    from torch._inductor.runtime.benchmarking import benchmarker

    vars(benchmarker)["benchmark_gpu"] = lock.held()(benchmarker.benchmark_gpu)


def _compile_variants_outside(lock: GpuLock) -> None:
    """A graph for packed rows is compiled within its first call."""
    from coda_compile.packing import variants

    compiling = variants.compiling_apart

    @contextlib.contextmanager
    def outside_turn() -> Iterator[None]:
        lock.end_turn()
        with compiling():
            yield
        lock.acquire()

    vars(variants)["compiling_apart"] = outside_turn


def backend_outside_turn(
    contender: str, device: str, lock: GpuLock, coda_options: dict[str, Any]
) -> Function:
    """Compile forward and backward without the lock, and take it when the compiled code starts to run."""
    from torch._functorch import config

    # Donated buffers are chosen before either graph is lowered, so peak memory is as with lazy lowering.
    config.force_non_lazy_backward_lowering = True
    _tune_under(lock)
    _compile_variants_outside(lock)
    backend = _backend(contender, device, coda_options)

    def locking_backend(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Function:
        lock.end_turn()  # An earlier graph of this step may have taken it.
        compiled = backend(graph, inputs)

        def run(*arguments: object) -> Any:
            lock.acquire()
            return compiled(*arguments)

        return run

    vars(locking_backend).update(vars(backend))
    return locking_backend
