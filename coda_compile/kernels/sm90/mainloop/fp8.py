"""The FP8 mainloop: WGMMA multiplies one k-tile at a time, and each product is scaled and added in float32.

The tensor cores keep only about 14 bits when they add FP8 products, so no longer sum is left to them. A
product is 64 x 128, and one warpgroup scales its own while the other's is on the tensor cores:

    consumer 0   | mma 0 | add 0 | mma 1 | add 1 |
    consumer 1           | mma 0 | add 0 | mma 1 | add 1 |

That leaves a warpgroup hardly any spare cycles, so whatever can be is computed before the loop. It also rules
out ping-pong: a warpgroup that has the tensor cores to itself leaves them idle while it adds.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from coda_compile.ir import fp8
from coda_compile.ir.program import Program
from coda_compile.ir.sizes import ceil_div
from coda_compile.kernels.sm90 import ptx
from coda_compile.kernels.sm90.control import Variable, loop, when
from coda_compile.kernels.sm90.experts import DepthTiles
from coda_compile.kernels.sm90.kernel import Arguments
from coda_compile.kernels.sm90.mainloop.ring import Cursor, DirectBarriers, Stages
from coda_compile.kernels.sm90.place import Place
from coda_compile.kernels.sm90.schedule.k_tiles import LiveTiles, all_k_tiles
from coda_compile.kernels.sm90.schedule.mailbox import Job
from coda_compile.kernels.sm90.tma import ELEMENT_TYPES

_ROWS, _STEP = 64, 32  # of one WGMMA
_REGISTERS = fp8.BLOCK // 2  # of a product, in each thread


class Fp8Mainloop:
    def __init__(
        self, program: Program, arguments: Arguments, shared: Int32, barrier_offset: int, group: Int32
    ) -> None:
        tiling = program.tiling
        if tiling.schedule != "cooperative":
            raise ValueError("an FP8 GEMM must be cooperative")
        self._program, self._arguments, self._stages = program, arguments, Stages(program)
        # After a shuffle, the assembler cannot work this address out again in every step.
        self._shared, self._group = cute.arch.make_warp_uniform(shared), group
        self._ring = DirectBarriers(tiling, self._shared + barrier_offset)
        self._down, self._across = tiling.rows // (2 * _ROWS), tiling.columns // fp8.BLOCK

    def run(self, job: Job, section: int, place: Place) -> Any:
        """The accumulators of one tile, in the order that one WGMMA of the whole tile would give."""
        total = cute.make_rmem_tensor(self._down * self._across * _REGISTERS, Float32)
        total.fill(0.0)
        cursor = Cursor(self._stages.count, job.position)
        for term in range(self._program.terms):
            count, following = self._k_tiles(job, term, place)
            load_scales = self._scale_loader(section, term, place)
            ahead = list(map(Variable, load_scales(following())))
            with loop(0, count):
                scales = [ptx.decode("float32", variable.get()) for variable in ahead]
                load = functools.partial(load_scales, following())
                for variable, bits in zip(ahead, self._add_stage(total, cursor.take(), scales, load)):
                    variable.set(bits)
        if self._program.by_expert:
            # The products are zero then, but their scales may be NaN.
            with when(self._has_no_tokens(place.expert)):
                total.fill(0.0)
        return total

    def _has_no_tokens(self, expert: Int32) -> Any:
        if self._program.by_expert == "rows":
            return expert >= self._experts()
        start, end = self._depth_tiles().tokens_of(expert)
        return start == end

    def _depth_tiles(self) -> DepthTiles:
        return DepthTiles(self._program, self._arguments)

    def _experts(self) -> Int32:
        return Int32(self._program.group(self._arguments.tensors).offsets[0].shape[0])

    def _k_tiles(self, job: Job, term: int, place: Place) -> tuple[Int32, Callable[[], Int32]]:
        """How many of a term's k-tiles the loader sends, and a function that gives their numbers in turn."""
        if self._program.skips == "depth":
            tiles = LiveTiles(self._program, self._arguments)
            tiles.rewind()
            return job.k_tiles, tiles.take
        count, latest = ceil_div(self._arguments.depths[term], fp8.BLOCK), Variable(-1)
        if self._program.by_expert == "depth":
            start, _ = self._depth_tiles().tokens_of(place.expert)
            count, latest = job.k_tiles, Variable(start // fp8.BLOCK - 1)
        elif self._program.skips == "rows" or self._program.by_expert:
            is_dead = job.k_tiles < all_k_tiles(self._program, self._arguments)
            count = ptx.select(is_dead, Int32(term == 0), count)

        def following() -> Int32:
            latest.set(latest.get() + 1)
            return latest.get()

        return count, following

    def _scale_loader(self, section: int, term: int, place: Place) -> Callable[[Int32], list[Int32]]:
        """It loads a k-tile's scales: those of the thread's rows, then of the tile's blocks of columns."""
        given = self._program.group(self._arguments.tensors)
        if self._program.scaling == "rows":
            rows = [place.row(row) for row in range(2 * self._down)]
        elif self._program.by_expert:
            rows = [self._depth_tiles().left_row(place.first_row, place.expert) // fp8.BLOCK]
        else:
            rows = [place.first_row // fp8.BLOCK]
        blocks = place.width // fp8.BLOCK
        wanted = [(given.left_scales[term], row) for row in rows] + [
            (terms[term], place.column_tile * blocks + block)
            for terms in given.sections[section].weight_scales
            for block in range(blocks)
        ]
        last = ceil_div(self._arguments.depths[term], fp8.BLOCK) - 1
        # Past the edge the operands are zero, and no result is kept.
        starts = [cutlass.min(index, Int32(x.shape[-1]) - 1) * Int32(x.stride[-1]) for x, index in wanted]
        for slot in range(len(rows), len(wanted)) if self._program.by_expert == "rows" else ():
            starts[slot] += cutlass.min(place.expert, self._experts() - 1) * Int32(wanted[slot][0].stride[0])
        # A scale that is the same in all lanes would move to a uniform register, and be waited for, at once.
        last += ptx.lane() & (last >> 31)

        def load(k: Int32) -> list[Int32]:
            k = cutlass.min(k, last)
            return [ptx.load_word(x, k * Int32(x.stride[-2]) + at) for (x, _), at in zip(wanted, starts)]

        return load

    def _add_stage(
        self, total: Any, stage: Any, held: Sequence[Float32], load: Callable[[], list[Int32]]
    ) -> list[Int32]:
        """`held` are this stage's scales. Returns the next one's, which `load` asks for during a product."""
        rows, columns = held[: -self._across], held[-self._across :]
        self._ring.wait(stage)
        self._stages.order_gathered_copies()
        pieces = list(itertools.product(range(self._down), range(self._across)))
        for number, (down, across) in enumerate(pieces):
            if number:
                # Or the assembler starts this product early, in registers that the last one has not freed.
                ptx.end_block(self._arguments.rows)
            product = self._start_product(stage.index, down, across)
            if number == 0:
                following = load()
            warpgroup.wait_group(0)
            if number == len(pieces) - 1:
                self._ring.release(stage)
            scales = [rows[(2 * down + half) % len(rows)] * columns[across] for half in (0, 1)]
            for index in range(_REGISTERS):
                slot = number * _REGISTERS + index
                total[slot] = ptx.ordered_fma(product[index], scales[index // 2 % 2], total[slot])
        return following

    def _start_product(self, stage: Int32, down: int, across: int) -> Any:
        stages, count, mma = self._stages, self._stages.count, _mma()
        a = stages.a_tile.at(self._shared, count)
        a = cute.local_tile(a, (_ROWS, fp8.BLOCK, count), (self._group * self._down + down, 0, 0))
        b = stages.b_tile().at(self._shared + stages.b_offset, count)
        b = cute.local_tile(b, (fp8.BLOCK, fp8.BLOCK, count), (across, 0, 0))
        a = mma.make_fragment_A(mma.get_slice(0).partition_A(a))
        b = mma.make_fragment_B(mma.get_slice(0).partition_B(b))
        product = cute.make_rmem_tensor(mma.partition_shape_C((_ROWS, fp8.BLOCK)), Float32)
        warpgroup.fence()
        for k in range(fp8.BLOCK // _STEP):
            step = _mma()
            step.set(warpgroup.Field.ACCUMULATE, k > 0)
            cute.gemm(step, product, a[None, None, k, stage], b[None, None, k, stage], product)
        warpgroup.commit_group()
        return product


def _mma() -> Any:
    element, major = ELEMENT_TYPES[fp8.BYTES], OperandMajorMode.K
    shape, source = (_ROWS, fp8.BLOCK, _STEP), warpgroup.OperandSource.SMEM
    operation = warpgroup.MmaF8Op(element, element, Float32, shape, source, major, major)
    return cute.make_tiled_mma(cute.make_mma_atom(operation))
