"""Tools to read and edit FX graphs. They know no rule."""
