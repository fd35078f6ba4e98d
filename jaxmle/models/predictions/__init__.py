"""What a fit says of rows and groups: predictions, survival curves and simulated responses."""
