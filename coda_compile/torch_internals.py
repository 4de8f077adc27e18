"""Every private torch name that we use, so that a new torch release is met in one place."""

from torch._C._autograd import _top_saved_tensors_default_hooks as saved_tensor_hooks
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._functorch import config as functorch_config
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor import config as inductor_config
from torch._inductor import inductor_prims, ir, list_mode_options
from torch._inductor.async_compile import get_compile_threads
from torch._inductor.codecache import LambdaFuture
from torch._inductor.compile_fx import compile_fx, compile_fx_inner, fake_tensor_prop
from torch._inductor.cudagraph_trees import reset_cudagraph_trees
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import remove_noop_ops, view_to_reshape
from torch._inductor.lowering import lowerings, register_lowering
from torch._inductor.virtualized import V
from torch._logging import trace_structured
from torch._logging._internal import trace_log
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

__all__ = [
    "CustomGraphPass",
    "FakeTensorMode",
    "HigherOrderOperator",
    "LambdaFuture",
    "OpOverload",
    "TorchDispatchMode",
    "TracingContext",
    "V",
    "compile_fx",
    "compile_fx_inner",
    "detect_fake_mode",
    "disable_current_modes",
    "dynamo_config",
    "enable_python_dispatcher",
    "fake_tensor_prop",
    "functorch_config",
    "get_compile_threads",
    "inductor_config",
    "inductor_prims",
    "ir",
    "list_mode_options",
    "lowerings",
    "register_lowering",
    "remove_noop_ops",
    "reset_cudagraph_trees",
    "saved_tensor_hooks",
    "select_decomp_table",
    "trace_log",
    "trace_structured",
    "tree_leaves",
    "tree_map",
    "view_to_reshape",
]
