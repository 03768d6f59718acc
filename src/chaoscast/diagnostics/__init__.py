"""Statistics of attractors and forecasts, with confidence intervals."""
