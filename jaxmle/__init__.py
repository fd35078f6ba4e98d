"""Maximum likelihood and REML for any JAX log-likelihood."""

from jaxmle.fitting.fit import fit
from jaxmle.fitting.fit_many import fit_many
from jaxmle.fitting.maximize import maximize
from jaxmle.problem.constraints import bounded, covariance, fixed, latent, ordered, positive, simplex
from jaxmle.results.errors import FitError
from jaxmle.results.fit import Fit
from jaxmle.results.fits import Fits
from jaxmle.running.streams import stream
from jaxmle.solver.status import Status

__all__ = [
    "Fit",
    "FitError",
    "Fits",
    "Status",
    "bounded",
    "covariance",
    "fit",
    "fit_many",
    "fixed",
    "latent",
    "maximize",
    "ordered",
    "positive",
    "simplex",
    "stream",
]
