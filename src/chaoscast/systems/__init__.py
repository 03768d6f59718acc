"""Equations and their integrators."""
