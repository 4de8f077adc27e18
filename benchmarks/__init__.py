"""Each module here is a command. `workloads` holds what they run, and `harness` how they run it."""
