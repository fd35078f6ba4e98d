"""One factorization for a symmetric matrix of any sparsity: `symbolic.analyse` once, then `cholesky.factorize`."""
