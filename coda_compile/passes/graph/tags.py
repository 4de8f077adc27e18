"""Every key that we put into `node.meta`. `pipeline.py` says who writes each; any pass may write GLUE."""

PREFIX = "coda_"

# Ours, and no part of the user's arithmetic: a launch, or a small node that prepares or finishes one.
GLUE = "coda_glue"
IN_PLACE = "coda_in_place"  # an `index_put` of a few elements in each row, which may overwrite its operand
KEEP_APART = "coda_keep_apart"  # a GEMM that must run in its turn, to free its operands
EARLY_WEIGHT_GRADIENT = "coda_early_weight_gradient"  # a wgrad that runs in the forward pass
NEEDS_OUR_KERNEL = "coda_needs_our_kernel"  # a GEMM that our kernel runs even with no epilogue
SHARE = "coda_share"  # a wgrad over some of the rows, which our kernel adds up without rounding it
GEMM_RESULT = "coda_gemm_result"  # a product or sum that stands for a GEMM's result, and is never opened
STATISTIC = "coda_statistic"  # a row sum that gives a norm's backward statistic
WHY_NOT_FP8 = "coda_why_not_fp8"  # on a GEMM, and whatever replaces it: the reason, or "" for FP8
ONE_HOT = "coda_one_hot"  # `where(labels == columns, value, 0)`
ROW_SUM_OF = "coda_row_sum_of"  # on a sum in closed form: the name of the matrix that it is the sum of
ROUNDED_LOGITS = "coda_rounded_logits"  # a head whose result the backward pass will read in 16 bits
SUMMED_BY_ENTRY = "coda_summed_by_entry"  # an `index_put` that adds at most one nonzero row to each entry
LOGITS = "coda_logits"  # a head's stored result
LIKELY_FALSE = "coda_likely_false"  # a `where` whose condition seldom holds, and the GEMM that decides it
PRECISE = "coda_precise"  # a step that epilogues and Inductor both compute to float32's accuracy
ADVISED = "coda_advised"  # it is saved on our advice, which checkpointing and a budget override
HIDDEN = "coda_hidden"  # it has another target while Inductor's joint patterns run

# On a joint graph's output node.
ORIGINAL_GRAPH = "coda_original_graph"  # under a memory budget: the graph as it was before the rules
READ_BY_EAGER = "coda_read_by_eager"  # the inputs and outputs that the backward pass read before the rules

# On a node of Dynamo's graph.
HUB_LAYER = "coda_hub_layer"  # the kind of layer whose own code, and not a Hub kernel, gave this result

# On the module of Dynamo's graph.
FOLLOWS_A_WAIT = "coda_follows_a_wait"  # the host waits for the GPU before each call

# On the module of a forward or a backward graph.
STEERING = "coda_steering"  # its nodes' tags as text, for Inductor's cache key

# On a backward graph's output node.
WEIGHTS = "coda_weights"  # the positions of the gradients that are of parameters

# For the report alone.
REASON = "coda_reason"  # why no epilogue took a node
IDIOM = "coda_idiom"  # the user's word for the arithmetic that a node is a part of, such as "RMSNorm"
PASS_OPS = "coda_pass_ops"  # on a memory pass of ours: the operations that it took over, and their idioms
FOR_THE_REPORT = (REASON, IDIOM, PASS_OPS)
