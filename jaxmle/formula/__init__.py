"""From a formula in lme4's syntax and a table to the arrays of a regression."""
