"""A hand-written likelihood whose predictors stand beside latents or many parameters, so that JAX traces it whole."""
