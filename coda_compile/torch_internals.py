"""What we import from torch's private modules, so that a new torch release is mostly met in one place.

Private attributes of nodes, operators and symbolic sizes, such as `_erased`, are read where they are needed.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DisableTorchFunctionSubclass as plain_tensors
from torch._C import _current_autograd_node as current_autograd_node
from torch._C import _get_sm_carveout_experimental as sm_carveout
from torch._C import _set_grad_enabled as set_grad_enabled
from torch._C import _swap_tensor_impl as swap_contents
from torch._C._autograd import _get_current_graph_task_keep_graph as keeps_graph
from torch._C._autograd import _top_saved_tensors_default_hooks as saved_tensor_hooks
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo import error_on_graph_break, maybe_mark_dynamic
from torch._dynamo import variables as dynamo_variables
from torch._dynamo.bytecode_transformation import create_call_function, create_swap
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.eval_frame import OptimizedModule, innermost_backend
from torch._dynamo.exc import UncapturedHigherOrderOpError, Unsupported, UserError
from torch._dynamo.exc import unimplemented as graph_break
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import GraphCompileReason
from torch._dynamo.source import AttrSource, ConstantSource, LocalSource
from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslatorBase
from torch._dynamo.utils import (
    _disable_saved_tensors_hooks_during_tracing,
    graph_break_reasons,
    preserve_rng_state,
)
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd import autograd_cache, graph_compile
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, PlainAOTOutput
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._inductor import config as inductor_config
from torch._inductor import custom_graph_pass, inductor_prims, ir, list_mode_options
from torch._inductor.async_compile import get_compile_threads
from torch._inductor.codecache import LambdaFuture
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.compile_fx import compile_fx, compile_fx_inner, fake_tensor_prop
from torch._inductor.cudagraph_trees import reset_cudagraph_trees
from torch._inductor.custom_graph_pass import CustomGraphPass, CustomPartitionerFn
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.exc import InductorError
from torch._inductor.fx_passes.joint_graph import joint_graph_passes
from torch._inductor.fx_passes.post_grad import remove_noop_ops, view_to_reshape
from torch._inductor.lowering import fallback_handler, lowerings, make_fallback, register_lowering
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._inductor.runtime.cache_dir_utils import cache_dir as inductor_cache_dir
from torch._inductor.scheduler import FusedSchedulerNode, SchedulerNode
from torch._inductor.utils import clone_preserve_strides, get_donated_idxs
from torch._inductor.virtualized import V, ops
from torch._logging import trace_structured
from torch._logging._internal import trace_log
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node, traceback
from torch.fx.experimental.symbolic_shapes import (
    ConstraintViolationError,
    ShapeEnv,
    StrictMinMaxConstraint,
    free_symbols,
)
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends
from torch.nn.attention import _sdpa_kernel as set_attention_kernels
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as real_tensors
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

# Newer versions of torch tell passes of this class whether the graph is for inference.
InferenceAwarePass: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", CustomGraphPass)
# Newer versions also take a budget from an annotation of a region, before any other.
_REGION_BUDGET = getattr(traceback, "MEMORY_BUDGET_ANNOTATION_KEY", None)
autocast_calls = torch.amp._enter_autocast, torch.amp._exit_autocast
GRAPH_BREAKS = (Unsupported, UserError, UncapturedHigherOrderOpError)
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def fsdp_unit(module: torch.nn.Module) -> Any:
    """The modules that FSDP2 shards along with this one, and their precision policy. Otherwise None."""
    state = module._get_fsdp_state() if hasattr(type(module), "_get_fsdp_state") else None  # type: ignore[operator]
    return state and (state._modules, state._mp_policy)


def has_only_fsdp_hooks(module: torch.nn.Module) -> bool:
    return sum(len(getattr(module, hooks)) for hooks in MODULE_HOOKS) == 2


@contextlib.contextmanager
def without_output_cast(module: Any) -> Iterator[None]:
    state = module._get_fsdp_state()
    policy, state._mp_policy = state._mp_policy, dataclasses.replace(state._mp_policy, output_dtype=None)
    try:
        yield
    finally:
        state._mp_policy = policy


def guard_identity(source: Any) -> None:
    install_guard(source.make_guard(GuardBuilder.ID_MATCH))


def written_while_tracing(tx: Any) -> set[int]:
    """The ids of the objects that traced code has changed so far. Dynamo really does that after the graph."""
    effects, root = tx.output.side_effects, tx.output.root_tx
    written = {key for key, x in effects.id_to_variable.items() if effects.is_modified(x)}
    return written | ({id(root.f_globals)} if root.symbolic_globals else set())


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Within an operator, where the dispatcher has turned it off."""
    excluded, keys = torch._C._dispatch_tls_local_exclude_set(), torch._C.DispatchKey
    for key in (keys.AutogradFunctionality, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded):
        yield


