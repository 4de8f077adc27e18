"""Passes that only tell the user something. No rule or launch depends on them."""
