"""Graph in, graph out. Nothing here imports cutlass."""