def note_graph_break(error: Exception) -> None:
    """As Dynamo does for a break that it is allowed to make."""
    graph_break_reasons.append(GraphCompileReason(str(error), getattr(error, "real_stack", None) or []))


# In the `meta` of a pointwise node: what `emulate_precision_casts` sets.
ROUNDS_AS_IN_EAGER = "low_precision_pointwise_barrier"
# In the `meta` of a checkpointed block's module: the user's `context_fn`.
CHECKPOINT_CONTEXTS = "_checkpoint_context_fn"


def is_checkpointed_block(graph: Graph) -> bool:
    """Dynamo gives the module of such a block this name."""
    return getattr(graph.owning_module, "__name__", "").startswith("wrap_body")


def is_subgraph(graph: Graph) -> bool:
    """Of a checkpointed block, an `autograd.Function` or a loop."""
    return "_body" in getattr(graph.owning_module, "__name__", "")


def copy_input_sources(source: Graph, target: Graph) -> None:
    """A copy of a node lacks Dynamo's note of where an input comes from, on which AOTAutograd insists."""
    inputs: Any = zip(source.find_nodes(op="placeholder"), target.find_nodes(op="placeholder"))
    for old, new in inputs:
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source


def as_dynamos_graph(part: GraphModule, whole: GraphModule, inputs: list[Node]) -> None:
    """AOTAutograd tells weights from activations only in a graph that has Dynamo's notes."""
    part.meta |= {key: whole.meta[key] for key in ("dynamo_compile_id",) if key in whole.meta}
    vars(part)["_param_name_to_source"] = {}
    for old, new in zip(inputs, part.graph.find_nodes(op="placeholder")):
        new._dynamo_source = getattr(old, "_dynamo_source", None)


@contextlib.contextmanager
def compiling_apart() -> Iterator[None]:
    """What Dynamo sets up around a backend, for a compile that starts in a call."""
    with compile_lock, preserve_rng_state(), _disable_saved_tensors_hooks_during_tracing():
        yield


evaluate_size = functools.partial(sympy_interp, PythonReferenceAnalysis)


def is_compiled_function(node: Any) -> bool:
    """For an autograd node."""
    return type(node).__name__ == "CompiledFunctionBackward"


def will_accumulate(accumulator: Any) -> bool:
    """Whether the running backward pass is going to add to this leaf's `.grad`."""
    try:
        return torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:  # under `torch.autograd.grad`
        return False


def has_gradient_hooks(leaf: torch.Tensor, accumulator: Any) -> bool:
    """A node shows its hooks only to one who adds another."""
    with accumulator.register_prehook(print) as probe:
        return (
            bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks) or len(probe.hooks_dict_ref()) > 1
        )


def view_without_memory(tensor: torch.Tensor, subclass: type[torch.Tensor], message: str) -> torch.Tensor:
    """To autograd it is a view. Operators go to the subclass, and asking for its address raises `message`."""
    view = tensor.as_subclass(subclass)
    empty = torch.Tensor._make_wrapper_subclass(
        subclass, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device=view.device
    )
    torch._C._set_storage_data_ptr_access_error_msg(empty.untyped_storage()._cdata, message)
    view.data = empty
    return view


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_static_input(node: Node) -> bool:
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def is_written(example: torch.Tensor) -> bool:
    """Whether the graph changes one of its own tensors in place, as far as a version counter shows."""
    return example._version > 0


def forget_node_order(graph: Graph) -> None:
    """Inductor numbers a graph's nodes once, when it names the first Triton kernel."""
    vars(graph).pop("_inductor_kernel_metadata_node_to_idx_map", None)


def current_stream_handle(device: int) -> int:
    """Many times quicker than `torch.cuda.current_stream`."""
    return torch._C._cuda_getCurrentRawStream(device)


def memory_budget(graph: Graph) -> float:
    """The `activation_memory_budget` under which a joint graph will be partitioned."""
    by_region = (node.meta.get("custom", {}).get(_REGION_BUDGET) for node in graph.nodes)
    by_node = (node.meta.get("memory_budget") for node in graph.nodes)
    budgets = (budget for budget in (*by_region, *by_node) if isinstance(budget, float))
    return next(budgets, functorch_config.activation_memory_budget)


