"""The quantiser's shuffles, swizzles, barriers and edges, with its threads run on the CPU."""

import itertools
import math
import operator
from types import SimpleNamespace

import lanes
import numpy as np
import pytest
import torch
from lanes import THREADS, Float32, Int32

from coda_compile.ir import fp8
from coda_compile.ir.sections import Output
from coda_compile.kernels.sm90 import quantizer
from coda_compile.kernels.sm90.place import Place
from coda_compile.kernels.sm90.values import Value, thread_columns
from coda_compile.ops.quantize import quantize

pytestmark = [pytest.mark.one_torch, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
ROOM = 2**18  # for each output


def address(tensor, dtype, *indices):
    return Int32(tensor.start + tensor.item * sum(map(operator.mul, indices, tensor.stride)))


def in_memory(x):
    return SimpleNamespace(
        start=x.storage_offset() * x.element_size(), item=x.element_size(), stride=x.stride()
    )


def run_tile(x, outputs, row_tile, column_tile, blocks, ragged):
    (rows, columns), warp, width = x.shape, Int32(THREADS // 32), 256
    first_row = row_tile * 128 * blocks + (warp >> 2) * 64 * blocks + (warp & 3) * 16
    in_range = lanes.register(row_tile * 128 * blocks < rows and column_tile * width < columns)
    at = rows, columns, first_row, blocks, width, ragged, column_tile
    place = Place(*at, None, in_range, warp, 1024, Int32(THREADS % 32))
    # An epilogue may compute anything past the edge.
    padded = np.pad(x.numpy(), (0, 768), constant_values=math.nan)
    value = Value(lambda row, column: Float32(padded[place.row(row), place.thread_column + column]))
    store = quantizer.Quantizer(value, [(output, in_memory(x)) for output, x in outputs], place)
    for start, block, piece in itertools.product((0, 128), range(blocks), range(0, 128, 16)):
        store.visit(block, thread_columns(start + piece, 16))


@pytest.mark.parametrize(("rows", "columns"), [(256, 256), (133, 416), (200, 267), (1, 3)])
@pytest.mark.parametrize(("forms", "blocks"), [(list(fp8.FORMS), 1), (["blocks"], 1), (["rows"], 2)])
def test_it_writes_what_the_reference_does_and_nothing_else(forms, blocks, rows, columns, monkeypatch):
    machine = lanes.Machine(monkeypatch, 2 * len(forms) * ROOM)
    stand_ins = {"Float32": Float32, "Int32": Int32, "address": address, "scalar_maximum": np.maximum}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(quantizer, name, stand_in)
    x = torch.randn(rows, columns) * torch.randn(rows, 1).mul(3).exp() * torch.randn(columns).exp()
    x[: rows // 2 : 7], x[128:129, 129:130], x[129:130, :1] = 0, math.inf, 3e38
    memory = torch.from_numpy(machine.memory)
    expected, outputs = memory.clone(), []
    for form in forms:
        for kind, wanted in zip(fp8.FORMS[form], quantize(x, form)):
            layout = wanted.shape, wanted.stride(), len(outputs) * ROOM // wanted.element_size()
            expected.view(wanted.dtype).as_strided(*layout).copy_(wanted)
            outputs.append((Output(kind, 0), memory.view(wanted.dtype).as_strided(*layout)))
    for row_tile, column_tile in itertools.product(range(3 - blocks + 1), range(2)):
        run_tile(x, outputs, row_tile, column_tile, blocks, ragged=columns % 32 > 0)
    for _, tensor in outputs:
        twin = expected.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        for own in (tensor, twin):  # NaN has many spellings
            own[own.isnan() if own.is_floating_point() else own == 255] = 127
    assert torch.equal(memory, expected)
