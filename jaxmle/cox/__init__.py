"""Cox's proportional hazards: the risk sets, the partial likelihood on them, and its solver."""
