"""Runs a kernel's register code on the CPU. A register is an array with an element for each of 256 threads.

The warps go in lockstep. Shared memory still reports what only that would make right: a byte that one warp
writes and another touches with no barrier in between.
"""

import inspect
import math
import operator
import re
from types import SimpleNamespace

import numpy as np
import torch

from coda_compile.kernels.sm90 import ptx
from coda_compile.kernels.sm90.epilogue.values import Value
from coda_compile.kernels.sm90.place import Place

THREADS = np.arange(256, dtype=np.int32)


class Register(np.ndarray):
    def bitcast(self, kind):
        return self.view(np.float32 if kind.__name__ == "Float32" else np.int32)


def register(values, dtype=None):
    return np.broadcast_to(np.asarray(values, dtype), THREADS.shape).copy().view(Register)


def Float32(value):
    return register(value, np.float32)


def Int32(value):
    return register(value, np.int32)


def Boolean(value):
    return register(value, bool)


def _rounded_bits(x, dtype):
    bits = torch.from_numpy(np.array(x)).to(dtype).view(torch.int16 if dtype.itemsize == 2 else torch.uint8)
    return Int32(bits.int().numpy() & 0xFFFF)


def address(tensor, dtype, *indices):
    return Int32(tensor.start + tensor.item * sum(map(operator.mul, indices, tensor.stride)))


def in_memory(x):
    return SimpleNamespace(
        start=x.storage_offset() * x.element_size(), item=x.element_size(), stride=x.stride()
    )


def tile_of(x, row_tile, column_tile, blocks, ragged):
    """A tile's place in the matrix `x`, and its part of `x` as a value."""
    (rows, columns), warp, width = x.shape, Int32(THREADS // 32), 256
    first_row = row_tile * 128 * blocks + (warp >> 2) * 64 * blocks + (warp & 3) * 16
    in_range = register(row_tile * 128 * blocks < rows and column_tile * width < columns)
    at = rows, columns, first_row, blocks, width, ragged, column_tile
    place = Place(*at, None, in_range, warp, 1024, Int32(THREADS % 32))
    # An epilogue may compute anything past the edge.
    padded = np.pad(x.numpy(), (0, 768), constant_values=math.nan)
    return place, Value(lambda row, column: Float32(padded[place.row(row), place.thread_column + column]))


class _Variable:
    def __init__(self, value):
        self.set(value)

    def get(self):
        return self._value

    def set(self, value):
        self._value = Int32(value)


def in_python(module, **names):
    """A copy of a kernel's module, whose loops and integers are Python's and NumPy's."""
    source = re.sub(r"with loop\((.*)\) as (\w+):", r"for \2 in loop(\1):", inspect.getsource(module))
    made = {"__name__": module.__name__}
    exec(source, made)
    made.update(
        loop=lambda *bounds: range(*(Int32(x)[0] for x in bounds)),
        cutlass=SimpleNamespace(min=np.minimum, max=np.maximum),
        cute=SimpleNamespace(arch=SimpleNamespace(popc=lambda x: Int32(np.bitwise_count(x.view(np.uint32))))),
        **{"Int32": Int32, "Int64": Int32, "Variable": _Variable} | names,
    )
    return SimpleNamespace(**made)


class Machine:
    """Its methods stand in for those of `ptx`."""

    def __init__(self, monkeypatch, size):
        self.memory, self.shared = np.full(size, 255, np.uint8), np.zeros(2**15, np.uint8)
        self.meet(8)
        for name in filter(lambda name: hasattr(ptx, name) and name[0] != "_", dir(self)):
            monkeypatch.setattr(ptx, name, getattr(self, name))

    def lane(self):
        return Int32(THREADS % 32)

    def select(self, condition, chosen, other):
        return register(np.where(condition, chosen, other), chosen.dtype)

    def shuffle(self, mode, value, lane):
        return value[{"bfly": THREADS ^ lane, "idx": THREADS & -32 | lane & 31}[mode]]

    def ballot(self, condition):
        return Int32(np.packbits(condition, bitorder="little").view(np.int32).repeat(32))

    def load_global(self, dtype, address):
        assert dtype == "int32" and (address >= 0).all()
        return Int32(self.memory.view(np.int32)[address // 4])

    def float_op(self, name, *operands):
        meanings = {"max": np.maximum, "min": np.fmin}
        meanings |= {"abs": np.abs, "rcp.approx.ftz": np.reciprocal, "fma.rn": lambda x, y, z: x * y + z}
        return Float32(meanings[name](*(x.astype(np.float64) for x in operands)))

    def pack(self, dtype, even, odd):
        return _rounded_bits(even, torch.bfloat16) | _rounded_bits(odd, torch.bfloat16) << 16

    def pack_fp8(self, numbers):
        return sum(
            _rounded_bits(x.clip(-448, 448), torch.float8_e4m3fn) << 8 * i for i, x in enumerate(numbers)
        )

    def larger_sizes(self, first, second):
        low, high = (np.maximum(first >> shift & 0x7FFF, second >> shift & 0x7FFF) for shift in (0, 16))
        return low | high << 16 | (first ^ second) & -0x7FFF8000

    def permute(self, first, second, selector):
        both = np.stack([np.asarray(first), np.asarray(second)], 1).view(np.uint8)
        picks = np.asarray(Int32(selector))[:, None] >> np.arange(0, 16, 4) & 7
        return Int32(np.take_along_axis(both, picks, 1).view(np.int32)[:, 0])

    def decode(self, dtype, bits, position=0):
        return (bits if dtype == "float32" else bits >> 16 * position << 16).view(np.float32)

    def meet(self, warps):
        self._writers, self._readers = (np.zeros(len(self.shared), np.int32) for _ in range(2))

    def _touch(self, address, size, own, *conflicting):
        assert (address % size == 0).all()
        places, warps = np.asarray(address)[:, None] + np.arange(size), (1 << THREADS // 32)[:, None]
        np.bitwise_or.at(own, places, warps)
        assert not any((other[places] & ~warps).any() for other in conflicting), "a race in shared memory"
        return places

    def _store_shared(self, address, data):
        self.shared[self._touch(address, data.shape[1], self._writers, self._writers, self._readers)] = data

    def store_shared(self, address, bits):
        self._store_shared(address, np.asarray(bits)[:, None].view(np.uint8))

    def store_matrices(self, address, registers, transposed=False):
        """A register is one 8 x 8 matrix of each warp, and each lane has the address of one row."""
        matrices = np.stack([np.asarray(x).view(np.int16).reshape(-1, 8, 8) for x in registers], 1)
        rows = (matrices.swapaxes(2, 3) if transposed else matrices).reshape(-1, 8)
        self._store_shared(address, np.ascontiguousarray(rows).view(np.uint8))

    def load_shared_words(self, address):
        words = self.shared[self._touch(Int32(address), 16, self._readers, self._writers)].view(np.int32)
        return list(map(Int32, words.T))

    def store_bytes(self, address, words, count):
        data = np.stack([np.asarray(word) for word in words], 1).view(np.uint8)
        assert (address[count > 0] % data.shape[1] == 0).all()
        wanted = np.arange(data.shape[1]) < np.asarray(count)[:, None]
        self.memory[(np.asarray(address)[:, None] + np.arange(data.shape[1]))[wanted]] = data[wanted]

    def store_words(self, address, words, enabled):
        self.store_bytes(address, words, Int32(enabled) * 4 * len(words))

    def store_global(self, dtype, address, value, enabled):
        self.store_words(address, [value], enabled)
