"""The quantiser's shuffles, swizzles, barriers and edges, with its threads run on the CPU."""

import itertools
import math

import lanes
import numpy as np
import pytest
import torch
from lanes import Float32, Int32

from coda_compile.ir import fp8
from coda_compile.ir.sections import Output
from coda_compile.kernels.sm90.epilogue import quantizer
from coda_compile.kernels.sm90.epilogue.values import thread_columns
from coda_compile.ops.quantize import quantize

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ROOM = 2**18  # for each output


def run_tile(x, outputs, row_tile, column_tile, blocks, ragged):
    place, value = lanes.tile_of(x, row_tile, column_tile, blocks, ragged)
    store = quantizer.Quantizer(value, [(output, lanes.in_memory(x)) for output, x in outputs], place)
    for start, block, piece in itertools.product((0, 128), range(blocks), range(0, 128, 16)):
        store.visit(block, thread_columns(start + piece, 16))


@pytest.mark.parametrize(("rows", "columns"), [(256, 256), (133, 416), (200, 267), (1, 3)])
@pytest.mark.parametrize(("forms", "blocks"), [(list(fp8.FORMS), 1), (["blocks"], 1), (["rows"], 2)])
def test_it_writes_what_the_reference_does_and_nothing_else(forms, blocks, rows, columns, monkeypatch):
    machine = lanes.Machine(monkeypatch, 2 * len(forms) * ROOM)
    stand_ins = {"Float32": Float32, "Int32": Int32, "address": lanes.address, "scalar_maximum": np.maximum}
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
