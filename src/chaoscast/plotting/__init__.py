"""Plots, comparison tables and HTML reports."""
