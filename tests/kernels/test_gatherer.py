"""The gathering warps fill each stage as TMA would from the gathered matrix. Their lanes run on the CPU."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
from epilogues import by_expert, expert_wgrad, plain, program_of
from lanes import THREADS, Int32, Machine, in_python

from coda_compile.ir.program import Tiling
from coda_compile.kernels.sm90 import experts, ptx
from coda_compile.kernels.sm90.mainloop import gatherer
from coda_compile.kernels.sm90.schedule.mailbox import Job

TOKENS, SOURCES, WIDTH, PITCH = 400, 50, 200, 208
ENDS = [3, 3, 140, 300]
TILING = Tiling(128, 192, "pingpong", (1, 2), stages=2)


class Bench:
    """A table, its indices and the offsets in memory, and the stages that the warps have filled."""

    def __init__(self, program, monkeypatch):
        random = np.random.default_rng(0)
        self.table = random.integers(1, 2**15, (SOURCES, PITCH), np.int16)
        self.indices = random.integers(-2, SOURCES + 2, TOKENS, np.int32)
        self.machine, self.stages = Machine(monkeypatch, 4 * len(ENDS)), []
        self.machine.memory[:] = np.array(ENDS, np.int32).view(np.uint8)
        self.shared = np.full(2**16, -1, np.int16)
        for name in ("load_word_or", "copy_or_clear"):
            monkeypatch.setattr(ptx, name, getattr(self, name))
        is_transposed = (program.by_expert, program.gathers) == ("depth", "left")
        order = -1 if is_transposed else 1
        table = SimpleNamespace(shape=(SOURCES, WIDTH)[::order], stride=(PITCH, 1)[::order])
        other = SimpleNamespace(shape=(WIDTH, TOKENS))
        operands = [(table,), (other,)][:: 1 if program.gathers == "left" else -1]
        tensors = [*operands, SimpleNamespace(shape=[len(ENDS)]), SimpleNamespace(stride=[1])]
        depth = TOKENS if program.by_expert == "depth" else WIDTH
        arguments = SimpleNamespace(tensors=tensors, rows=Int32(TOKENS), depths=[Int32(depth)])
        tiles = in_python(experts, address=lambda tensor, dtype, index: 4 * index)
        stand_ins = {"RowTiles": tiles.RowTiles, "DepthTiles": tiles.DepthTiles, "address": lambda *_: 0}
        stand_ins["Cursor"] = lambda *_: SimpleNamespace(take=lambda: SimpleNamespace(index=1))
        stand_ins["DirectBarriers"] = lambda *_: self
        self.tiles = tiles.tiles_of(program, arguments)
        self.warps = in_python(gatherer, **stand_ins).Gatherer(program, arguments, 0, 0, THREADS // 32 % 2)

    def load_word_or(self, tensor, offset, is_wanted, otherwise):
        assert ((offset >= 0) & (offset < TOKENS))[is_wanted].all()
        return Int32(np.where(is_wanted, self.indices[offset % TOKENS], otherwise))

    def copy_or_clear(self, target, source, is_wanted):
        assert (source[is_wanted] >= 0).all()
        places = np.asarray(source * is_wanted)[:, None] // 2 + np.arange(8)
        self.shared[np.asarray(target)[:, None] // 2 + np.arange(8)] = (
            self.table.flat[places] * is_wanted[:, None]
        )

    def wait_until_free(self, stage):
        self.shared[:] = -1

    def arrive_after_copies(self, stage):
        """Undoes TMA's swizzle: in each line, pieces of 16 bytes trade places."""
        places = np.flatnonzero(self.shared >= 0)
        self.stages.append((2 * places[0], self.shared[places ^ (places // 64 % 8 * 8)]))

    def gathered(self, tokens, start, end, column, slabs):
        """As [slab, token, 64]."""
        rows = np.zeros((len(tokens), column + 64 * slabs + WIDTH), np.int16)
        for row, token in zip(rows, tokens):
            if start <= token < end and 0 <= self.indices[token] < SOURCES:
                row[:WIDTH] = self.table[self.indices[token], :WIDTH]
        return rows[:, column : column + 64 * slabs].reshape(-1, slabs, 64).swapaxes(0, 1).flatten()

    def each_tile(self, column):
        for tile in range(self.tiles.count()[0]):
            row, word = self.tiles.find(Int32(tile))
            share, self.stages = self.tiles.share(row, word), []
            self.warps.load_tile(Job(row, column, word, 0), share)
            yield tile, experts.Share(*(Int32(field)[0] for field in share))


def test_the_rows_of_a_forward_gemm(monkeypatch):
    bench = Bench(dataclasses.replace(by_expert(program_of(plain), "left"), tiling=TILING), monkeypatch)
    for _, (expert, first, end, _) in bench.each_tile(0):
        columns = range(0, WIDTH, 64) if expert < len(ENDS) else [WIDTH]
        expected = [bench.gathered(range(first, first + 128), first, end, k, 1) for k in columns]
        assert np.array_equal([stage for _, stage in bench.stages], expected)
        assert {start for start, _ in bench.stages} == {128 * 128}


@pytest.mark.parametrize("side", ["left", "weight"])
def test_the_depth_of_a_wgrad(side, monkeypatch):
    bench, seen = Bench(dataclasses.replace(expert_wgrad(side), tiling=TILING), monkeypatch), []
    for tile, (expert, first, last, k_tiles) in bench.each_tile(1):
        start, end = [0, *ENDS][expert : expert + 2]
        column, slabs, place = (tile % 2 * 128, 2, 128) if side == "left" else (192, 3, 2 * 128 + 192)
        firsts = range(end - 64 * k_tiles, end, 64)
        expected = [bench.gathered(range(k, k + 64), start, end, column, slabs) for k in firsts]
        assert np.array_equal([stage for _, stage in bench.stages], expected)
        assert {start for start, _ in bench.stages} == {place * 128}
        seen.append((first, last, k_tiles))
    assert seen == [
        (WIDTH * expert + row, WIDTH * (expert + 1), count)
        for expert, count in enumerate([1, 1, 3, 3])
        for row in (0, 128)
    ]
