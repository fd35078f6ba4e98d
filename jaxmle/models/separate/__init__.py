"""Fits of one formula to many variants of its table: to each group of rows, or with a column that changes."""
