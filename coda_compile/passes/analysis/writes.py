"""Which calls in Dynamo's graph may overwrite a tensor.

Version counters miss writes through `.data`, `_foreach_*` and library operators. So each call that gets
the tensor's memory is made again on fake tensors, and its operators' schemas tell what it writes.
"""

import operator
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from coda_compile.passes.graph.dynamo_graphs import callable_of, example
from coda_compile.torch_internals import (
    HigherOrderOperator,
    TorchDispatchMode,
    enable_python_dispatcher,
    is_written,
    tree_leaves,
)


class _Written(BaseException):
    """Not an `Exception`, which the call could catch on its way up."""


class _Watch(TorchDispatchMode):
    def __init__(self, watched: Collection[StorageWeakRef]) -> None:
        super().__init__()
        self._watched = watched

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, parameters = kwargs or {}, op._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
        written = [given.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write]
        if not storages(written).isdisjoint(self._watched):
            raise _Written
        return op(*args, **kwargs)


def storages(values: Any) -> set[StorageWeakRef]:
    tensors = [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.layout == torch.strided]
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}


def first_write(calls: Iterable[Node], tensors: Iterable[Node]) -> Node | None:
    """The first of these calls that may write to the memory of one of these tensors."""
    watched = storages([example(node) for node in tensors])
    return next((call for call in calls if call.op.startswith("call") and _may_write(call, watched)), None)


def writes_to_shared_input(graph: Graph) -> bool:
    """Whether it may write to an input whose memory another input has too."""
    inputs = {x: memory for x in graph.find_nodes(op="placeholder") for memory in storages(example(x))}
    counts = Counter(inputs.values())
    shared = [x for x, memory in inputs.items() if counts[memory] > 1 and is_written(example(x))]
    return bool(shared and first_write(graph.nodes, shared))


def _may_write(call: Node, watched: set[StorageWeakRef]) -> bool:
    inputs = [example(source) for source in call.all_input_nodes]
    # Attention cannot be called again outside autocast, where its operands' types differ.
    if storages(inputs).isdisjoint(watched) or call.target is F.scaled_dot_product_attention:
        return False
    if isinstance(call.target, HigherOrderOperator) or call.op == "call_module":
        return _may_write_inside(call, watched)
    # Not the backend's own fake mode, which refuses Dynamo's examples.
    fake_modes = (x.fake_mode for x in tree_leaves(inputs) if hasattr(x, "fake_mode"))
    try:
        with next(fake_modes), enable_python_dispatcher(), torch.no_grad():
            # Other tensors are stood in for, since the call may change their shapes or counters.
            args, kwargs = map_arg((call.args, call.kwargs), lambda node: _stand_in(example(node), watched))
            with _Watch(watched):
                callable_of(call)(*args, **kwargs)
    except (_Written, Exception):
        return True
    return False


def _stand_in(value: Any, watched: set[StorageWeakRef]) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) and storages(value).isdisjoint(watched) else value


def _may_write_inside(call: Node, watched: set[StorageWeakRef]) -> bool:
    """An operator without bodies that we can read, such as a Triton kernel, may write anything."""
    module = call.graph.owning_module
    attributes = [
        operator.attrgetter(str(x.target))(module) for x in call.all_input_nodes if x.op == "get_attr"
    ]
    bodies = [attribute.graph for attribute in attributes if isinstance(attribute, GraphModule)]
    inner = [node for body in bodies for node in body.nodes if node.op.startswith("call")]
    return not bodies or any(_may_write(node, watched) for node in inner)
