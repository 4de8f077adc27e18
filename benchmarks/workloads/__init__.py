"""What the benchmarks run: models, batches, losses, loops and single kernels."""
