"""Whether two functions of tensors are equal."""
