"""Maximum likelihood and REML for any JAX log-likelihood.

`fit` and `fit_many` maximize a log-likelihood that you write. `lmm`, `glm`, `glmm` and `distribution` build ready-made
models, which have a method `fit`. `jaxmle.families` has densities for your own likelihoods, and `jaxmle.plots` draws.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxmle.importing import without_collections

with without_collections():
    from jaxmle.fitting.fit import fit
    from jaxmle.fitting.fit_many import fit_many
    from jaxmle.fitting.maximize import maximize
    from jaxmle.problem.constraints import bounded, covariance, fixed, latent, positive, predictor, simplex
    from jaxmle.problem.correlation import correlation
    from jaxmle.problem.ordering import ordered
    from jaxmle.results.errors import FitError, HigherMaximumError
    from jaxmle.results.fit import Fit
    from jaxmle.results.fits import Fits
    from jaxmle.running.streams import stream
    from jaxmle.solver.status import Status
    from jaxmle.version import __version__ as __version__

if TYPE_CHECKING:
    from jaxmle import families
    from jaxmle import plots as plots
    from jaxmle.covariances.gmrf import gmrf
    from jaxmle.covariances.kinds import kind
    from jaxmle.families.censoring import censored
    from jaxmle.models.builders import glm, glmm, lmm
    from jaxmle.models.distributions.builder import distribution
    from jaxmle.results.comparison import compare
    from jaxmle.results.side_by_side import table
    from jaxmle.storage.loading import load

# `plots` is left out, so that a star import needs no matplotlib.
__all__ = [
    "Fit",
    "FitError",
    "Fits",
    "HigherMaximumError",
    "Status",
    "bounded",
    "censored",
    "compare",
    "correlation",
    "covariance",
    "distribution",
    "families",
    "fit",
    "fit_many",
    "fixed",
    "glm",
    "glmm",
    "gmrf",
    "kind",
    "latent",
    "lmm",
    "load",
    "maximize",
    "ordered",
    "positive",
    "predictor",
    "simplex",
    "stream",
    "table",
]

# The ready-made models need pandas and formulaic, which a hand-written fit should not wait for.
_LAZY = {
    "censored": "jaxmle.families.censoring",
    "compare": "jaxmle.results.comparison",
    "distribution": "jaxmle.models.distributions.builder",
    "families": "jaxmle.families",
    "glm": "jaxmle.models.builders",
    "glmm": "jaxmle.models.builders",
    "gmrf": "jaxmle.covariances.gmrf",
    "kind": "jaxmle.covariances.kinds",
    "lmm": "jaxmle.models.builders",
    "load": "jaxmle.storage.loading",
    "plots": "jaxmle.plots",
    "table": "jaxmle.results.side_by_side",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'jaxmle' has no attribute {name!r}")
    with without_collections():
        module = importlib.import_module(_LAZY[name])
    globals()[name] = module if module.__name__ == f"jaxmle.{name}" else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
