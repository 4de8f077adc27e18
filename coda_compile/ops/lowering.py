"""Lowers a launch to a direct call from Inductor's wrapper, on buffers that Inductor allocates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from coda_compile.ir.program import Program
from coda_compile.ir.sizes import ALIGNMENT, ITEM_BYTES, aligned_strides, dtype_name, other_axis
from coda_compile.kernels.target import TARGETS
from coda_compile.ops.accumulation import add_launch, with_rows
from coda_compile.ops.launch import rerun, run
from coda_compile.ops.sequencing import donated_buffers
from coda_compile.torch_internals import V, ir, register_lowering

_IMPORTS = (
    "from coda_compile.report.journal import replay as coda_replay",
    "from coda_compile.ops.loading import load as coda_load",
    "from coda_compile.ops.accumulation import is_held as coda_is_held",
)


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
    def __init__(self, operands: list[Any], text: str, target: str, band: int, description: str) -> None:
        super().__init__(None, ir.NoneLayout(device=operands[0].get_device()), self.unwrap_storage(operands))
        self.operands, self.text, self.target, self.band = operands, text, target, band
        self.description = description
        self.adding: tuple[str, int] | None = None  # what runs instead if this slot has a gradient so far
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

    def split_last(self, joined: Sequence[int]) -> None:
        """The kernel gets equal runs of the last result's columns as these outputs."""
        whole = self.results.pop()
        (rows, width), layout = whole.get_size(), whole.get_layout()
        for index in sorted(joined):
            own = width // len(joined)
            part = ir.FixedLayout(
                layout.device, layout.dtype, [rows, own], layout.stride, own * joined.index(index)
            )
            self.results.insert(index, ir.ReinterpretView(data=whole, layout=part))

    def get_outputs(self) -> list[Any]:
        return [self, *self.written]

    def should_allocate(self) -> bool:
        return False

    def _call(self, wrapper: Any, text: str, operands: Sequence[Any]) -> str:
        def launcher(target: str) -> str:
            name = f"{Program.from_json(text).name}_{self.band}{'_plain' * (target != self.target)}"
            loaded = f"coda_load({text!r}, {target!r}, {self.band}, {str(self.get_device())!r})"
            # From torch 2.16, a wrapper whose text never names `async_compile` waits for no future.
            _define(wrapper, f"{name} = {loaded}  # async_compile waits for it")
            return name

        callee = launcher(self.target)
        # No guard can keep a count that depends on data from being 0 or 1, which no kernel takes.
        if counts := {size for x in self.operands for size in x.get_size() if free_unbacked_symbols(size)}:
            are_enough = " and ".join(sorted(f"{wrapper.codegen_sizevar(size)} >= 2" for size in counts))
            callee = f"({callee} if {are_enough} else {launcher('reference')})"
        return f"{callee}({', '.join(x.codegen_reference() for x in (*operands, *self.results))})"

    def codegen(self, wrapper: Any) -> None:
        for line in _IMPORTS:
            _define(wrapper, line)
        call = self._call(wrapper, self.text, self.inputs)
        if self.adding:
            text, slot = self.adding
            adding = self._call(wrapper, text, with_rows(self.inputs, text, *self.results))
            call = f"{adding} if coda_is_held({slot}) else {call}"
        if self.description:
            _define(wrapper, f"coda_replay({self.description!r})")
        # Inductor allocates no result that nothing reads, but the kernel still writes it.
        unread = [x for x in self.written if isinstance(x, _Output) and x.name in V.graph.removed_buffers]
        for output in unread:
            wrapper.writeline(wrapper.make_buffer_allocation(output))
        wrapper.writeline(call)
        for output in unread:
            wrapper.writeline(wrapper.make_buffer_free(output))


def _define(wrapper: Any, line: str) -> None:
    if line not in (defined := vars(wrapper).setdefault("coda_definitions", set())):
        defined.add(line)
        wrapper.header.writeline(line)


