"""The accumulate rule: whatever makes a weight's gradient adds it into `.grad`.

That is cuBLAS, one of our launches, a table's lookup, or the last of Inductor's pointwise steps.
"""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from coda_compile.ir.program import Program
from coda_compile.ir.sizes import ALIGNMENT, dtype_name
from coda_compile.ops.accumulation import add_into, add_launch, add_product, gradient_so_far
from coda_compile.ops.launch import run
from coda_compile.passes import cost
from coda_compile.passes.graph import gemms, nodes, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, shape, static
from coda_compile.torch_internals import inductor_config


class _Gradient(NamedTuple):
    """Output number `slot`, of `slots`."""

    sizes: list[int]
    dtype: torch.dtype
    slot: int
    slots: int

    def so_far(self, emit: Emitter, is_read: bool) -> Node:
        return emit(gradient_so_far, self.sizes, self.dtype, emit.device, self.slot, self.slots, is_read)


class _Rows(NamedTuple):
    """A run of a gradient's rows: the result of a GEMM, transposed or not, or of a launch."""

    node: Node
    turns: bool = False
    programs: tuple[Program, ...] = ()  # a launch's own, and the one that adds


def add_into_gradients(graph: Graph, context: Context) -> None:
    # A CUDA graph would replay its first choice of a buffer.
    if inductor_config.triton.cudagraphs or inductor_config.cpp_wrapper:
        return
    end = graph.output_node()
    outputs = list(arg(end, 0)) if tags.WEIGHTS in end.meta else []
    for slot, output in enumerate(outputs):
        is_weight = slot in end.meta[tags.WEIGHTS] and nodes.is_tensor(output)
        sizes = [static(size) or 0 for size in shape(output)] if is_weight else []
        if len(sizes) < 2 or not all(sizes) or outputs.count(output) > 1 or _is_copied(end, slot, sizes):
            continue
        dtype = torch.float32 if slot in context.float32_gradients else fake(output).dtype
        if context.cost.accumulates_in_place(math.prod(sizes) * dtype.itemsize, dtype == torch.float32):
            gradient = _Gradient(sizes, dtype, slot, len(outputs))
            if (nodes.is_plain(output) and _start_from(gradient, output, context)) or _add_last(
                gradient, output
            ):
                context.rewrote(arg(end, 0)[slot], "accumulate", "the gradient is added into .grad in place")


def _is_copied(end: Node, slot: int, sizes: list[int]) -> bool:
    """Inductor gives an output the strides that it first had, so it would add to a copy of `.grad`."""
    strides = end.meta.get("original_output_strides")
    return bool(strides) and not all(
        size == 1 or nodes.same(stride, math.prod(sizes[dim + 1 :]))
        for dim, (size, stride) in enumerate(zip(sizes, strides[slot]))  # type: ignore[index]
    )


def _start_from(gradient: _Gradient, total: Node, context: Context) -> bool:
    """`total` becomes the same plus the gradient so far, if that takes no pass of its own."""
    if len(total.users) != 1:
        return False
    if runs := _runs_of(total, gradient, context):
        _add_runs(gradient, total, runs)
        return True
    if gradient.dtype != fake(total).dtype:
        return False
    if gemms.is_plain_sum(total):  # of a tied weight
        return any(_join(gradient, total, *pair, context) for pair in (total.args, total.args[::-1]))  # type: ignore[call-arg, arg-type]
    # In a narrower type, each token would be rounded against the whole gradient so far.
    is_rounded_once = gradient.dtype == torch.float32 or tags.SUMMED_BY_ENTRY in total.meta
    if not _is_lookup_gradient(total) or not is_rounded_once:
        return False
    if nodes.constant_of(start := arg(total, 0)) != 0:
        return _start_from(gradient, start, context) or _add_last(gradient, start)
    total.update_arg(0, gradient.so_far(Emitter(total), is_read=True))
    return True


def _runs_of(node: Node, gradient: _Gradient, context: Context, turns: bool = False) -> list[_Rows]:
    """In order. Nothing else reads any of them."""
    is_wide = fake(node).element_size() > 4
    if len(node.users) != 1 or is_wide or not nodes.same(shape(node)[-1 - turns], gradient.sizes[-1]):
        return []
    if node.target is gemms.MM:
        return [_Rows(node, turns)]
    if _is_launched(node) and not turns:
        programs = _programs(arg(node, 0), gradient, context)
        return [_Rows(node, programs=programs)] if programs else []
    if is_op(node, aten.permute) and len(shape(node)) == 2:
        return _runs_of(arg(node, 0), gradient, context, turns ^ (arg(node, 1)[0] % 2 == 1))
    is_widened = nodes.is_float_cast(node) and nodes.is_widening(node)
    if is_widened or (is_op(node, *nodes.RESHAPES) and not turns and len(shape(arg(node, 0))) >= 2):
        return _runs_of(arg(node, 0), gradient, context, turns)
    if is_op(node, aten.cat) and arg(node, 1, "dim", 0) % len(shape(node)) == turns:
        parts = [_runs_of(x, gradient, context, turns) for x in arg(node, 0)]
        return sum(parts, []) if all(parts) else []  # noqa: RUF017
    return []


