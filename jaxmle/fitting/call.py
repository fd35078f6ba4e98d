"""What `fit` and `fit_many` share: the call itself, to be made again, and what to do when derivatives fail."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from jaxmle.inference.source import Source
from jaxmle.numerics.arrays import Array
from jaxmle.objective.terms import Terms
from jaxmle.problem.data import Data
from jaxmle.problem.holding import with_held
from jaxmle.problem.parameters import read_init
from jaxmle.running.streams import Stream
from jaxmle.solver.status import INVALID, STALLED, SUPPORT
from jaxmle.tracing.forward import undifferentiable
from jaxmle.tracing.singular import may_be_singular


class Call(NamedTuple):
    """The arguments of a fit, kept so that it can be made again.

    `weights` is the name of their column, or True for an array. Of the data, only a stream is kept as it was given.
    """

    fit: Callable[..., Any]
    loglik: Callable[[Any, Any], Array]
    init: Any
    weights: str | bool
    stream: Any
    reml: Any
    quadrature: int | None
    penalty: Any  # with any conditions, as `with_conditions` returns it
    optimizer: Any
    starts: Any
    max_steps: int
    is_sampled: bool  # whether the weights are a survey's
    local: bool

    def again(self, source: Source, values: Sequence[Array], data: Any, fix: Any) -> Any:
        """Fit from `values`, with the entries that `fix` names held: to `data`, or if that is None to the same data."""
        init, problem = with_held(self.init, fix, values), source.problem
        pairs = zip(problem.layout.entries, read_init(init, None, np.float64)[0].entries, strict=True)
        integrated = [old.name for old, new in pairs if old.is_integrated and not old.is_latent and len(new.free)]
        if data is not None and self.weights is True:
            raise ValueError("These weights belong to the old rows. To refit to other data, name their column.")
        call = self._replace(init=init, reml=integrated or None)
        if data is None and not self.stream:
            return call.on_arrays(problem.likelihood.loglik, problem.data, problem.weights)
        data = self.stream if data is None else data
        return self.fit(
            call._replace(stream=data if isinstance(data, Stream) else None), self.loglik, data, self.weights or None
        )

    def on_arrays(self, loglik: Callable[[Any, Any], Array], data: Data, weights: Any) -> Any:
        """Fit data that have been read already."""
        arrays = data.by_path()
        return self.fit(
            self,
            lambda params, by_path: loglik(params, data.build(list(by_path.values()))),
            arrays,
            weights,
            data.named_levels,
        )


def met_singular_slope(terms: Terms, status: Array, cause: Array, loglik: Array) -> bool:
    """Whether some fit failed where its value was finite, as it does if the chain rule meets 0 times infinity."""
    has_failed = (status == INVALID) | ((status == STALLED) & (cause == SUPPORT))
    return bool((has_failed & np.isfinite(loglik)).any()) and may_be_singular(terms.program)


@contextmanager
def naming_the_operation(terms: Terms) -> Iterator[None]:
    """If a fit raises and `loglik` has an operation without a second derivative, raise an error that names it."""
    try:
        yield
    except (RuntimeError, TypeError, ValueError) as error:
        if not (fault := undifferentiable(terms.program, range(len(terms.spans)))):
            raise
        raise TypeError(
            f"loglik has no second derivative in the parameters, because of the operation {fault}. Write that step "
            "with other functions of JAX, or give it a rule with jax.custom_jvp. In diffrax, pass "
            "adjoint=diffrax.ForwardMode()."
        ) from error
