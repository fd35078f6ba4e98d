"""The gradient and the exact Hessian of a program from one sweep over its operations, in NumPy.

Differentiating a gradient once for each of p parameters costs p gradients. But the chain rule also gives

    Hessian = Σ over operations v = f(u₁, u₂, ...) of Σ J(uᵢ)' diag(v̄ ∂²f/∂uᵢ∂uⱼ) J(uⱼ),

where v̄ is the slope of the total in v, and J(u) is the Jacobian of u in the parameters. Linear operations add nothing,
and most Jacobians are a design or a few entries for each element. So each term is a block X'WX: for a matrix of linear
predictors, the components of a mixture, the layers of a network, or parameters that are looked up by a label.
"""
