"""What only works around Inductor, its partitioner, or a kernel that it calls."""
