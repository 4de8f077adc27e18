"""Single instructions on registers and addresses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64
from cutlass._mlir.dialects import llvm

from coda_compile.ir import fp8
from coda_compile.ir.sizes import ITEM_BYTES

_CONSTRAINTS = {Float32: "f", Int32: "r", Int64: "l"}
_HALF_SUFFIXES = {"bfloat16": "bf16", "float16": "f16"}


def asm(text: str, results: Sequence[Any], *operands: Any, ordered: bool = False) -> list[Any]:
    """Inline PTX. An `ordered` instruction keeps its place among memory accesses."""
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in results] + [_CONSTRAINTS[type(x)] for x in operands]
    types = [kind.mlir_type for kind in results]
    returned = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    value = llvm.inline_asm(
        returned,
        [operand.ir_value() for operand in operands],
        text,
        ",".join(constraints + ["~{memory}"] * ordered),
        has_side_effects=ordered,
    )
    if len(results) > 1:
        return [kind(llvm.extractvalue(kind.mlir_type, value, [i])) for i, kind in enumerate(results)]
    return [kind(value) for kind in results]


def float_op(instruction: str, *operands: Float32) -> Float32:
    registers = ", ".join(f"${index}" for index in range(len(operands) + 1))
    return asm(f"{instruction}.f32 {registers};", [Float32], *operands)[0]


def ordered_fma(x: Float32, y: Float32, z: Float32) -> Float32:
    """It stays behind the wait for a WGMMA, which does not name the registers that it waits for."""
    return asm("fma.rn.f32 $0, $1, $2, $3;", [Float32], x, y, z, ordered=True)[0]


def select(condition: Boolean, chosen: Any, other: Any) -> Any:
    return type(chosen)(cutlass.select_(condition, chosen, other))


def shuffle(mode: str, value: Any, lane: Any) -> Any:
    return asm(f"shfl.sync.{mode}.b32 $0, $1, $2, 31, -1;", [type(value)], value, Int32(lane), ordered=True)[
        0
    ]


def ballot(condition: Boolean) -> Int32:
    """Bit `i` is set if the condition holds in lane `i`."""
    text = "{.reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1;}"
    return asm(text, [Int32], Int32(condition), ordered=True)[0]


def pack(dtype: str, even: Float32, odd: Float32) -> Int32:
    """Two columns rounded to a 16-bit type, in one register."""
    return asm(f"cvt.rn.{_HALF_SUFFIXES[dtype]}x2.f32 $0, $2, $1;", [Int32], even, odd)[0]


def pack_fp8(numbers: Sequence[Float32]) -> Int32:
    """Four numbers rounded to e4m3, with the first at the lowest address."""
    text = """{.reg .b16 h<2>; cvt.rn.satfinite.e4m3x2.f32 h0, $2, $1; cvt.rn.satfinite.e4m3x2.f32 h1, $4, $3;
    mov.b32 $0, {h0, h1};}"""
    return asm(text, [Int32], *numbers)[0]


def larger_sizes(first: Int32, second: Int32) -> Int32:
    """For each half of two bfloat16 pairs, the larger magnitude or a NaN, with any sign."""
    return asm("max.NaN.xorsign.abs.bf16x2 $0, $1, $2;", [Int32], first, second)[0]


def permute(first: Int32, second: Int32, selector: Any) -> Int32:
    """Each hex digit of the selector picks one of the eight bytes of two registers."""
    return asm("prmt.b32 $0, $1, $2, $3;", [Int32], first, second, Int32(selector))[0]


def decode(dtype: str, bits: Any, position: int = 0) -> Any:
    """The element at `position` of a loaded register, as the epilogue computes with it."""
    if dtype == "float32":
        return bits.bitcast(Float32)
    if dtype == "bfloat16":
        return (bits & Int32(-65536) if position else bits << 16).bitcast(Float32)
    if dtype == "float16":
        return asm(
            f"{{.reg .b16 h<2>; mov.b32 {{h0, h1}}, $1; cvt.f32.f16 $0, h{position};}}", [Float32], bits
        )[0]
    if dtype == fp8.BYTES:
        text = "{.reg .b16 h; cvt.u16.u32 h, $1; cvt.rn.f16x2.e4m3x2 $0, h;}"
        return decode("float16", asm(text, [Int32], bits)[0], position)
    if dtype == "bool":
        return (bits & (255 << 8 * position)) != 0
    if dtype == "int64":
        # An index beyond 32 bits names no column.
        return select(Int64(Int32(bits)) == bits, Int32(bits), Int32(-1))
    return bits


def load_global(dtype: str, address: Int64) -> Any:
    """One element's bits, for `decode`. Nothing waits for the load until then."""
    bits = 8 * ITEM_BYTES[dtype]
    return asm(f"ld.global.u{bits} $0, [$1];", [Int64 if bits == 64 else Int32], address, ordered=True)[0]


