"""One GEMM and its epilogue, planned by the fusion pass and run without `torch.compile`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx

from coda_compile.ir.program import Program
from coda_compile.kernels.target import TARGETS
from coda_compile.kernels.tensors import allocate_outputs
from coda_compile.ops import launch
from coda_compile.options import Options
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.nodes import arg
from coda_compile.passes.pipeline import passes_for
from coda_compile.passes.stages import Stage
from coda_compile.report.report import Report
from coda_compile.torch_internals import select_decomp_table, view_to_reshape


class Fused:
    """A function of tensors with the sizes that it was planned for."""

    def __init__(self, graph: GraphModule, report: Report) -> None:
        launches = graph.graph.find_nodes(op="call_function", target=launch.run)
        if len(launches) != 1:
            raise ValueError(f"the function needs {len(launches)} launches instead of one:\n{report}")
        self._graph, self._launch, self.report = graph, launches[0], report
        self.program = Program.from_json(self._launch.args[1])

    def __call__(self, *args: Tensor) -> Any:
        return self._graph(*args)

    def operands(self, *args: Tensor) -> list[Tensor]:
        """What the kernel is given for these arguments."""
        interpreter = Interpreter(self._graph, garbage_collect_values=False)
        skipped: dict[Node, Any] = {node: None for node in self._graph.graph.nodes if not node < self._launch}
        interpreter.run(*args, initial_env=skipped)
        return [interpreter.env[node] for node in self._launch.args[0]]

    def bind(self, *args: Tensor) -> Callable[[], None]:
        """The launch alone, on outputs that are allocated once."""
        operands = self.operands(*args)
        outputs = allocate_outputs(self.program, operands)
        return functools.partial(
            TARGETS[arg(self._launch, 2)].launcher(self.program, arg(self._launch, 3)), *operands, *outputs
        )


def fuse(function: Callable[..., Any], *examples: Tensor) -> Fused:
    """Our kernel runs it on a GPU, and the interpreter elsewhere."""
    with torch.no_grad():
        graph = make_fx(function, select_decomp_table(), tracing_mode="fake")(*examples)
    view_to_reshape(graph)
    target = "sm90" if examples[0].is_cuda else "reference-float32"
    context = Context(Options(target, min_rows=0), TARGETS[target], is_watched=True)
    for step in passes_for(Stage.FUSION, graph.graph, context):
        step.apply(graph.graph, context)
    graph.recompile()
    report = Report()
    for entry in context.entries:
        report.add(entry)
    return Fused(graph, report)
