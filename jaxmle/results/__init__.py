"""Estimates, tables and summaries."""
