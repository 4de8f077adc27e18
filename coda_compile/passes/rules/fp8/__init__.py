"""`coda.precision="fp8"`: which GEMMs take it, what is saved in it, and how their operands get there."""