def load_word(tensor: Any, offset: Int32) -> Int32:
    """Like `load_global`, for a tensor of 4-byte elements whose offsets fit 32 bits."""
    text = "{.reg .b64 a; mad.wide.u32 a, $2, 4, $1; ld.global.u32 $0, [a];}"
    return asm(text, [Int32], Int64(tensor.iterator.toint()), Int32(offset), ordered=True)[0]


def load_word_or(tensor: Any, offset: Int32, is_wanted: Any, otherwise: int) -> Int32:
    text = f"""{{.reg .pred p; .reg .b64 a; setp.ne.b32 p, $3, 0; mad.wide.s32 a, $2, 4, $1;
    mov.b32 $0, {otherwise}; @p ld.global.u32 $0, [a];}}"""
    return asm(text, [Int32], Int64(tensor.iterator.toint()), offset, Int32(is_wanted), ordered=True)[0]


def copy_or_clear(target: Int32, source: Int64, is_wanted: Boolean) -> None:
    """Starts to copy 16 bytes to shared memory. Those that are not wanted are not read, and become zeros."""
    text = "{.reg .pred p; setp.eq.b32 p, $2, 0; cp.async.cg.shared.global [$0], [$1], 16, p;}"
    asm(text, [], target, source, Int32(is_wanted), ordered=True)


def arrive_after_copies(barrier: Int32) -> None:
    """The thread arrives once its earlier copies have landed."""
    asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", [], barrier, ordered=True)


def wait_for_copies() -> None:
    asm("cp.async.wait_all;", [], ordered=True)


def is_set(flag: Any) -> Boolean:
    """The value of a bool tensor with one element."""
    return decode("bool", load_global("bool", Int64(flag.iterator.toint())))


def store_global(dtype: str, address: Int64, value: Float32, enabled: Boolean) -> None:
    bits = value.bitcast(Int32) if dtype == "float32" else pack(dtype, value, value)
    text = f"{{.reg .pred p; setp.ne.b32 p, $2, 0; @p st.global.u{8 * ITEM_BYTES[dtype]} [$0], $1;}}"
    asm(text, [], address, bits, Int32(enabled), ordered=True)


def store_bytes(address: Int64, words: Sequence[Int32], count: Int32) -> None:
    """The first `count` bytes of two or four words. Only at a matrix's edge is that some but not all."""
    size = len(words)
    vector = ", ".join(f"${2 + index}" for index in range(size))
    copies = " ".join(f"mov.b32 w{index}, ${2 + index};" for index in range(size))
    shifts = " ".join(
        f"shf.r.wrap.b32 w{index}, w{index}, w{(index + 1) % size}, 8;" for index in range(size)
    )
    text = f"""{{.reg .pred p; .reg .b64 a; .reg .b32 n, w<{size}>;
    setp.ge.s32 p, $1, {4 * size}; @p st.global.v{size}.b32 [$0], {{{vector}}};
    setp.le.or.s32 p, $1, 0, p; @p bra done;
    mov.b64 a, $0; mov.b32 n, $1; {copies}
    again: .pragma "nounroll"; st.global.u8 [a], w0; {shifts}
    add.s64 a, a, 1; sub.s32 n, n, 1; setp.gt.s32 p, n, 0; @p bra again;
    done: }}"""
    asm(text, [], address, count, *words, ordered=True)


def store_words(address: Int64, words: Sequence[Int32], enabled: Boolean) -> None:
    vector = ", ".join(f"${2 + index}" for index in range(len(words)))
    text = f"{{.reg .pred p; setp.ne.b32 p, $1, 0; @p st.global.v{len(words)}.b32 [$0], {{{vector}}};}}"
    asm(text, [], address, Int32(enabled), *words, ordered=True)


