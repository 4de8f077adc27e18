"""Which modules of a model are its layers, and which hold them. Only the module tree is read."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

_UNCALLED = (nn.ModuleList, nn.ModuleDict)


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of its outermost lists, and the blocks that repeat in a `ModuleDict` or a `Sequential`."""
    children = list(module.children())
    blocks = Counter(type(x) for x in children if _is_block(x))
    is_stack = isinstance(module, (nn.ModuleDict, nn.Sequential)) and (
        max(blocks.values(), default=0) > 1 or blocks.total() == len(children)
    )
    for child in children:
        if not isinstance(child, _UNCALLED) and (
            isinstance(module, nn.ModuleList) or (is_stack and _is_block(child))
        ):
            yield child
        else:
            yield from layers_of(child)


def _is_block(module: nn.Module) -> bool:
    return not isinstance(module, _UNCALLED) and any(_weights(child) for child in module.children())


def holders_of(model: nn.Module, layers: set[nn.Module]) -> list[nn.Module]:
    """The modules below the model whose `forward` runs some of these layers, outermost first."""
    inside = {x for layer in layers for x in layer.modules()}
    between = [
        x for x in model.modules() if x is not model and x not in inside and not isinstance(x, _UNCALLED)
    ]
    return [x for x in between if not layers.isdisjoint(x.modules())]


def last_norms(owners: list[nn.Module], layers: set[nn.Module]) -> list[nn.Module]:
    """Beside the layers: what has only vectors for weights, and no statistics to update."""
    others = dict.fromkeys(x for owner in owners for x in owner.children() if x not in layers)
    return [
        x for x in others if {w.dim() for w in x.parameters()} == {1} and not [*x.buffers(), *x.children()]
    ]


def has_all_weights(part: nn.Module, model: nn.Module) -> bool:
    return _weights(part) == _weights(model)


def _weights(module: nn.Module) -> int:
    return len(list(module.named_parameters(remove_duplicate=False)))


def without_proxies(model: nn.Module) -> nn.Module:
    """The innermost model whose parts also serve as the model's own attributes, as under a peft model."""
    found, wrapper = model, model
    while len(children := list(wrapper.children())) == 1:
        (wrapper,) = children
        if any(getattr(model, name, None) is part for name, part in wrapper.named_children()):
            found = wrapper
    return found