def _expression(size: Any) -> Any:
    return int(size) if isinstance(size, (int, sympy.Integer)) else size


def _is_aligned(operand: Any, axis: int) -> bool:
    if not ir.is_storage_and_layout(operand) or isinstance(operand.get_layout(), ir.FlexibleLayout):
        return False
    layout, sizes = operand.get_layout(), V.graph.sizevars
    grain = ALIGNMENT // ITEM_BYTES[dtype_name(operand.get_dtype())]
    pitch = layout.stride[other_axis(axis, len(layout.size))]
    return (
        sizes.statically_known_equals(layout.stride[axis], 1)
        # FP8 is always our own. Inductor cannot tell that a dynamic size, rounded up, is no less than itself.
        and (operand.get_dtype() == torch.uint8 or sizes.statically_known_geq(pitch, layout.size[axis]))
        and all(
            sizes.statically_known_multiple_of(x, grain) for x in (*layout.stride[:-2], pitch, layout.offset)
        )
    )


def _realize(operand: Any, axis: int | None) -> Any:
    operand = ir.ExternKernel.realize_input(operand)
    if axis is None:
        ir.as_storage_and_layout(operand, freeze=True)
    elif not _is_aligned(operand, axis):
        sizes = list(map(_expression, operand.get_size()))
        strides = aligned_strides(sizes, axis, dtype_name(operand.get_dtype()))
        operand = ir.ExternKernel.require_exact_strides(operand, list(strides))
    return operand


def _is_donated(operand: Any, layout: Any) -> bool:
    name = operand.get_name()
    is_free = name in donated_buffers() or isinstance(
        V.graph.graph_inputs_original.get(name), ir.DonatedBuffer
    )
    return is_free and list(operand.get_stride()) == list(layout.stride)


@register_lowering(run, type_promotion_kind=None)
def _lower(
    operands: list[Any],
    text: str,
    target: str,
    band: int,
    reusable: Sequence[int],
    description: str,
    joined: Sequence[int] = (),
) -> list[Any]:
    launch = _launch(operands, text, target, band, description)
    operands = launch.operands
    fakes = V.graph.current_node.meta["val"]
    results, spare = [], [index for output, index in enumerate(reusable) if output not in joined]
    for fake, index in zip(fakes, [*spare, -1]):
        sizes, strides = _layout_of(fake)
        layout = ir.FixedLayout(fake.device, fake.dtype, sizes, strides)
        if index >= 0 and _is_donated(operands[index], layout):
            results.append(launch.overwrite(operands[index]))
        else:
            results.append(launch.allocate(layout))
    if joined:
        launch.split_last(joined)
    return results


@register_lowering(rerun, type_promotion_kind=None)
def _lower_rerun(operands: list[Any], text: str, target: str, band: int, previous: list[Any]) -> list[Any]:
    launch = _launch(operands, text, target, band, "")
    return [launch.overwrite(output) for output in previous]


@register_lowering(add_launch, type_promotion_kind=None)
def _lower_adding(
    operands: list[Any],
    text: str,
    adding: str,
    target: str,
    band: int,
    description: str,
    rows: Any,
    slot: int,
) -> None:
    TARGETS[target].launcher(Program.from_json(adding), band)
    rows = ir.ExternKernel.realize_input(rows)
    launch = _launch(operands, text, target, band, description)
    launch.adding = adding, slot
    launch.overwrite(rows)


def _launch(operands: list[Any], text: str, target: str, band: int, description: str) -> _Launch:
    program = Program.from_json(text)
    TARGETS[target].launcher(program, band)  # the build then runs while Inductor works
    realized = [_realize(operand, x.contiguous_axis) for operand, x in zip(operands, program.operands)]
    return _Launch(realized, text, target, band, description)


def _layout_of(fake: Tensor) -> tuple[list[Any], list[Any]]:
    def expressions(sizes: Sequence[Any]) -> list[Any]:
        return [size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size) for size in sizes]

    return expressions(fake.shape), expressions(fake.stride())
