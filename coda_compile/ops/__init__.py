"""The `coda::` operators that passes put into graphs, and their lowering in Inductor."""

from coda_compile.ops import lowering as lowering
