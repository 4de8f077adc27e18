"""The store of every second column, with its threads run on the CPU."""

import itertools

import lanes
import pytest
import torch
from lanes import Int32

from coda_compile.ir.sections import Output
from coda_compile.kernels.sm90.epilogue import reductions
from coda_compile.kernels.sm90.epilogue.values import thread_columns


@pytest.mark.parametrize("piece", [16, 64])
@pytest.mark.parametrize(("rows", "columns"), [(256, 512), (133, 304), (1, 16)])
def test_it_writes_the_even_columns_and_nothing_else(rows, columns, piece, monkeypatch):
    machine, x = lanes.Machine(monkeypatch, 2**18), torch.randn(rows, columns)
    monkeypatch.setattr(reductions, "Int32", Int32)
    monkeypatch.setattr(reductions, "address", lanes.address)
    memory = torch.from_numpy(machine.memory).view(torch.int16)
    expected, layout = memory.clone(), ((rows, columns // 2), (columns // 2 + 8, 1), 64)
    expected.as_strided(*layout).copy_(x[:, ::2].bfloat16().view(torch.int16))
    result, output = lanes.in_memory(memory.as_strided(*layout)), Output("even_columns", 0, "bfloat16", 2)
    for row_tile, column_tile in itertools.product(range(2), range(3)):
        place, value = lanes.tile_of(x, row_tile, column_tile, blocks=2, ragged=True)
        store = reductions.EvenColumns(output, value, result, place)
        for block, start in itertools.product(range(2), range(0, place.width, piece)):
            store.visit(block, thread_columns(start, piece))
    assert torch.equal(memory, expected)