def set_memory_budget(graph: Graph, budget: float) -> None:
    for node in graph.nodes:
        node.meta["memory_budget"] = budget
        if _REGION_BUDGET in node.meta.get("custom", {}):
            node.meta["custom"] = node.meta["custom"] | {_REGION_BUDGET: budget}


def configure_inductor_in_all_threads(name: str, value: Any) -> Callable[[], None]:
    """Returns a function that undoes it. From torch 2.13, a plain assignment reaches only its own thread."""
    settings: Any = inductor_config
    entry, previous = settings._config[name], getattr(settings, name)
    overrides = entry.user_override
    if not isinstance(overrides, contextvars.ContextVar):
        setattr(settings, name, value)
        return lambda: setattr(settings, name, previous)

    def install(variable: contextvars.ContextVar[Any]) -> None:
        entry.user_override = variable
        # Each thread also caches the settings that go into a cache key.
        for key, cached in list(vars(settings).items()):
            if isinstance(cached, contextvars.ContextVar):
                initial = contextvars.Context().run(cached.get)
                vars(settings)[key] = contextvars.ContextVar(key, default=initial)

    install(contextvars.ContextVar(name, default=value))
    return lambda: install(overrides)


def _declared_ranges(shape_env: ShapeEnv) -> Iterator[tuple[Any, list[Any], int]]:
    """Each size that `mark_dynamic` gave a minimum or a maximum, its tensor's constraints, and its place."""
    for tracked in shape_env.tracked_fakes or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or []
        for dim, constraint in enumerate(constraints):
            if isinstance(constraint, StrictMinMaxConstraint):
                yield tracked.fake.shape[dim], constraints, dim


def current_guards() -> list[Any]:
    """On the sizes of the graph that is being compiled."""
    shape_env = current_shape_env()
    return shape_env.guards if shape_env else []


def current_shape_env() -> ShapeEnv | None:
    context = TracingContext.try_get()
    return context.fake_mode.shape_env if context and context.fake_mode else None


def has_declared_range(size: Any) -> bool:
    """Whether a symbolic size depends on a dimension that `mark_dynamic` gave a minimum or a maximum."""
    symbols = free_symbols(size)
    return any(
        not symbols.isdisjoint(free_symbols(own)) for own, _, _ in _declared_ranges(size.node.shape_env)
    )


def allow_guards_on_declared_ranges() -> None:
    """From here on, a guard on such a size can cause a recompile, but no error.

    Dynamo rejects every guard that it cannot prove from the range, even `2 * (n // 4) <= n`, and torch adds
    such guards for any tensor whose size we derive. A range that the user's own code breaks still raises.
    """
    if not (shape_env := current_shape_env()):
        return
    strict = [(own, dim) for _, own, dim in _declared_ranges(shape_env) if not own[dim].warn_only]
    if strict and not _breaks_a_constraint(shape_env):
        for constraints, dim in strict:
            constraints[dim] = dataclasses.replace(constraints[dim], warn_only=True)


def _breaks_a_constraint(shape_env: ShapeEnv) -> bool:
    fakes, sources, contexts = zip(
        *((x.fake, x.source, x.symbolic_context) for x in shape_env.tracked_fakes or ())
    )
    try:
        shape_env.produce_guards(fakes, sources, input_contexts=list(contexts))
    except ConstraintViolationError:
        return True
    return False


def attention_kernels() -> list[SDPBackend]:
    """Those that are enabled, best first."""
    return _cur_sdpa_kernel_backends(with_priority=True)


@contextlib.contextmanager
def using_attention_kernels(kernels: list[SDPBackend]) -> Iterator[None]:
    """As `sdpa_kernel` with priorities, which does not put back the order of those that were disabled."""
    enabled, order = attention_kernels(), torch._C._get_sdp_priority_order()
    set_attention_kernels(kernels, set_priority=True)
    try:
        yield
    finally:
        set_attention_kernels(enabled)
        torch._C._set_sdp_priority_order(order)


def by_priority(kernels: list[SDPBackend]) -> list[SDPBackend]:
    order = torch._C._get_sdp_priority_order()
    return sorted(kernels, key=lambda kernel: order.index(kernel.value))


def is_inside_a_transform() -> bool:
    """Of forward mode or `torch.func`."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def enters_a_transform(call: Node) -> bool:
    """For a node of Dynamo's graph."""
    return getattr(call.target, "__name__", "").endswith(("_increment_nesting", "_enter_dual_level"))


def is_compiled(module: torch.nn.Module) -> bool:
    """By `torch.compile` or `Module.compile`."""
    return isinstance(module, OptimizedModule) or hasattr(
        module._compiled_call_impl, "_torchdynamo_orig_callable"
    )
