"""Benchmarks of whole training steps (`step`), one layer (`layer`) and single kernels (`kernels`)."""
