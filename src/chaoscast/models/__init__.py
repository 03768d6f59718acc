"""Model parameters as plain arrays."""
