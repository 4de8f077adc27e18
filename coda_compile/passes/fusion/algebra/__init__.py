"""Cheaper forms of an epilogue's arithmetic."""
