"""Compiling Dynamo's graph: whole, or each kind of repeated piece once, with autograd between the pieces."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from coda_compile.kernels.target import TARGETS
from coda_compile.options import Options
from coda_compile.passes import hooks
from coda_compile.passes.cost import CostModel
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.graph.names import is_named, place_of
from coda_compile.passes.repeats import cuts, pieces
from coda_compile.passes.repeats.pieces import Piece
from coda_compile.passes.rules import hub_layers
from coda_compile.passes.rules.four_bit.calls import open_linears
from coda_compile.passes.rules.four_bit.inputs import with_inner_tensors
from coda_compile.passes.stages import Stage
from coda_compile.report import failures, journal, progress
from coda_compile.report.entries import Rewrite
from coda_compile.report.report import Report
from coda_compile.torch_internals import TracingContext, inductor_config, tracing


@dataclasses.dataclass
class Part:
    """What Inductor compiles at once. It serves each of the `pieces`, or with none, it is the whole graph."""

    module: GraphModule
    inputs: Sequence[Any]
    settings: dict[str, Any]
    pieces: Sequence[Piece] = ()


def with_weights_opened(
    graph: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    settings: Mapping[str, Any],
    compile: Callable[[GraphModule, Sequence[Any]], Any],
    report: Report | None = None,
) -> Any:
    """Makes 4-bit layers plain ones first, since they would keep the padding and the graph whole."""
    context, opened = Context(options, TARGETS[options.target]), None
    hub_layers.report_layers(graph.graph, context)  # whose tags the padding rule would lose
    try:
        if context.enabled("4bit"):
            with inductor_config.patch(dict(settings)):
                open_linears(graph.graph, context)
            opened = with_inner_tensors(graph)
    except Exception as error:
        if options.strict:
            raise
        failures.give_up(error, "the 4bit rule", "forward", report)
    journal.publish(context.entries, report)
    if not opened:
        return compile(graph, inputs)
    module, flatten = opened
    compiled = compile(module, flatten(inputs))
    return lambda *given: compiled(*flatten(given))


def compile_each(
    graph: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    settings: Mapping[str, Any],
    compile: Callable[[Part], Any],
    report: Report | None = None,
    cuts_every_block: bool = False,
) -> Any:
    def with_hooks(**more: Any) -> dict[str, Any]:
        return {**settings, **hooks.hooks(options, TARGETS[options.target], settings, report, **more)}

    def label(node: Node) -> Any:
        return [is_named(node, pattern) for pattern in options.keep_bfloat16]

    with inductor_config.patch(dict(settings)):
        if "repeats" in options.disable or not cuts.may_cut(graph.graph):
            kinds = None
        else:
            # What is known of a mask or a pattern takes the whole graph.
            with_hooks()[Stage.DYNAMO.value](graph.graph)
            graph.recompile()
            cost = CostModel(TARGETS[options.target], 0 if cuts_every_block else options.min_rows)
            kinds = pieces.split(graph, label, cost)
    if not kinds:
        return compile(
            Part(graph, inputs, with_hooks() | ({} if kinds is None else {Stage.DYNAMO.value: None}))
        )
    given, compiled = dict(zip(graph.graph.find_nodes(op="placeholder"), inputs)), dict[Piece, Any]()
    for number, alike in enumerate(kinds, 1):
        piece, patches = alike[0], with_hooks(boundary=alike[0].boundary) | {Stage.DYNAMO.value: None}
        examples = [given[x] if x in given else _stand_in(example(x)) for x in piece.inputs]
        # A backward graph is compiled later, and then reads from this context which buffers it may overwrite.
        with tracing(copy.copy(TracingContext.get())), progress.showing(f"part {number} of {len(kinds)}"):
            compiled |= dict.fromkeys(alike, compile(Part(piece.as_module(), examples, patches, alike)))
        if len(alike) > 1 and not cuts_every_block:
            detail = f"{len(alike)} blocks share one compiled graph"
            journal.publish([Rewrite("forward", *place_of(piece.calls[-1]), "repeats", detail)], report)
    return _chained(graph, compiled)


def _stand_in(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    with TracingContext.get().fake_mode:  # type: ignore[union-attr]
        return torch.empty(
            value.shape, dtype=value.dtype, device=value.device, requires_grad=value.requires_grad
        )


def _chained(graph: GraphModule, compiled: Mapping[Piece, Callable[..., Any]]) -> Callable[..., Any]:
    """Values are kept by number, so that no node, and no example of one, stays alive."""
    order = sorted(compiled, key=lambda piece: piece.calls[0])
    made = [*graph.graph.find_nodes(op="placeholder"), *(x for piece in order for x in piece.outputs)]
    numbers, results = (
        {node: number for number, node in enumerate(made)},
        nodes.arg(graph.graph.output_node(), 0),
    )
    last_reader = {x: piece for piece in order for x in piece.inputs}
    steps = []
    for piece in order:
        passed = [(place, example(x).requires_grad) for place, x in enumerate(piece.inputs) if _crosses(x)]
        freed = [numbers[x] for x in piece.inputs if last_reader[x] is piece and x not in results]
        steps.append((compiled[piece], [numbers[x] for x in piece.inputs], passed, freed))
    returned = [numbers[x] for x in results]

    def run(*inputs: Any) -> tuple[Any, ...]:
        values = list(inputs)
        for function, read, passed, freed in steps:
            arguments = [values[number] for number in read]
            for place, takes_gradient in passed:
                if arguments[place].requires_grad and not takes_gradient and torch.is_grad_enabled():
                    raise RuntimeError(
                        'coda would lose a gradient between two blocks; add "repeats" to coda.disable'
                    )
                arguments[place] = arguments[place].contiguous()
            for number in freed:
                values[number] = None
            values += function(*arguments)
        return tuple(values[number] for number in returned)

    return run


def _crosses(node: Node) -> bool:
    return node.op != "placeholder" and isinstance(example(node), torch.Tensor)
