"""Faults of torch that our graphs would meet, and a repair for each."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from coda_compile.torch_internals import (
    FusedSchedulerNode,
    InliningInstructionTranslator,
    InstructionTranslatorBase,
    PyCodegen,
    SchedulerNode,
    TracingContext,
    autograd_cache,
    clone_preserve_strides,
    create_call_function,
    create_swap,
    current_shape_env,
    dynamo_variables,
    functorch_config,
    graph_compile,
    ir,
    is_compiled_function,
    keeps_graph,
)


@functools.cache
def mend_nested_graph_breaks() -> None:
    """torch 2.11 resumes a nested closure with the globals of the outermost frame, and not with its own.

    Nor can it resume in a comprehension, and no version can where a module's backward hooks are set up.
    """
    may_resume = InliningInstructionTranslator.should_compile_partial_graph

    def should_resume(self: Any) -> bool:
        is_fragile = ".0" in self.f_code.co_varnames or self.f_globals is vars(torch.utils.hooks)
        return not is_fragile and may_resume(self)

    InliningInstructionTranslator.should_compile_partial_graph = should_resume  # type: ignore[method-assign]
    create, make = InstructionTranslatorBase.create_resume, PyCodegen.make_function_with_closure
    namespaces: weakref.WeakKeyDictionary[types.CodeType, dict[str, Any]] = weakref.WeakKeyDictionary()

    def create_resume(self: Any, *args: Any, **kwargs: Any) -> Any:
        created = create(self, *args, **kwargs)
        if self.parent:
            namespaces[created[0]] = self.f_globals
        return created

    def make_function(self: Any, name: str, code: types.CodeType) -> None:
        if code not in namespaces:
            return make(self, name, code)
        with_cells = functools.partial(types.FunctionType, code, namespaces[code], name, None)
        self.extend_output(
            [self.create_load_global(self.tx.output.install_global("__resume", with_cells), add=True)]
        )
        self.extend_output([*create_swap(2), *create_call_function(1, True)])
        self.clear_tos()

    InstructionTranslatorBase.create_resume = create_resume  # type: ignore[method-assign]
    PyCodegen.make_function_with_closure = make_function  # type: ignore[assignment, method-assign]


@functools.cache
def mend_loop_reordering() -> None:
    """torch 2.11 fails an assertion where it reorders the loops of a `_foreach` call with fused readers."""
    reorder = FusedSchedulerNode.reorder_loops_by_dep_pair

    def reorder_if_flat(self: Any, *dependencies: Any) -> bool:
        return all(isinstance(x, SchedulerNode) for x in self.snodes) and reorder(self, *dependencies)

    FusedSchedulerNode.reorder_loops_by_dep_pair = reorder_if_flat  # type: ignore[assignment, method-assign]


@functools.cache
def mend_reshapes() -> None:
    """torch 2.11 reshapes a buffer with padded rows, may then drop the padding, and so misreads it."""
    create = ir.View.create

    def create_frozen(*given: Any) -> Any:
        view = create(*given)
        if isinstance(view, ir.ReinterpretView):
            view.data.freeze_layout()
        return view

    ir.View.create = staticmethod(create_frozen)  # type: ignore[assignment, method-assign]


@functools.cache
def mend_donation(shared_results: Callable[[Graph], set[int]]) -> None:
    """torch lets a backward graph overwrite a saved tensor whose memory another saved tensor shares."""
    collect = graph_compile.collect_bw_donated_buffer_idxs

    def collect_unshared(forward: GraphModule, backward: GraphModule, metadata: Any) -> list[int]:
        places = range(len(forward.graph.output_node().args[0]))  # type: ignore[arg-type]
        saved, shared = places[metadata.tensors_saved_for_backwards_slice], shared_results(forward.graph)
        donated = collect(forward, backward, metadata)
        return [x for x in donated if saved[x - metadata.num_symints_saved_for_bw] not in shared]

    graph_compile.collect_bw_donated_buffer_idxs = collect_unshared  # type: ignore[assignment]


@functools.cache
def mend_autograd_cache(writes_to_shared_input: Callable[[Graph], bool]) -> None:
    """Its key omits which inputs share memory, so a cached graph would miss a write to one of them."""
    check = autograd_cache.check_cacheable

    def check_unshared(gm: GraphModule) -> None:
        check(gm)
        if writes_to_shared_input(gm.graph):
            raise autograd_cache.BypassAOTAutogradCache("it writes to an input whose memory another shares")

    autograd_cache.check_cacheable = check_unshared


@contextlib.contextmanager
def not_exporting() -> Iterator[None]:
    """torch 2.11 tells traced code that it is being exported, and libraries then avoid their kernels."""
    answers, question = dynamo_variables.torch.tracing_state_functions(), torch.compiler.is_exporting
    previous, answers[question] = answers[question], question()
    try:
        yield
    finally:
        answers[question] = previous


def report_symbolic_strides(compiled: Any) -> None:
    """torch 2.11 tells the backward graph a saved tensor's strides as the numbers of the first call."""
    context, sizes = TracingContext.try_get(), current_shape_env()
    if context and context.output_strides and sizes and getattr(compiled, "output_strides", None):
        context.output_strides[:] = [
            x and tuple(map(sizes.deserialize_symexpr, x)) for x in compiled.output_strides
        ]


def allowing_retain_graph(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """A backward graph may overwrite what was saved for it, so torch refuses to run it twice."""

    def call(*inputs: Any) -> Any:
        outputs = compiled(*inputs)
        for output in filter(torch.is_tensor, outputs):
            if is_compiled_function(node := (output if output._base is None else output._base).grad_fn):
                _copy_when_retained(node._forward_cls)
        return outputs

    return call


def _copy_when_retained(function: Any) -> None:
    run, metadata = function._backward_impl, function.metadata
    if run.__module__ == __name__:
        return

    def run_on_copies(ctx: Any, arguments: list[Any]) -> Any:
        if not (metadata.bw_donated_idxs and keeps_graph()):
            return run(ctx, arguments)
        for place in metadata.bw_donated_idxs:
            arguments[place] = clone_preserve_strides(arguments[place])
        with functorch_config.patch(donated_buffer=False):
            return run(ctx, arguments)

    function._backward_impl = staticmethod(run_on_copies)
