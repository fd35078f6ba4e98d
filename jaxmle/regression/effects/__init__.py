"""The algebra of random effects that all solvers share: their design, prior, information and posterior."""
