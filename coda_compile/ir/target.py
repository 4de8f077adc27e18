"""What passes may ask of the hardware that will run a program. `kernels/` has the implementations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any

from coda_compile.ir.program import Problem, Program, Tiling
from coda_compile.ir.sections import Section


class KernelError(RuntimeError):
    """A kernel cannot be built, or cannot be loaded."""


class Target(ABC):
    name: str
    device_type: str | None  # on which it runs; None for any
    has_kernels = True  # or else all is left to cuBLAS and Inductor

    # What is legal.
    gemm_dtypes: tuple[str, ...]
    most_terms: int  # GEMMs that are summed in one accumulator
    most_siblings: int  # GEMMs that share a left operand and a launch
    most_ops: int  # in one epilogue
    most_tile_inputs: int  # of one epilogue
    widest_tile: int  # no period may be longer
    column_step: int  # a thread holds columns that are this far apart, so they can meet in an epilogue

    @abstractmethod
    def can_merge(self, columns: Collection[int], period: int) -> bool:
        """Whether an epilogue can take these columns of each period from one value, and the rest
        from another.
        """

    @abstractmethod
    def table_period(self, period: int) -> int | None:
        """The period to which a table input must be repeated, if it can be read at all."""

    # How the work is cut up.
    @abstractmethod
    def choose_tiling(self, sections: Sequence[Section], problem: Problem) -> Tiling | None:
        """The tiling with the least estimated time, if any can run these sections."""

    @abstractmethod
    def band(self, program: Program, problem: Problem) -> int:
        """How many clusters of tiles wide the bands are in which a GEMM sweeps over its result."""

    # What it costs.
    @abstractmethod
    def beats_cublas(self, problem: Problem) -> bool:
        """Whether a GEMM of these sizes is faster on our kernel, even with no epilogue."""

    @abstractmethod
    def waves(self, rows: int, width: int) -> float:
        """How many times the tiles of a result of this size fill the GPU."""

    def tune(self, program: Program, problem: Problem, device: Any, may_unfuse: bool) -> Program | None:
        """The program with its fastest tiling, or None if cuBLAS and a separate memory pass are faster."""
        return program

    # Running.
    def obstacle(self, devices: Collection[Any] = ()) -> str | None:
        """What keeps this machine from running programs on these devices, if anything does."""
        return None

    def warm_up(self) -> None:  # noqa: B027
        """Programs are about to be built."""

    @abstractmethod
    def launcher(self, program: Program, band: int) -> Callable[..., None]:
        """A function of `program.arguments`, which fills the outputs. Any build starts in the background."""

    @abstractmethod
    def check(self, program: Program, device: Any) -> None:
        """Waits for the build. Raises `KernelError` unless the kernel can run."""
