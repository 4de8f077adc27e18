"""Running a graph on packed rows: what happens in each call, around the graphs of `passes/padding/`."""
