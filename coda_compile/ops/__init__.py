"""The `coda::` operators that passes put into graphs, and their lowering in Inductor."""

from coda_compile.ops import flex_lowering as flex_lowering
from coda_compile.ops import lowering as lowering
from coda_compile.ops import sinks as sinks
