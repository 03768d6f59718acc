"""Fitting readouts: the regression, its solvers, and transfer."""
