"""Cutting Dynamo's graph so that each kind of repeated block compiles once."""
