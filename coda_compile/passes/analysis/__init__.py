"""Questions about a graph that take a walk over it. They change nothing."""
