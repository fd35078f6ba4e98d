"""Find, from a traced function alone, which latents its Hessian couples, and in what order to eliminate them."""
