"""Maximum likelihood and REML for any JAX log-likelihood."""
