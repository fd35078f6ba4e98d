"""What `lmm` and `glmm` share: grouping factors, their effects given the data, and variance components."""
