"""The one regression: a row density of linear predictors, with normal random effects under covariances."""
