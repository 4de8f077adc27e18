"""Matrices that move between global and shared memory by TMA."""

from __future__ import annotations

from typing import Any

import cutlass
from cutlass import Int32, cute
from cutlass.cute.nvgpu import cpasync, warpgroup

from coda_compile.ir.sizes import ITEM_BYTES

ELEMENT_TYPES = {
    "bfloat16": cutlass.BFloat16,
    "float16": cutlass.Float16,
    "float32": cutlass.Float32,
    "bool": cutlass.Uint8,
    "uint8": cutlass.Float8E4M3FN,
    "int32": cutlass.Int32,
    "int64": cutlass.Int64,
}


def shared_pointer(element_type: Any, address: Int32, alignment: int) -> Any:
    return cute.make_ptr(element_type, address, cute.AddressSpace.smem, assumed_align=alignment)


class SharedTile:
    """The swizzled layout of a `shape` tile, contiguous along `major`, in slabs of `slab` elements."""

    def __init__(self, dtype: str, shape: tuple[int, int], major: int = 1, slab: int | None = None) -> None:
        self.dtype, self.shape, self.major = dtype, shape, major
        row_bytes = (slab or shape[major]) * ITEM_BYTES[dtype]
        self._swizzle = next(span for span in (128, 64, 32) if row_bytes % span == 0)

    def layout(self, *stages: int) -> Any:
        kind = getattr(warpgroup.SmemLayoutAtomKind, f"{'K' if self.major else 'MN'}_SW{self._swizzle}")
        atom = warpgroup.make_smem_layout_atom(kind, ELEMENT_TYPES[self.dtype])
        order = (0, 1, 2) if self.major else (1, 0, 2)
        return cute.tile_to_shape(atom, (*self.shape, *stages), order[: 2 + len(stages)])

    def at(self, address: Int32, *stages: int) -> Any:
        layout = self.layout(*stages)
        pointer = shared_pointer(ELEMENT_TYPES[self.dtype], address, 8 * self._swizzle)
        return cute.make_tensor(cute.recast_ptr(pointer, layout.inner), layout.outer)

    def describe(self, matrix: Any, store: bool = False, sharers: int = 1) -> tuple[Any, Any]:
        """On the host: the descriptor with which `sharers` blocks move such tiles of a matrix together."""
        if store:
            operation = cpasync.CopyBulkTensorTileS2GOp()
        elif sharers > 1:
            operation = cpasync.CopyBulkTensorTileG2SMulticastOp()
        else:
            operation = cpasync.CopyBulkTensorTileG2SOp()
        pointer = cute.make_ptr(
            ELEMENT_TYPES[self.dtype], matrix.iterator.toint(), cute.AddressSpace.gmem, assumed_align=16
        )
        typed = cute.make_tensor(pointer, matrix.layout)
        atom, coordinates = cpasync.make_tiled_tma_atom(operation, typed, self.layout(), self.shape, sharers)
        return atom, coordinates

    def load(
        self,
        descriptor: tuple[Any, ...],
        origin: tuple[Any, ...],
        address: Int32,
        barrier: Any,
        share: tuple[Any, int, Any] = (0, 1, None),
    ) -> None:
        """`share` is this block's rank among those that want the tile, their number, and their mask."""
        rank, sharers, mask = share
        shared, source = self._partition(descriptor, origin, address, rank, sharers)
        multicast = {"mcast_mask": mask} if sharers > 1 else {}
        cute.copy(descriptor[0], source, shared, tma_bar_ptr=barrier, **multicast)

    def store(self, descriptor: tuple[Any, ...], origin: tuple[Any, ...], address: Int32) -> None:
        cute.copy(descriptor[0], *self._partition(descriptor, origin, address, 0, 1))

    def _partition(
        self, descriptor: tuple[Any, ...], origin: tuple[Any, ...], address: Int32, rank: Any, sharers: int
    ) -> Any:
        atom, coordinates = descriptor[:2]
        if len(origin) == 3:  # one matrix of a stack
            coordinates, origin = coordinates[None, None, origin[2]], origin[:2]
        tile = cute.local_tile(cute.domain_offset(origin, coordinates), self.shape, (0, 0))
        shared, matrix = cute.group_modes(self.at(address), 0, 2), cute.group_modes(tile, 0, 2)
        return cpasync.tma_partition(atom, rank, cute.make_layout(sharers), shared, matrix)
