"""Covariances of random effects and of residuals."""
