"""The CuTeDSL kernels. Only compile workers import this package."""
