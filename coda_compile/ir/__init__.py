"""The description of a launch, and the interface of a target: all that passes and kernels share."""
