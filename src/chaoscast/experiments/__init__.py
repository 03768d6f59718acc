"""The demo and the papers' experiments, written on the public API."""
