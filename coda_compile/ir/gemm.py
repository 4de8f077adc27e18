"""The form of a launch's GEMM: how each operand lies in memory, and which tokens it takes."""

from typing import Literal, NamedTuple


class Side(NamedTuple):
    """The left operand, or the weights.

    FP8 is K-major. A weight has scales [K / 128, N / 128], and a left operand [K / 128, M] ("fp8-rows") or
    [K / 128, M / 128].

    A table stands in for an operand that is gathered. Token `i` is the table's token `indices[i]`, or zeros
    if there is no such one. Its tokens take a multiple of 16 bytes.
    """

    format: Literal["k-major", "mn-major", "fp8-rows", "fp8-blocks"] = "k-major"
    is_gathered: bool = False

    @property
    def is_k_major(self) -> bool:
        return self.format != "mn-major"


class Tokens(NamedTuple):
    """They run along M ("rows") or, in a wgrad, along K ("depth").

    "live" has a flag for each block of them. The GEMM may leave out any of the products of a block whose flag
    is clear, so those must be zero or unwanted.

    "grouped" has offsets [E], and expert `e` takes the tokens up to `offsets[e]`. Along M, weights and their
    scales are stacks of E, and rows past the last offset have products of zero. Along K, the left operand is
    [M / E, K], and the experts' results lie one under the other. In FP8, such offsets are first rounded down
    to whole blocks. No epilogue combines different rows.
    """

    schedule: Literal["dense", "live", "grouped"] = "dense"
    axis: Literal["rows", "depth"] = "rows"
