"""Every key that we put into `node.meta`, with the main modules that write it and read it."""

PREFIX = "coda_"

# Emitter.as_glue -> leftovers, launches, short_sums. A launch, or a small node that prepares its operands
# or finishes its results. It is not reported as a memory pass or fused. Its short sums stay in one kernel.
GLUE = "coda_glue"
# exponent, top_k -> launches, region, row_copies. An `index_put` of a few elements in each row, which may
# overwrite the launch's result.
IN_PLACE = "coda_in_place"

# chunked, row_copies -> gemm_groups, region, weight_gradients. A GEMM that must run in its turn, to free
# its operands.
KEEP_APART = "coda_keep_apart"
# row_copies -> gemms. A wgrad that runs in the forward pass.
EARLY_WEIGHT_GRADIENT = "coda_early_weight_gradient"
# weight_gradients, row_copies -> gemms. A GEMM that our kernel should run, even with no epilogue.
NEEDS_OUR_KERNEL = "coda_needs_our_kernel"
# sliced -> gemms, row_chunks. A wgrad over some of the rows, which our kernel adds up without rounding it.
SHARE = "coda_share"
# scale -> products, shift. A product or sum that stands for a GEMM's result, and is never taken apart.
GEMM_RESULT = "coda_gemm_result"
# adjoint -> exponent, memory_passes. A row sum that gives a norm's backward statistic.
STATISTIC = "coda_statistic"

# choice -> operands, saved. On a GEMM, and whatever replaces it: "" for FP8, or why it stays as it is.
WHY_NOT_FP8 = "coda_why_not_fp8"

# closed_forms -> closed_forms, exponent. `where(labels == columns, value, 0)`.
ONE_HOT = "coda_one_hot"
# closed_forms -> exponent. On a sum in closed form: the name of the matrix that it is the sum of.
ROW_SUM_OF = "coda_row_sum_of"
# row_chunks -> row_chunks, chunked, exponent. A head that will run in chunks of rows: its region's number.
IN_ROW_CHUNKS = "coda_in_row_chunks"
# logits -> adjoint. A head's GEMM whose result the backward pass will read in 16 bits.
ROUNDED_LOGITS = "coda_rounded_logits"
# logits -> memory_passes. A head's stored result.
LOGITS = "coda_logits"
# exponent -> speculation. A `where` whose condition is nearly always false, and the GEMM that it depends on.
LIKELY_FALSE = "coda_likely_false"

# rounding, choices -> elementwise, repeatable. A step that epilogues and Inductor both compute to float32's
# accuracy.
PRECISE = "coda_precise"
# recompute -> recompute, budget. We, and not the user's checkpointing, ask the partitioner to save it.
ADVISED = "coda_advised"
# disguise -> disguise. A node that has another target while Inductor's joint patterns run.
HIDDEN = "coda_hidden"

# On a joint graph's output node.
# budget -> budget, mutation. Under a memory budget: the graph as it was before the rules.
ORIGINAL_GRAPH = "coda_original_graph"
# mutation -> mutation. The inputs and outputs that the backward pass read before the rules.
READ_BY_EAGER = "coda_read_by_eager"

# fuse, mutation -> leftovers. Why no epilogue took a node.
REASON = "coda_reason"
# labels -> names, obstacles, for the report alone. The user's word for the arithmetic that a node is a part
# of, such as "RMSNorm".
IDIOM = "coda_idiom"
# fuse -> leftovers. On a memory pass of ours: the operations that it took over, and their idioms.
PASS_OPS = "coda_pass_ops"
