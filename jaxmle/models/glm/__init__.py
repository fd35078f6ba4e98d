"""Regression from a formula, with independent rows."""
