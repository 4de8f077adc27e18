"""Rules for the head and its loss."""
