"""Choosing unset settings by closed-loop validation."""
