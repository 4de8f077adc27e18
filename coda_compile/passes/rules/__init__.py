"""Rewrites of a model's graph. Each matches, checks, and then emits."""
