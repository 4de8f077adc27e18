"""Reasons that passes give word for word, so that `advice` can tell them apart."""

BATCHED = "the GEMM is batched, and the kernels take two-dimensional ones"
GROUPED = "the GEMM is grouped, and coda.fuse_experts is off"
LOOPED_EXPERTS = "the experts run in a Python loop inside an operator, which waits for the host"
SCALED = "the GEMM is scaled, as in FP8 training, and the kernels take bfloat16 or float16"
QUANTIZED = "the GEMM has integer operands, and the kernels take bfloat16 or float16"
CONVOLUTION = "a convolution gets no epilogue"
UNFUSED_ATTENTION = "no fused kernel of torch's takes this attention, so it runs as batched GEMMs"
ATTENTION_OFF_GPU = (
    "attention runs as batched GEMMs on this device; on a GPU, torch may have one kernel for it"
)
LOGITS_RETURNED = "the caller gets the logits, so they are stored and take a gradient of their own"
LOSS_OUTSIDE = "the caller gets this wide result, and no loss in the graph uses it"
LOGITS_CROSS_A_BREAK = "a graph break makes the logits leave their graph, so they are stored"
NO_KERNELS = "the portable target has no kernels of its own"
