"""The Python module that a build worker compiles for a program."""

from __future__ import annotations

from coda_compile.ir.program import Program
from coda_compile.ir.text import epilogue_source
from coda_compile.kernels.sm90.tiling import column_sum_slots


def module_source(program: Program) -> str:
    """The worker provides `kernel` and `column_sums`."""
    tensors = ", ".join(argument.name for argument in program.arguments)
    epilogues = ", ".join(f"epilogue_{index}" for index in range(len(program.sections)))
    settings = "processors: cutlass.Int32, band: cutlass.Int32, counter: cutlass.Int64, stream"
    launch = f"""\
@cute.jit
def launch({tensors}, {settings}):
    kernel.launch({program.name}, [{tensors}], processors, band, counter, stream)"""
    if column_sum_slots(program):
        finisher = f"coda_sums_{program.name.rpartition('_')[2]}"
        launch = f"""\
@cute.kernel
def {finisher}(arguments):
    column_sums.run(arguments)


@cute.jit
def launch({tensors}, workspace, {settings}):
    tensors = [{tensors}]
    redirected = column_sums.redirect(tensors, workspace)
    kernel.launch({program.name}, redirected, processors, band, counter, stream)
    column_sums.launch({finisher}, redirected, tensors, stream)"""
    return f"""\
import cutlass
from cutlass import cute

from coda_compile.kernels.sm90.epilogue import maps

{epilogue_source(program)}


@cute.kernel
def {program.name}(arguments):
    kernel.run(arguments, [{epilogues}])


{launch}
"""
