"""Linear algebra and special functions."""
