"""Marginal means over a reference grid, their comparisons, and average marginal effects over the rows."""
