"""Linear mixed models: the data are reduced once, and the coefficients and sigma are profiled out."""
