"""The matcher that rules share."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from coda_compile.passes.graph.match import call, column, full, row, value
from coda_compile.torch_internals import select_decomp_table

pytestmark = pytest.mark.quick

aten = torch.ops.aten
CENTRED = (full("x") - call(aten.amax, value("x")).named("peak")) * column("gain")


def matches(pattern, function):
    examples = torch.randn(8, 8).bfloat16(), torch.randn(8, 8), torch.randn(8)
    graph = make_fx(function, select_decomp_table(), tracing_mode="fake")(*examples).graph
    return pattern.match(graph.output_node().all_input_nodes[0])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, y, g: (x - x.amax(1, True)) * g, True),
        (lambda x, y, g: (g * (x.float() - x.amax(1, True)).view(2, 4, 8)).half(), True),
        (lambda x, y, g: (x - y.amax(1, True)) * g, False),
        (lambda x, y, g: (x - x.amax(0, True)) * g, False),
        (lambda x, y, g: (x.amax(1, True) - x) * g, False),
        (lambda x, y, g: (x - x.amax(1, True)) * g[:, None], False),
        (lambda x, y, g: ((n := x.byte()) - n.amax(1, True)) * g, False),
    ],
    ids=["plain", "casts and views", "another value", "columns", "reversed", "a row vector", "integers"],
)
def test_what_matches(function, expected):
    assert bool(matches(CENTRED, function)) == expected


def test_names_give_the_operands():
    found = matches(full("x") + row("r"), lambda x, y, g: g[:, None].expand(8, 8) + y)
    assert [found[name].meta["val"].shape for name in "xr"] == [(8, 8), (8, 1)]