def store_shared(address: Int32, bits: Int32) -> None:
    asm("st.shared.u32 [$0], $1;", [], address, bits, ordered=True)


def meet(warps: int) -> None:
    """For a cooperative tile or a memory pass. Uses named barrier 1; never call it in a ping-pong kernel."""
    asm(f"barrier.sync 1, {32 * warps};", [], ordered=True)


def count_up(counter: Int64, last: Int32) -> Int32:
    """Adds one atomically, or wraps from `last` to zero. Returns the old value."""
    text = "atom.relaxed.gpu.global.inc.u32 $0, [$1], $2;"
    return asm(text, [Int32], counter, Int32(last), ordered=True)[0]


def arrive_in_blocks(barrier: Int32, blocks: int) -> None:
    """One thread of the warp arrives on this barrier in each block of the cluster."""
    arrive = "mapa.shared::cluster.u32 a, $0, {}; @p mbarrier.arrive.shared::cluster.b64 _, [a];"
    arrivals = " ".join(map(arrive.format, range(blocks)))
    asm(f"{{.reg .pred p; .reg .b32 a; elect.sync _|p, -1; {arrivals}}}", [], barrier, ordered=True)


def send_to_block(block: Int32, address: Int32, barrier: Int32, words: Sequence[Int32]) -> None:
    """Stores four words in a block of the cluster. Its barrier, of one arrival, completes when they land."""
    text = """{.reg .b32 slot, sent;
    mapa.shared::cluster.u32 slot, $1, $0;
    mapa.shared::cluster.u32 sent, $2, $0;
    mbarrier.arrive.expect_tx.shared::cluster.b64 _, [sent], 16;
    st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [slot], {$3, $4, $5, $6}, [sent];}"""
    asm(text, [], block, address, barrier, *words, ordered=True)


def load_shared_words(address: Int32) -> list[Int32]:
    return asm("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", [Int32] * 4, address, ordered=True)


def load_matrices(address: Int32) -> list[Int32]:
    text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
    return asm(text, [Int32] * 4, address, ordered=True)


def store_matrices(address: Int32, registers: Sequence[Int32], transposed: bool = False) -> None:
    text = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 [$0], {{$1, $2, $3, $4}};"
    asm(text, [], address, *registers, ordered=True)


def load_shared_pair(dtype: str, address: Int32) -> list[Int32]:
    """Two adjacent float32 or one-byte elements."""
    if dtype == "float32":
        return asm("ld.shared.v2.b32 {$0, $1}, [$2];", [Int32] * 2, address, ordered=True)
    return asm("ld.shared.u16 $0, [$1];", [Int32], address, ordered=True) * 2


def store_shared_pair(dtype: str, address: Int32, even: Any, odd: Any) -> None:
    if dtype == "float32":
        asm("st.shared.v2.f32 [$0], {$1, $2};", [], address, even, odd, ordered=True)
    elif dtype == fp8.BYTES:
        text = "{.reg .b16 h; cvt.rn.satfinite.e4m3x2.f32 h, $2, $1; st.shared.b16 [$0], h;}"
        asm(text, [], address, even, odd, ordered=True)
    else:
        bits = select(even, Int32(1), Int32(0)) | select(odd, Int32(256), Int32(0))
        asm("st.shared.u16 [$0], $1;", [], address, bits, ordered=True)


def lane() -> Int32:
    """The lane's number, read afresh: what follows from it is then not kept in registers from earlier."""
    return asm("mov.u32 $0, %laneid;", [Int32], ordered=True)[0]


def afresh(value: Int32) -> Int32:
    """The same number. What follows from it is not moved out of a loop, where it would hold registers."""
    return asm("mov.u32 $0, $1;", [Int32], value, ordered=True)[0]


def end_block(positive: Int32) -> None:
    """A loop that never repeats. The assembler moves no work across it, which would cost registers."""
    text = "{.reg .pred p; again: setp.lt.s32 p, $0, 0; @p nanosleep.u32 1; @p bra again;}"
    asm(text, [], positive, ordered=True)
