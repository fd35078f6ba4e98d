"""How well a regression fits: its residuals, checks by simulation, and the influence of rows and groups."""
