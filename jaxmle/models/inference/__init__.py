"""How well a regression's estimates are known: standard errors, degrees of freedom, tests, profiles and bootstraps."""
