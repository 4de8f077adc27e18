"""The commands of `python -m coda_compile`."""
