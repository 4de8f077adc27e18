"""What a pass declares, and running one so that it is held to that."""

import dataclasses
import enum
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch.fx import Graph, Node, map_arg

from coda_compile.ops.accumulation import gradient_so_far
from coda_compile.passes.graph import nodes, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.facts import Fact
from coda_compile.torch_internals import OpOverload, current_guards


class Stage(enum.Enum):
    """Each runs on the Inductor hook that its value names."""

    DYNAMO = "pre_grad_custom_pass"  # Python-level calls, before autograd
    JOINT = "joint_custom_pre_pass"  # ATen operators of the forward and backward pass together
    PARTITION = "joint_custom_post_pass"  # the same graph after Inductor's patterns, about to be cut in two
    FUSION = "post_grad_custom_pre_pass"  # the forward graph, and later the backward graph


class BrokenPass(AssertionError):
    """A pass has done what none may, or what it does not declare."""


@dataclasses.dataclass(frozen=True)
class Pass:
    """`needs`, `gives` and `ends` name facts and tags. They are why the pass stands where it does."""

    stage: Stage
    run: Callable[[Graph, Context], None]
    rules: tuple[str, ...] = ()  # the first turns the pass off; the pass itself asks about any others
    needs: Collection[Fact | str] = ()
    gives: Collection[Fact | str] = ()
    ends: Collection[Fact | str] = ()
    any_graph: bool = False  # it also runs where no GEMM is ours to take
    is_vital: bool = False  # to right results, so it also runs when its stage has failed or is left out

    @property
    def name(self) -> str:
        return self.run.__name__

    def apply(self, graph: Graph, context: Context) -> None:
        """The pass sees only the notes that it needs, and leaves only those that it gives."""
        own = dataclasses.replace(
            context, notes={x: context.notes[x] for x in context.notes if x in self.needs}
        )
        before, guards = _wiring(graph), len(current_guards())
        known_tags = _tags_in(graph) if context.options.strict else set()
        self.run(graph, own)
        context.notes |= {fact: note for fact, note in own.notes.items() if fact in self.gives}
        is_changed = list(_wiring(graph).items()) != list(before.items())
        if is_changed and self.stage is Stage.JOINT:
            graph.eliminate_dead_code()
        if not context.options.strict:
            return
        written = {*own.notes, *_tags_in(graph) - known_tags}
        faults = [f"writes {x}" for x in written - {*self.needs, *self.gives, tags.GLUE}]
        new_guards = [guard.expr for guard in current_guards()[guards:]]
        faults += [
            f"fixes a size with the guard {x}"
            for x in new_guards
            if x.is_Equality and x.lhs.is_Symbol and x.lhs.is_integer
        ]
        if ".reporting." in str(self.run.__module__) and (is_changed or new_guards):
            faults.append("reports, and so may only read")
        if is_changed:
            graph.lint()
            faults += _misfits(graph, before) if self.stage is not Stage.DYNAMO else []
        if faults:
            raise BrokenPass(f"the {self.name} pass {faults[0]}")


def _wiring(graph: Graph) -> dict[Node, Any]:
    return {node: (node.args, node.kwargs) for node in graph.nodes}


def _tags_in(graph: Graph) -> set[str]:
    keys = set[str]().union(*(node.meta for node in graph.nodes))
    return {key for key in keys if key.startswith(tags.PREFIX)}


def _misfits(graph: Graph, before: dict[Node, Any]) -> Iterable[str]:
    """An operand that is replaced keeps its shape and its type, unless its user is told in other ways."""
    for node, (args, _) in before.items():
        is_checked = node.op == "output" or (
            isinstance(node.target, OpOverload) and node.target.namespace != "coda"
        )
        if node._erased or node.args is args or not is_checked:
            continue
        old, new = list[Node](), list[Node]()
        map_arg(args, old.append), map_arg(node.args, new.append)
        for x, y in zip(old, new):
            if x is y or not (nodes.is_tensor(x) and nodes.is_tensor(y)):
                continue
            is_promoted = nodes.is_op(node, nodes.aten.cat) and nodes.fake(y).dtype == nodes.fake(node).dtype
            # Autograd casts a gradient to the type that its weight asks for.
            is_gradient = y.target is gradient_so_far
            is_typed = nodes.fake(x).dtype == nodes.fake(y).dtype or is_promoted or is_gradient
            if not is_typed or not nodes.same_shape(nodes.shape(x), nodes.shape(y)):
                yield f"gives {node.name} {nodes.fake(y)} in place of {nodes.fake(x)}"


def check_order(passes: Iterable[Pass]) -> None:
    """Raises `BrokenPass` unless all that each pass needs has been given, and has not ended."""
    holding: set[Fact | str] = {Fact.AS_TRACED, Fact.IDIOMS_WHOLE, Fact.UNFUSED}
    for step in passes:
        if missing := set(step.needs) - holding:
            raise BrokenPass(f"the {step.name} pass needs {missing.pop()}, which does not hold there")
        holding = holding - set(step.ends) | set(step.gives)
