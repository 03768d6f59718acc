"""The GPU back end, written on the array API so that tests can run it without a GPU."""
