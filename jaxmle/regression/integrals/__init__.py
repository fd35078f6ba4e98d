"""The integral over the random effects, for any density: Laplace's approximation, its check, and quadrature."""
