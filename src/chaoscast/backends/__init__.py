"""Engines that run a model on a CPU, a GPU or a Dask cluster."""
