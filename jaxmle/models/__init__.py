"""The ready-made models, `lmm`, `glm`, `glmm` and `distribution`, and what their fits report."""
