"""What we import from torch's private modules, so that a new torch release is mostly met in one place.

Private attributes of nodes, operators and symbolic sizes, such as `_erased`, are read where they are needed.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import _get_sm_carveout_experimental as sm_carveout
from torch._C._autograd import _top_saved_tensors_default_hooks as saved_tensor_hooks
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.utils import graph_break_reasons
from torch._functorch import config as functorch_config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext, detect_fake_mode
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
from torch._inductor.runtime.cache_dir_utils import cache_dir as inductor_cache_dir
from torch._inductor.virtualized import V
from torch._logging import trace_structured
from torch._logging._internal import trace_log
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.fx import Graph, Node, traceback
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
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

# Newer versions of torch tell passes of this class whether the graph is for inference.
InferenceAwarePass: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", CustomGraphPass)
# Newer versions also take a budget from an annotation of a region, before any other.
_REGION_BUDGET = getattr(traceback, "MEMORY_BUDGET_ANNOTATION_KEY", None)
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad


# In the `meta` of a pointwise node: what `emulate_precision_casts` sets.
ROUNDS_AS_IN_EAGER = "low_precision_pointwise_barrier"
# In the `meta` of a checkpointed block's module: the user's `context_fn`.
CHECKPOINT_CONTEXTS = "_checkpoint_context_fn"


def is_checkpointed_block(graph: Graph) -> bool:
    """Dynamo gives the module of such a block this name."""
    return getattr(graph.owning_module, "__name__", "").startswith("wrap_body")


def copy_input_sources(source: Graph, target: Graph) -> None:
    """A copy of a node lacks Dynamo's note of where an input comes from, on which AOTAutograd insists."""
    inputs: Any = zip(source.find_nodes(op="placeholder"), target.find_nodes(op="placeholder"))
    for old, new in inputs:
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source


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
    shape_env = _current_shape_env()
    return shape_env.guards if shape_env else []


def _current_shape_env() -> ShapeEnv | None:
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
    if not (shape_env := _current_shape_env()):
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
    return isinstance(module, OptimizedModule) or module._compiled_call_impl is not None
