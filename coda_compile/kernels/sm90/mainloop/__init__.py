"""Loading a tile's operands into shared memory, and multiplying them."""
