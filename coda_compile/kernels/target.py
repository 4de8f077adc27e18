"""The targets, by the names that `coda.target` takes."""

from collections.abc import Callable, Collection
from typing import Any

from coda_compile.ir.program import Problem, Program
from coda_compile.ir.target import Target
from coda_compile.kernels import reference
from coda_compile.kernels.sm90.machine import why_no_flash_attention
from coda_compile.kernels.sm90.target import Sm90


class Reference(Sm90):
    """Plans as for an H100, and runs the plan in plain PyTorch."""

    name = "reference"
    device_type: str | None = None

    def tune(self, program: Program, problem: Problem, device: Any, may_unfuse: bool) -> Program | None:
        return program

    def obstacle(self, devices: Collection[Any] = ()) -> str | None:
        return None

    def launcher(self, program: Program, band: int) -> Callable[..., None]:
        return lambda *tensors: reference.run(program, tensors)

    def check(self, program: Program, device: Any) -> None:
        pass


class ReferenceFloat32(Reference):
    name = "reference-float32"
    gemm_dtypes = (*Reference.gemm_dtypes, "float32")


class Portable(Reference):
    """For a GPU without our kernels."""

    name = "portable"
    device_type = "cuda"
    has_kernels = False

    def obstacle(self, devices: Collection[Any] = ()) -> str | None:
        return why_no_flash_attention(devices)

    def warm_up(self) -> None:
        pass


TARGETS: dict[str, Target] = {"auto": Sm90()} | {
    x.name: x for x in (Sm90(), Portable(), Reference(), ReferenceFloat32())
}


def choose(name: str, devices: Collection[Any] = ()) -> tuple[Target | None, str | None]:
    """The target for a graph on these devices, or None for plain Inductor; and any warning of that.

    A target that was asked for by name raises instead.
    """
    if not (obstacle := TARGETS[name].obstacle(devices)):
        return TARGETS[name], None
    if name != "auto":
        raise RuntimeError(
            f'coda.target is "{name}", but {obstacle}. Use "reference" to run the plan without one.'
        )
    if TARGETS["portable"].obstacle(devices):
        return None, f"{obstacle}, so this model is compiled by plain Inductor"
    return TARGETS["portable"], f"{obstacle}, so this model gets only the rules that need none of our kernels"
