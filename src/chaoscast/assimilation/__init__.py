"""The ensemble filter and smoother, and the estimation of a model from noisy observations."""