def _programs(launch: Node, gradient: _Gradient, context: Context) -> tuple[Program, ...]:
    """For a GEMM that stores one matrix. Both store the gradient's type."""
    program = Program.from_json(arg(launch, 1))
    is_aligned = gradient.sizes[-1] * gradient.dtype.itemsize % ALIGNMENT == 0
    is_plain = program.terms and not program.is_conditional and arg(launch, 4) == [-1]
    if not (is_plain and is_aligned and program.outputs[0].kind == "tile"):
        return ()
    output = dataclasses.replace(program.outputs[0], dtype=dtype_name(gradient.dtype))
    section, found = dataclasses.replace(program.sections[0], outputs=(output,)), []
    problem = cost.to_tile(program.problem(list(map(shape, arg(launch, 0)))))
    for own in (section, section.adding_to_result()):
        is_tiled = (own,) == program.sections  # and perhaps tuned
        if not (tiling := program.tiling if is_tiled else context.target.choose_tiling([own], problem)):
            return ()
        found.append(dataclasses.replace(program, sections=(own,), tiling=tiling))
    return tuple(found)


def _add_runs(gradient: _Gradient, total: Node, runs: list[_Rows]) -> None:
    """Each GEMM stays in its place, so its operands are freed no later."""
    emit = Emitter(min(arg(x.node, 0) if x.programs else x.node for x in runs), total).as_glue()
    whole, start = gradient.so_far(emit, is_read=False), 0
    matrix = emit.matrix(whole)
    for node, turns, programs in runs:
        emit, count = Emitter(arg(node, 0) if programs else node, node), static(shape(node)[turns]) or 0
        rows, start = emit.slice(matrix, 0, start, start + count) if len(runs) > 1 else matrix, start + count
        if programs:
            operands, _, target, band, _, description = arg(node, 0).args[:6]
            texts = (x.to_json() for x in programs)
            emit(add_launch, operands, *texts, target, band, description, rows, gradient.slot)
        else:
            sides = [emit.permute(arg(node, side), [1, 0]) for side in (1, 0)] if turns else node.args
            emit(add_product, rows, *sides, gradient.slot)
    replace(total, whole)


def _add_last(gradient: _Gradient, total: Node) -> bool:
    """In the kernel that Inductor makes for the last step anyway."""
    last = nodes.strip(total, lambda x: is_op(x, *nodes.RESHAPES) and len(x.users) == 1)
    # Siblings' wgrads are computed transposed, and then copied.
    is_turned = is_op(last, aten.permute) and _is_launched(arg(last, 0)) and not nodes.is_plain(last)
    is_copied = is_turned or ((nodes.is_pointwise(last) or is_op(last, aten.cat)) and nodes.is_plain(total))
    if len(last.users) != 1 or not is_copied or fake(last).dtype not in nodes.FLOATS:
        return False
    (user,), emit = total.users, Emitter.after(total).as_glue()
    whole = gradient.so_far(emit, is_read=True)
    emit(add_into, whole, total)
    user.replace_input_with(total, whole)
    return True


def _join(gradient: _Gradient, total: Node, lookup: Node, other: Node, context: Context) -> bool:
    """`other + index_put(0, ...) = index_put(other, ...)`, in float32."""
    is_wide = all(nodes.is_tensor(x) and fake(x).dtype == torch.float32 for x in (lookup, other))
    if not (is_wide and _is_lookup_gradient(lookup) and nodes.constant_of(arg(lookup, 0)) == 0):
        return False
    place = total.args.index(other)
    if not nodes.same_shape(shape(other), shape(lookup)) or not _start_from(gradient, other, context):
        return False
    replace(total, Emitter(total, lookup)(lookup.target, total.args[place], *lookup.args[1:]))
    return True


def _is_launched(node: Node) -> bool:
    return nodes.is_getitem(node) and arg(node, 0).target is run


def _is_lookup_gradient(node: Node) -> bool:
    is_added = is_op(node, aten.index_put, aten._unsafe_index_put) and arg(node, 3, "accumulate", False)
    return is_added or is_op(node, aten._unsafe_masked_index_put_accumulate)
