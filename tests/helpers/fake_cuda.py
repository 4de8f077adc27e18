"""Inductor's code for an H100, on any machine. The tensors are fake, and nothing is run."""

import contextlib
import re
import types
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import fake_tensor_prop
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx


@contextlib.contextmanager
def h100():
    """What Inductor asks about the device."""
    properties = types.SimpleNamespace(
        name="NVIDIA H100",
        major=9,
        minor=0,
        multi_processor_count=132,
        regs_per_multiprocessor=2**16,
        max_threads_per_multi_processor=2048,
        warp_size=32,
    )
    answers = [
        (torch.cuda, "get_device_properties", properties),
        (CudaInterface, "get_device_properties", properties),
        (CudaInterface.Worker, "get_device_properties", properties),
        (torch.utils._triton, "triton_hash_with_backend", ""),
        (triton_helpers, "set_driver_to_gpu", None),
        (torch._inductor.scheduler, "has_triton", True),
    ]
    with contextlib.ExitStack() as patches:
        for owner, name, answer in [] if torch.cuda.is_available() else answers:
            patches.enter_context(mock.patch.object(owner, name, lambda *args, x=answer, **kwargs: x))
        yield


def code_of(function, inputs, mode, visible=()):
    """`visible` numbers the outputs that a user sees. The others are as if saved for the backward pass."""
    with h100():
        with mode, enable_python_dispatcher():
            module = make_fx(function, select_decomp_table())(*inputs)
        module.graph.eliminate_dead_code()
        module.recompile()
        fake_tensor_prop(module, inputs)
        end = module.graph.output_node()
        if visible:
            strides = [x.meta["val"].stride() for x in end.args[0]]
            end.meta.update(user_visible_output_idxs=visible, original_output_strides=strides)
        lowering = GraphLowering(module, inputs, shape_env=mode.shape_env)
        with V.set_fake_mode(mode), V.set_graph_handler(lowering), V.set_debug_handler(DebugContext()):
            lowering.run(*inputs)
            return lowering.codegen()[0].value


def build_triton_kernels(code):
    """Returns their number."""
    kernels = re.findall(r"(from \S+ import triton_helpers.*?\ndef (triton_\w+)\(.*?\n)(?=\S)", code, re.S)
    imports = (
        "import os, triton, triton.language as tl\nfrom torch._inductor.runtime.runtime_utils import *\n"
    )
    with h100():
        for source, name in kernels:
            kernel = getattr(PyCodeCache.load(imports + source), name)
            kernel._precompile_config(kernel.configs[0])
    return len(kernels)
