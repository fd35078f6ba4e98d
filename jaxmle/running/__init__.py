"""Compiling programs and running them over datasets, rows and devices."""
