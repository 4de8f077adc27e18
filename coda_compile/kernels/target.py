"""The targets, by the names that `coda.target` takes."""

from collections.abc import Callable, Collection
from typing import Any

from coda_compile.ir.program import Problem, Program
from coda_compile.ir.target import Target
from coda_compile.kernels import reference
from coda_compile.kernels.sm90.target import Sm90
from coda_compile.notices import warn_once


class Reference(Sm90):
    """Plans as for an H100, and runs the plan in plain PyTorch."""

    name = "reference"
    device_type = None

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


TARGETS: dict[str, Target] = {"auto": Sm90()} | {x.name: x for x in (Sm90(), Reference(), ReferenceFloat32())}


def why_blocked(name: str, devices: Collection[Any] = ()) -> str | None:
    """Why "auto" leaves a graph to Inductor, if it does. A target that was asked for by name raises
    instead.
    """
    obstacle = TARGETS[name].obstacle(devices)
    if obstacle and name != "auto":
        raise RuntimeError(
            f'coda.target is "{name}", but {obstacle}. Use "reference" to run the plan without one.'
        )
    return obstacle


def is_blocked(name: str, devices: Collection[Any] = ()) -> bool:
    """As `why_blocked`, with one warning."""
    if obstacle := why_blocked(name, devices):
        warn_once(f"{obstacle}, so this model is compiled by plain Inductor")
    return bool(obstacle)
