"""GEMMs by expert. They compile anywhere, their index arithmetic runs on the CPU, and a GPU runs the rest."""

import dataclasses
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from epilogues import (
    EXPERT_CASES,
    alternate_columns,
    by_expert,
    expert_wgrad,
    fp8_by_expert,
    plain,
    problem_for,
    program_of,
    swiglu,
    tilings_of,
)
from kernel_runs import compare, routed_operands
from lanes import Int32, Machine, in_python

from coda_compile.ir.sizes import ITEM_BYTES
from coda_compile.kernels import reference
from coda_compile.kernels.sm90 import binary, experts, tiling
from coda_compile.kernels.sm90.epilogue import staging
from coda_compile.kernels.sm90.toolchain import builder
from coda_compile.kernels.tensors import allocate_outputs

# How many rows each expert has, and last how many lie past the last offset.
COUNTS = {
    "ragged": [1, 0, 129, 7, 256, 0, 0, 383, 17, 0],
    "one takes all": [0, 0, 700, 0, 0],
    "mostly unassigned": [3, 130, 900],
    "none assigned": [0, 0, 0, 140],
    "32 experts": [*range(32), 5],
    "several warps of experts": [*(37 * expert % 300 for expert in range(100)), 200],
}
FORMS = {
    "forward": by_expert(program_of(plain)),
    "gathered forward": by_expert(program_of(swiglu), "left"),
    "alternate columns": alternate_columns(),
    "wgrad": expert_wgrad(),
    "wgrad of gathered inputs": expert_wgrad("weight"),
    "wgrad of gathered gradients": expert_wgrad("left"),
    "FP8": fp8_by_expert(),
    "gathered FP8": fp8_by_expert("left"),
}


def with_default_tiling(program, problem):
    return dataclasses.replace(program, tiling=tiling.choose(program.sections, problem))


@pytest.mark.parametrize("name", FORMS)
def test_it_builds_without_spills(name):
    program = FORMS[name]
    built = binary.inspect(with_default_tiling(program, problem_for(program, 131072, 768, 2048)))
    assert "cp.async.bulk.tensor.3d" in built.ptx
    assert ("st.global.v4" in built.ptx) == bool(program.sections[0].matrix_outputs)
    assert ("cp.async.cg" in built.ptx) == bool(program.gathers)
    # What `cp.async` wrote is fenced between the wait for its stage and the first product.
    after_the_wait = built.ptx.split("wgmma.mma_async")[0].rsplit("mbarrier.try_wait", 1)[1]
    assert ("fence.proxy.async" in after_the_wait) == bool(program.gathers)
    assert built.spilled_bytes == 0


@pytest.mark.quick
@pytest.mark.parametrize("name", COUNTS)
def test_the_reference_gives_each_run_of_rows_its_weight(name):
    program, counts = by_expert(program_of(plain)), COUNTS[name]
    problem = problem_for(program, sum(counts), 16, 24, len(counts) - 1)
    x, weights, offsets = operands = routed_operands(program, problem, counts, "cpu")
    (result,) = allocate_outputs(program, operands)
    reference.run(program, [*operands, result])
    expected = torch.nn.functional.grouped_mm(x.float(), weights.float(), offs=offsets)
    torch.testing.assert_close(result[: offsets[-1]], expected[: offsets[-1]].bfloat16())
    assert not result[offsets[-1] :].any()


@pytest.mark.quick
@pytest.mark.parametrize("side", ["", "left", "weight"])
def test_the_reference_sums_each_experts_tokens(side):
    program, counts = expert_wgrad(side), COUNTS["mostly unassigned"]
    operands = routed_operands(program, problem_for(program, sum(counts), 16, 24, 2), counts, "cpu")
    (result,), given = allocate_outputs(program, operands), program.group(operands)
    reference.run(program, [*operands, result])
    tokens = {"left": operands[0].T.float(), "weight": operands[1].float()}
    for indices in given.indices:
        tokens[side] = torch.nn.functional.pad(tokens[side], (0, 0, 0, 1))[indices]
    expected = torch.nn.functional.grouped_mm(tokens["left"].T, tokens["weight"], offs=given.offsets[0])
    torch.testing.assert_close(result, expected.flatten(0, 1).bfloat16())


