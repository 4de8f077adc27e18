"""A library's kernel under `torch.compiler.disable` becomes an operator in Dynamo's graph, and no break."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_compile.api.training.extension import replacing
from coda_compile.api.training.rehearsal import RESULT, Operand, Refusal, hint_of, rehearse
from coda_compile.api.training.shared_state import SharedState
from coda_compile.ops import opaque
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.torch_internals import (
    AttrSource,
    FakeTensor,
    dynamo_variables,
    evaluate_size,
    graph_break,
    guard_identity,
    saved_tensor_hooks,
    tree_leaves,
    tree_map,
    written_while_tracing,
)
from coda_compile.torch_repairs import not_exporting

_LITERALS = (bool, int, float, str, type(None), torch.dtype, torch.device)
_OWN = ("coda_compile.", "torch.")
_keys: dict[Any, str] = {}


class _Thread(threading.local):
    is_prepared = False

    @property
    def is_on(self) -> bool:
        """Hooks that offload saved tensors would miss a kernel's own, and would part it from its ticket."""
        hooks = saved_tensor_hooks(True)
        is_kept = not hooks or getattr(hooks[0], "__module__", None) == torch.utils.checkpoint.__name__
        return self.is_prepared and is_kept


_thread = _Thread()


@contextlib.contextmanager
def as_operators() -> Iterator[None]:
    _install()
    with replacing(_thread, {"is_prepared": True}), not_exporting():
        yield


@functools.cache
def _install() -> None:
    skipped: Any = dynamo_variables.SkipFunctionVariable
    breaking = skipped.call_function

    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        marks = getattr(self.value, "__dict__", {})
        # Whoever gives a reason wants the break.
        is_wanted = marks.get("_torchdynamo_disable") and not marks.get("_torchdynamo_disable_msg")
        if not (is_wanted and _thread.is_on) or str(self.value.__module__).startswith(_OWN):
            return breaking(self, tx, args, kwargs)
        try:
            if self.source is None:
                raise Refusal("it was made while the model ran")
            guard_identity(self.source)
            return _traced(tx, self.value, args, kwargs)
        except Refusal as refusal:
            reason = f"{self.value.__name__} is under torch.compiler.disable, and is no operator: {refusal}"
        return graph_break(gb_type=reason, context=str(self.value), explanation=reason, hints=[])

    skipped.call_function = call_function


def _traced(tx: Any, function: Any, args: Any, kwargs: Any) -> Any:
    operands: list[Any] = []
    arguments = [_template(x, operands) for x in args], {k: _template(x, operands) for k, x in kwargs.items()}
    examples = [example(x.as_proxy().node) for x in operands]
    if not examples or not all(type(x) is FakeTensor and x.layout == torch.strided for x in examples):
        raise Refusal("it takes no plain tensors")
    try:
        state = SharedState(function)
    except Exception as error:
        raise Refusal(f"it can reach Python state that cannot be read ({type(error).__name__})") from None
    if state.is_beyond_undoing:
        raise Refusal("it can reach an iterator or an array, whose changes could not be undone")
    if not written_while_tracing(tx).isdisjoint(state.objects):
        raise Refusal("it may read Python state that the model has just changed")
    device = examples[0].device.type
    autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def call(tensors: Sequence[Tensor]) -> Any:
        own, named = tree_map(lambda x: tensors[x.place] if isinstance(x, Operand) else x, arguments)
        with torch.autocast(device, *autocast, cache_enabled=False):
            returned = function(*own, **named)
        places = {id(x): Operand(place) for place, x in enumerate(tensors)}
        return tree_map(lambda x: places.get(id(x), x), returned)

    found = rehearse(function.__name__, call, examples, state)
    _check_copies_serve(examples, arguments, found.returned)
    symbols = found.kernel.symbols(examples)
    if not all(evaluate_size(symbols, condition) for condition in found.conditions):  # which guards them
        raise Refusal("its sizes do not fit")
    guard_identity(AttrSource(AttrSource(tx.import_source(__name__), "_thread"), "is_on"))
    # Calls that are alike get one key, so that their blocks can share a compiled graph.
    kind = (
        function,
        repr((arguments, autocast, found.kernel.operands, found.kernel.results, found.kernel.kept)),
    )
    if kind not in _keys:
        _keys[kind] = opaque.register(found.kernel)
    given = dynamo_variables.ConstantVariable.create(_keys[kind]), dynamo_variables.ListVariable(operands)
    results: Any = dynamo_variables.TorchInGraphFunctionVariable(opaque.opaque).call_function(
        tx, list(given), {}
    )
    return _variable(found.returned, operands, iter(results.items))


def _check_copies_serve(examples: Sequence[Tensor], arguments: Any, returned: Any) -> None:
    """The operator gets contiguous copies."""
    numbers = {x for x in tree_leaves(arguments) if type(x) is int}
    for place, x in enumerate(examples):
        sizes, strides = list(map(hint_of, x.shape)), map(hint_of, x.stride())
        odd = {
            step for dim, step in enumerate(strides) if sizes[dim] > 1 and step != math.prod(sizes[dim + 1 :])
        }
        if odd & numbers:
            raise Refusal("it may be told the strides of an argument that is not contiguous")
        if odd and Operand(place) in tree_leaves(returned):
            raise Refusal("it returns an argument that is not contiguous, or a copy of it")


def _template(variable: Any, operands: list[Any]) -> Any:
    """An argument with an `Operand` for each tensor in it. Those go to `operands`."""
    variable = variable.realize()
    if isinstance(variable, dynamo_variables.NumpyNdarrayVariable):  # which Dynamo holds as a tensor
        raise Refusal("it takes a value of NumPy's")
    if isinstance(variable, dynamo_variables.TensorVariable):
        operands.append(variable)
        return Operand(len(operands) - 1)
    if type(variable) is dynamo_variables.TupleVariable:  # a list could be changed
        return tuple(_template(x, operands) for x in variable.items)
    if variable.is_python_constant() and type(value := variable.as_python_constant()) in _LITERALS:
        return value
    raise Refusal("it takes something that is neither a tensor nor a constant")


def _variable(outline: Any, operands: list[Any], results: Iterator[Any]) -> Any:
    if type(outline) is tuple:
        return dynamo_variables.TupleVariable([_variable(x, operands, results) for x in outline])
    if isinstance(outline, Operand):
        return operands[outline.place]
    return next(results) if outline is RESULT else dynamo_variables.ConstantVariable.create(None)
