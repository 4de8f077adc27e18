"""`coda::wide_product`: a product of 16-bit matrices that is not rounded to 16 bits."""

import torch
from torch import Tensor

from coda_compile.ops.library import define


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return (
            torch.mm(left, right, out_dtype=torch.float32) if left.is_cuda else left.float() @ right.float()
        )


def _result(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1], dtype=torch.float32)


wide_product = define("wide_product(Tensor left, Tensor right) -> Tensor", _multiply, _result)
