"""Threads, memory limits, Dask clusters and progress reporting."""
