"""Maximization and its verdict, in pure JAX."""
