"""Grids, and their partition into index tables."""
