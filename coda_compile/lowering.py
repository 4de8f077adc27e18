"""The `coda::run` operator, and its lowering to a direct call from Inductor's wrapper.

The program travels whole in the operator's argument, so a cached wrapper needs no pass to have run.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph

from coda_compile import failures
from coda_compile.journal import warn_once
from coda_compile.kernels import cache
from coda_compile.kernels.launch import allocate_outputs, check_kernel, dtype_name, launcher
from coda_compile.passes import nodes
from coda_compile.program import ITEM_BYTES, Program, aligned_pitch
from coda_compile.torch_internals import (
    LambdaFuture,
    V,
    get_compile_threads,
    ir,
    register_lowering,
)

_IMPORTS = (
    "from coda_compile.journal import replay as coda_replay",
    "from coda_compile.lowering import load as coda_load",
)
_raises = contextvars.ContextVar("coda_raises_kernel_errors", default=False)
_library = torch.library.Library("coda", "DEF")
# `reusable[i]` is an operand that output i may overwrite if the backward pass owns it, or -1.
_library.define(
    "run(Tensor[] operands, str program, str target, int band, int[] reusable, str description) -> Tensor[]"
)
# A conditional program. Nothing may read `previous` afterwards, since the results take its buffers.
_library.define("rerun(Tensor[] operands, str program, str target, int band, Tensor[] previous) -> Tensor[]")
run, rerun = torch.ops.coda.run.default, torch.ops.coda.rerun.default


@torch.library.register_fake("coda::rerun", lib=_library)
@torch.library.register_fake("coda::run", lib=_library)
def _outputs(operands: Sequence[Tensor], program: str, *settings: Any) -> list[Tensor]:
    return allocate_outputs(Program.from_json(program), operands)


def _run(operands: Sequence[Tensor], program: str, target: str, band: int, *unused: Any) -> list[Tensor]:
    outputs = _outputs(operands, program)
    launcher(program, target, band)(*operands, *outputs)
    return outputs


def _rerun(
    operands: Sequence[Tensor], program: str, target: str, band: int, previous: Sequence[Tensor]
) -> list[Tensor]:
    outputs = [output.copy_(old) for output, old in zip(_outputs(operands, program), previous)]
    launcher(program, target, band)(*operands, *outputs)
    return outputs


_library.impl("run", _run, "CompositeExplicitAutograd")
_library.impl("rerun", _rerun, "CompositeExplicitAutograd")


def wait_for_kernels(graph: Graph) -> None:
    """Raises `KernelCompileError` unless every kernel that the graph launches can be built and loaded."""
    launches = [node for node in nodes.find(graph, run, rerun) if node.args[2] == "sm90"]
    for node in launches:
        cache.request(Program.from_json(nodes.arg(node, 1)))
    for node in launches:
        check_kernel(Program.from_json(nodes.arg(node, 1)), node.meta["val"][0].device)


@contextlib.contextmanager
def raising_kernel_errors() -> Iterator[None]:
    """For a caller who can compile the graph again without fusion."""
    token = _raises.set(True)
    try:
        yield
    finally:
        _raises.reset(token)


def load(text: str, target: str, band: int, device: str) -> Any:
    """Called by generated wrappers. Inductor waits for the result along with its own kernels."""
    launch = launcher(text, target, band)

    def checked() -> Any:
        try:
            if target == "sm90":
                check_kernel(Program.from_json(text), torch.device(device))
        except cache.KernelCompileError as error:
            if _raises.get():
                raise
            # Only a wrapper that plain Inductor took from its cache gets here.
            warn_once(f"a cached graph runs slowly, in plain PyTorch, until the next start: {error}")
            failures.start_new_generation()
            return launcher(text, "reference", band)
        return launch

    return LambdaFuture(checked) if get_compile_threads() > 1 else checked()


class _Output(ir.InputsKernel):
    """A buffer that Inductor allocates and a launch fills."""

    def __init__(self, layout: Any, launch: _Launch) -> None:
        super().__init__(name=None, layout=layout, inputs=[])
        self.launch = launch
        self.name = V.graph.register_buffer(self)

    def get_defining_op(self) -> Any:
        return self.launch

    def get_operation_name(self) -> str:
        return self.launch.get_operation_name()

    def should_allocate(self) -> bool:
        return True


class _Launch(ir.ExternKernel):
    def __init__(
        self, operands: list[Any], program: Program, target: str, band: int, description: str
    ) -> None:
        super().__init__(None, ir.NoneLayout(device=operands[0].get_device()), self.unwrap_storage(operands))
        self.launcher_name = f"{program.name}_{band}"
        loaded = f"coda_load({program.to_json()!r}, {target!r}, {band}, {str(self.get_device())!r})"
        # From torch 2.16, a wrapper whose text never names `async_compile` waits for no future.
        self.definition = f"{self.launcher_name} = {loaded}  # async_compile waits for it"
        self.operands, self.description = operands, description
        self.written: list[Any] = []
        self.results: list[Any] = []
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)

    def allocate(self, layout: Any) -> Any:
        self.written.append(_Output(layout, self))
        self.results.append(self.written[-1])
        return ir.TensorBox.create(self.written[-1])

    def overwrite(self, operand: Any) -> Any:
        self.written.append(ir.MutationOutput(ir.NoneLayout(device=self.get_device()), operand, self))
        self.results.append(operand)
        return operand if isinstance(operand, ir.TensorBox) else ir.TensorBox(operand)

    def get_outputs(self) -> list[Any]:
        return [self, *self.written]

    def should_allocate(self) -> bool:
        return False

    def codegen(self, wrapper: Any) -> None:
        defined = vars(wrapper).setdefault("coda_definitions", set())
        replay = [f"coda_replay({self.description!r})"] if self.description else []
        for line in (*_IMPORTS, self.definition, *replay):
            if line not in defined:
                defined.add(line)
                wrapper.header.writeline(line)
        arguments: list[Any] = [*self.inputs, *self.results]
        wrapper.writeline(f"{self.launcher_name}({', '.join(x.codegen_reference() for x in arguments)})")


def _expression(size: Any) -> Any:
    return int(size) if isinstance(size, (int, sympy.Integer)) else size


def _fits_tma(operand: Any, axis: int) -> bool:
    if not ir.is_storage_and_layout(operand) or isinstance(operand.get_layout(), ir.FlexibleLayout):
        return False
    layout, sizes = operand.get_layout(), V.graph.sizevars
    grain = 16 // ITEM_BYTES[dtype_name(operand.get_dtype())]
    return (
        sizes.statically_known_equals(layout.stride[axis], 1)
        and sizes.statically_known_geq(layout.stride[1 - axis], layout.size[axis])
        and all(
            sizes.statically_known_multiple_of(x, grain) for x in (layout.stride[1 - axis], layout.offset)
        )
    )


def _realize(operand: Any, axis: int | None) -> Any:
    operand = ir.ExternKernel.realize_input(operand)
    if axis is None:
        ir.as_storage_and_layout(operand, freeze=True)
    elif not _fits_tma(operand, axis):
        pitch = aligned_pitch(_expression(operand.get_size()[axis]), dtype_name(operand.get_dtype()))
        operand = ir.ExternKernel.require_exact_strides(operand, [pitch, 1] if axis else [1, pitch])
    return operand


def _is_sole_reader(index: int) -> bool:
    """A node that the epilogue computes may also stay in the graph, and read the operand afterwards."""
    launch = V.graph.current_node
    return nodes.consumers(nodes.without_views(nodes.arg(launch, 0)[index])) == [launch]


def _is_donated(operand: Any, layout: Any) -> bool:
    return isinstance(V.graph.graph_inputs_original.get(operand.get_name()), ir.DonatedBuffer) and list(
        operand.get_stride()
    ) == list(layout.stride)


@register_lowering(run, type_promotion_kind=None)
def _lower(
    operands: list[Any], text: str, target: str, band: int, reusable: Sequence[int], description: str
) -> list[Any]:
    launch = _launch(operands, text, target, band, description)
    operands = launch.operands
    fakes = V.graph.current_node.meta["val"]
    results = []
    for fake, index in zip(fakes, reusable):
        sizes, strides = _layout_of(fake)
        layout = ir.FixedLayout(fake.device, fake.dtype, sizes, strides)
        if index >= 0 and _is_donated(operands[index], layout) and _is_sole_reader(index):
            results.append(launch.overwrite(operands[index]))
        else:
            results.append(launch.allocate(layout))
    return results


@register_lowering(rerun, type_promotion_kind=None)
def _lower_rerun(operands: list[Any], text: str, target: str, band: int, previous: list[Any]) -> list[Any]:
    launch = _launch(operands, text, target, band, "")
    return [launch.overwrite(output) for output in previous]


def _launch(operands: list[Any], text: str, target: str, band: int, description: str) -> _Launch:
    program = Program.from_json(text)
    if target == "sm90":
        cache.request(program)
    return _Launch(
        list(map(_realize, operands, program.contiguous_axes())), program, target, band, description
    )


def _layout_of(fake: Tensor) -> tuple[list[Any], list[Any]]:
    def expressions(sizes: Sequence[Any]) -> list[Any]:
        return [size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size) for size in sizes]

    return expressions(fake.shape), expressions(fake.stride())
