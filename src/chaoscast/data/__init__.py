"""Conversion between users' objects and `Dataset`, schema checks and preprocessing."""