def tiles_of(offsets, rows, monkeypatch):
    """Each tile's expert, first row, end, and k-tiles."""
    machine, program = Machine(monkeypatch, 4 * len(offsets)), by_expert(program_of(plain))
    machine.memory[:] = np.array(offsets, np.int32).view(np.uint8)
    program = with_default_tiling(program, problem_for(program, rows, 64, 64))
    module = in_python(experts, address=lambda tensor, dtype, index: 4 * index)
    tensors = [None, None, SimpleNamespace(shape=[len(offsets)])]
    tiles = module.RowTiles(program, SimpleNamespace(tensors=tensors, rows=Int32(rows), depths=[640]))
    found = [tiles.share(*tiles.find(Int32(tile))) for tile in range(tiles.count()[0])]
    assert all((field == field[0]).all() for share in found for field in share)
    return [tuple(field[0] for field in share) for share in found]


@pytest.mark.quick
@pytest.mark.parametrize("name", COUNTS)
def test_tiles_cover_each_experts_rows_once(name, monkeypatch):
    *offsets, rows = ends = list(itertools.accumulate(COUNTS[name]))
    assert tiles_of(offsets, rows, monkeypatch) == [
        (expert, first, min(first + 128, end), 1 if expert == len(offsets) else 10)
        for expert, (start, end) in enumerate(itertools.pairwise([0, *ends]))
        for first in range(start, end, 128)
    ]


def test_wrong_offsets_lead_to_no_row_outside_the_matrix(monkeypatch):
    tiles = tiles_of([-5, 200, 100, 2**31 - 1, 50], 300, monkeypatch)
    assert tiles and all(0 <= first < end <= 300 for _, first, end, _ in tiles)


@pytest.mark.parametrize(
    ("dtype", "box"), [("bfloat16", 64), ("bfloat16", 32), ("float32", 32), ("bool", 32)]
)
@pytest.mark.parametrize(("rows", "columns"), [(1, 128), (15, 72), (9, 64)])
def test_a_box_that_is_cut_short_stores_only_its_own_rows(dtype, box, rows, columns, monkeypatch):
    item, pitch, origin = ITEM_BYTES[dtype], 128, (3, 64)
    machine, values = (
        Machine(monkeypatch, 24 * pitch * item),
        np.random.default_rng(0).integers(255, size=(16, box * item)),
    )
    # TMA's swizzle: in each 128 bytes, pieces of 16 trade places.
    places = np.arange(values.size)
    machine.shared[places ^ (places // 128 % (box * item // 16) * 16)] = values.flatten()
    lookup = SimpleNamespace(address=lambda tensor, dtype, row, column: (row * pitch + column) * item)
    module = in_python(staging, place=lookup)
    warp = object.__new__(module.Staging)
    warp._width = box
    warp.copy_rows(module.Box(dtype, (SimpleNamespace(shape=(24, columns)),), origin), Int32(0), Int32(rows))
    expected, width = np.full((24, pitch * item), 255), (min(64 + box, columns) - 64) * item
    expected[3 : 3 + rows, 64 * item : 64 * item + width] = values[:rows, :width]
    assert (machine.memory.reshape(expected.shape) == expected).all()


@pytest.mark.gpu
@pytest.mark.parametrize("case", EXPERT_CASES)
def test_it_agrees_with_the_reference(case):
    program = by_expert(program_of(case))
    variants = tilings_of(program, problem_for(program, 4096, 520, 200))[:: 1 if case is plain else 3]
    for variant in variants:
        builder.request(variant)
    for variant, counts, depth in itertools.product(variants, COUNTS.values(), (8, 200)):
        problem = problem_for(program, sum(counts), 520, depth, len(counts) - 1)
        compare(variant, problem, operands=routed_operands(variant, problem, counts))


@pytest.mark.gpu
@pytest.mark.parametrize("name", list(FORMS)[1:])
def test_the_other_forms_agree_with_the_reference(name):
    variants = tilings_of(FORMS[name], problem_for(FORMS[name], 4096, 520, 200))[::2]
    for variant in variants:
        builder.request(variant)
    for variant, counts, depth in itertools.product(variants, COUNTS.values(), (8, 328)):
        problem = problem_for(variant, sum(counts), 520, depth, len(counts) - 1)
        compare(variant, problem, operands=routed_operands(variant, problem, counts))
