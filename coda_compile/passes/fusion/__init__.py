"""Grows each GEMM's epilogue, judges it, and puts the launch into the graph."""
