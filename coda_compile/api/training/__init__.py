"""`prepare` and its parts, which change a model so that its training steps compile themselves."""
