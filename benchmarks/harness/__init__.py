"""How the benchmarks run: workers that take turns on a GPU, and their results."""
