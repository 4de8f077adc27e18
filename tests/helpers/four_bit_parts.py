"""4-bit GEMMs for random graphs, and their near misses. A test skips where its library is missing."""

import pytest
import torch
import torch.nn.functional as F


def _of_bitsandbytes(product):
    def make(matrix, pick):
        bnb = pytest.importorskip("bitsandbytes")
        packed, state = bnb.functional.quantize_4bit(
            matrix,
            blocksize=pick.choice([32, 64, 256, 4096]),
            quant_type=pick.choice(["nf4", "fp4"]),
            compress_statistics=pick.random() < 0.5,
            quant_storage=pick.choice([torch.uint8, torch.bfloat16, torch.float32]),
        )
        return product(
            lambda x, b=None: bnb.matmul_4bit(x, packed, state, bias=b),
            lambda: bnb.functional.dequantize_4bit(packed, state),
        )

    return make


def _function(forward, backward):
    """`forward` takes the layer's result, and `backward` the gradient and the dequantised weight."""

    def product(linear, dequantised):
        class Product(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return forward(linear(x))

            @staticmethod
            def backward(ctx, gradient):
                return backward(gradient, dequantised())

        return lambda x, b: Product.apply(x) + b

    return _of_bitsandbytes(product)


def _of_torchao(product):
    def make(matrix, pick):
        library = pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor")
        weight = library.to_nf4(matrix, pick.choice([16, 64]), pick.choice([2, 16]))
        return lambda x, b: product(x, weight, b)

    return make


def _merged_in_place(x, w, b):
    own = w.to(x.dtype)
    own.diagonal().add_(1)
    return F.linear(x, own, b)


# Each makes `gemm(x, bias)` of a float32 matrix and a source of random choices.
OPENED = {
    "bitsandbytes": _of_bitsandbytes(lambda linear, dequantised: linear),
    "a plain Function": _function(lambda y: y, lambda dy, w: dy @ w),
    "torchao": _of_torchao(F.linear),
}
NEAR_MISSES = {
    "a scaled result": _function(lambda y: y * 2, lambda dy, w: dy @ w),
    "a steeper gradient": _function(lambda y: y, lambda dy, w: dy @ (w * 2)),
    "a transposed gradient": _function(lambda y: y, lambda dy, w: dy @ w.t()),
    "a transposed weight": _of_torchao(lambda x, w, b: F.linear(x, w.to(x.dtype).t(), b)),
    "a rounded weight": _of_torchao(lambda x, w, b: F.linear(x, w.to(torch.bfloat16).to(x.dtype), b)),
    "merged in place": _of_torchao(_merged_in_place),
}
