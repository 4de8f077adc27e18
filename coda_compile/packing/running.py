"""A call of a graph that may run on packed rows: survey the batch, lay it out, and pick the graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.fx import GraphModule

from coda_compile.kernels.target import TARGETS
from coda_compile.ops import flash_builds
from coda_compile.ops.documents import Documents
from coda_compile.options import Options
from coda_compile.packing import deferred, layout
from coda_compile.packing.deferred import completed, state_of
from coda_compile.packing.layout import Layout
from coda_compile.packing.rerun import Call, LiveRows, generator_of
from coda_compile.packing.variants import Variants
from coda_compile.passes import hooks
from coda_compile.passes.graph import tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.padding import planning
from coda_compile.passes.padding.planning import Plan
from coda_compile.report import failures, journal
from coda_compile.report.entries import Declined
from coda_compile.report.report import Report
from coda_compile.torch_internals import (
    InductorError,
    as_dynamos_graph,
    compile_fx,
    inductor_config,
    saved_tensor_hooks,
    version_of,
)

_NO_DOCUMENTS = (
    "in this batch, the rows that are read do not form documents with one window, so all are computed"
)


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    settings: Mapping[str, Any],
    compile: Callable[[GraphModule, Sequence[Any], Options], Callable[..., Any]],
    report: Report | None = None,
) -> Callable[..., Any]:
    """`compile` makes a function of one graph. With a report, nothing is built."""
    permit, context = deferred.permit(), Context(options, TARGETS[options.target])
    gives = bool(permit and permit.gives and torch.is_grad_enabled())
    try:
        with inductor_config.patch(dict(settings)):
            plan = planning.plan(graph, context, permit is not None, gives)
    except Exception as error:
        if options.strict:
            raise
        failures.give_up(error, "the padding rule", "forward", report)
        plan = None
    journal.publish(context.entries, report)
    if plan:
        # Packing has already dropped the rows that a GEMM would skip.
        own = options.without(["skip"] if plan.drops_rows else [])
        as_dynamos_graph(plan.packed, graph, graph.graph.find_nodes(op="placeholder"))
        plan.packed.meta |= {tags.FOLLOWS_A_WAIT: True} if plan.survey else {}
        packed = Variants(plan.packed, lambda module, given: compile(module, given, own))
        whole = Variants(graph, lambda module, given: compile(module, given, options))
        return _Runner(plan, packed, whole, options, report).run
    compiled = compile(graph, inputs, options)
    return (lambda *given: compiled(*map(completed, given))) if permit else compiled


def _by_inductor(graph: GraphModule, inputs: Sequence[Any]) -> Any:
    return compile_fx(graph, inputs, config_patches=hooks.without_ours({}))


class _Runner:
    def __init__(
        self, plan: Plan, packed: Variants, whole: Variants, options: Options, report: Report | None
    ) -> None:
        self._plan, self._packed, self._whole = plan, packed, whole
        self._options, self._report = options, report
        # Inductor never stores the dense mask.
        is_built = plan.survey and (plan.has_large_masks or (plan.device.type == "cuda" and report is None))
        self._survey: Any = Variants(plan.survey, _by_inductor) if is_built else plan.survey  # type: ignore[arg-type]
        self._takes_deferred = deferred.permit() is not None
        self._has_packed = self._is_given_up = False
        self._last: Any = None  # the layout of a survey that reads only sizes

    def run(self, *inputs: Any) -> Any:
        plan, permit = self._plan, deferred.permit()
        if self._takes_deferred:
            inputs = tuple(map(deferred.plain, inputs))
            for place, value in enumerate(inputs):
                if (state := state_of(value)) and (place not in plan.given or state.slices):
                    completed(value)
        may_defer = permit and not permit.habit.reads_all and not saved_tensor_hooks(False)
        if self._is_given_up or self._may_be_captured() or (plan.returned and plan.masks and not may_defer):
            return self._run_whole(inputs)
        try:
            found = self._lay_out(inputs)
        except InductorError as error:
            return self._give_up(error, inputs)
        if not found and any(map(state_of, inputs)):
            return self.run(*map(completed, inputs))
        if not found:
            journal.publish([Declined("forward", "", "the whole graph", _NO_DOCUMENTS)], self._report)
            # Batches are likely to stay of this kind, and each survey costs a wait.
            self._is_given_up = not self._has_packed
            return self._run_whole(inputs)
        return self._run_packed(inputs, *found)

    def _may_be_captured(self) -> bool:
        """A CUDA graph allows no wait for the host, and is warmed up on a side stream."""
        device, cuda = self._plan.device, torch.cuda
        return device.type == "cuda" and cuda.current_stream(device) != cuda.default_stream(device)

    def _run_whole(self, inputs: Sequence[Any]) -> Any:
        return self._whole(*map(completed, inputs))

    def _give_up(self, error: Exception, inputs: Sequence[Any]) -> Any:
        if self._options.strict:
            raise error
        failures.give_up(error, "compiling for packed rows", "forward", self._report)
        self._is_given_up = True
        return self._run_whole(inputs)

    def _lay_out(self, inputs: Sequence[Any]) -> tuple[Layout, dict[str, Any]] | None:
        plan, asked = self._plan, [inputs[place] for place in self._plan.surveyed]
        layouts = {state.gaps.layout for place in plan.given if (state := state_of(inputs[place]))}
        if len(layouts) > 1:
            return None
        tensors = [x for x in asked if isinstance(x, Tensor)]
        key = self, *((id(x), version_of(x)) if isinstance(x, Tensor) else x for x in asked)
        own = layouts.pop() if layouts else None if tensors or plan.drops_rows else self._last
        if own and key in own.known:
            return own, own.known[key][0]
        own = own if plan.drops_rows else None
        if self._survey:
            with torch.no_grad():
                (answers,) = self._survey(*asked)
            sizes, answers = answers.shape[1:], answers.flatten(1).cpu().numpy()
        else:
            sizes = inputs[plan.given[0]].shape[:2]
            answers = numpy.zeros((0, sizes.numel()), int)
        sights = answers[: 4 * plan.masks].reshape(plan.masks, 4, sizes.numel())
        is_read = answers[-1] != 0 if len(answers) % 4 else None
        own = own or self._new_layout(sizes, sights, is_read)
        found = len(own.live) and layout.further_inputs(
            own, sights, is_read, self._options.min_rows, plan.extras
        )
        if not found:
            return None
        found = layout.to_device({name: found[name] for name in plan.extras}, plan.device)
        own.known[key] = found, tensors  # which keep their ids meanwhile
        self._last = None if tensors else own
        return own, found

    def _new_layout(self, sizes: Any, sights: numpy.ndarray, is_read: Any) -> Layout:
        plan, live = self._plan, numpy.arange(sizes.numel())
        if plan.masks and plan.drops_rows:
            live = numpy.flatnonzero(sights[:, 3].any(0) | (False if is_read is None else is_read))
        count = layout.row_count(len(live), self._options.min_rows) if plan.drops_rows else len(live)
        return Layout(sizes[0], sizes[1], live, count, plan.device)

    def _run_packed(self, inputs: Sequence[Any], own: Layout, found: dict[str, Any]) -> Any:
        plan, given = self._plan, [*inputs, *map(found.__getitem__, self._plan.extras)]
        for place in plan.given:
            given[place] = _packed(inputs[place], own)
        if not self._has_packed:
            journal.publish(plan.entries, self._report)
            self._has_packed = True
            for mask, operands, settings in plan.calls if self._report is None else ():
                documents = Documents.read(found[f"table_{mask}"], found[f"header_{mask}"])
                flash_builds.start(operands, settings._replace(documents=documents))
        try:
            compiled = self._packed.compiled_for(given)
        except Exception as error:
            return self._give_up(error, inputs)
        if not plan.returned:
            return compiled(*given)
        call = Call(compiled, given, generator_of(plan.device).get_state(), self._whole)
        outputs = compiled(*given)
        packed = {place: outputs[place] for place in plan.returned}
        if (permit := deferred.permit()) and (plan.masks or any(map(state_of, inputs))):
            whole = deferred.defer(packed, own, call, inputs, permit.habit)
        else:
            whole = {
                place: x[0, : len(own.live)].view(own.batch, own.length, -1) for place, x in packed.items()
            }
        return tuple(whole.get(place, x) for place, x in enumerate(outputs))


def _packed(value: Tensor, own: Layout) -> Tensor:
    if own.is_whole and own.count == len(own.live):
        return value.contiguous().view(1, own.count, -1)
    return LiveRows.apply(value, own)
