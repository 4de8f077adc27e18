"""Maxima of blocks and of groups, with their threads run on the CPU."""

import itertools
import math

import lanes
import pytest
import torch

from coda_compile.ir.kinds import OUTPUT_KINDS
from coda_compile.ir.sections import Output
from coda_compile.kernels.sm90.epilogue import reductions
from coda_compile.kernels.sm90.epilogue.values import thread_columns

KINDS = [
    *((kind, 0) for kind in ("block_sum", "block_max", "block_argmax", "row_argmax")),
    *itertools.product(("group_max", "group_argmax"), (32, 64)),
]


@pytest.mark.parametrize(("kind", "period"), KINDS)
@pytest.mark.parametrize(("rows", "ragged", "piece"), [(133, True, 32), (300, False, 64)])
def test_it_writes_the_references_results_and_nothing_else(kind, period, rows, ragged, piece, monkeypatch):
    machine, x = lanes.Machine(monkeypatch, 2**16), torch.randn(rows, 320).floor()
    x[torch.rand(x.shape) < 0.003], x[16:32], x[:, 64:128] = math.nan, -math.inf, -math.inf
    for name in ("Int32", "Float32", "Boolean", "address"):
        monkeypatch.setattr(reductions, name, getattr(lanes, name))
    monkeypatch.setattr(reductions, "scalar_maximum", lambda *pair: machine.float_op("max", *pair))
    wanted, memory = (
        OUTPUT_KINDS[kind].collect(x, period, 256),
        torch.from_numpy(machine.memory).view(torch.float32),
    )
    memory.fill_(7.5)
    expected, layout = memory.clone(), (wanted.shape, (wanted.shape[1], 1), 64)
    expected.as_strided(*layout).copy_(wanted)
    result, output = lanes.in_memory(memory.as_strided(*layout)), Output(kind, 0, period=period)
    for row_tile, column_tile in itertools.product(range(3), range(3)):
        place, value = lanes.tile_of(x, row_tile, column_tile, blocks=2, ragged=ragged)
        store = reductions.REDUCTIONS[kind](output, value, result, place)
        for start, block in itertools.product(range(0, place.width, piece), range(2)):
            store.visit(block, thread_columns(start, piece))
    torch.testing.assert_close(memory, expected, rtol=0, atol=0, equal_nan=True)
