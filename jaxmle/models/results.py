"""What the results of all formula models share, and what comparisons and the bootstrap need of them."""

import warnings
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, Self

import jax
import numpy as np

from jaxmle.inference.bootstrap import Simulations
from jaxmle.inference.record import Identity, mark
from jaxmle.models.nesting import why_not_nested
from jaxmle.numerics.arrays import Array
from jaxmle.problem.labels import as_labels, require_same_order
from jaxmle.problem.messages import choose
from jaxmle.results.estimated import Estimated, frozen
from jaxmle.results.fit import Fit
from jaxmle.results.fits import Fits


class FormulaResult(Estimated):
    """One fit or many. It holds its model and so its data, and can always fit them again."""

    model: Any
    _responses: Any  # of many fits, as are the offsets
    _offsets: Any
    _vanishing = ("sd(", "size", "df", "family:size", "family:df", "zero_inflation:Intercept")

    @property
    def kept(self) -> np.ndarray:
        """Which rows of the data were fitted."""
        return frozen(self.model.frame.kept)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def _options(self) -> dict[str, Any]:
        """What `model.fit` takes to give this result, `reml` included."""
        raise NotImplementedError

    @property
    def _is_discrete(self) -> bool:
        return False

    @property
    def _family(self) -> str:
        return "gaussian"

    @property
    def _link(self) -> str:
        return "identity"

    def _why_not_within(self, full: Estimated) -> str | None:
        if not isinstance(full, FormulaResult):
            return None
        own, theirs = (getattr(fit, "_offsets", None) for fit in (self, full))
        gaps = np.atleast_2d((0.0 if own is None else own) - (0.0 if theirs is None else theirs))
        offsets = gaps[abs(gaps).max(1) > 1e-12][:10]
        power = 1.0 if self._family == "gamma" else -0.5
        return why_not_nested(self.model.frame, full.model.frame, self._link == full._link, offsets, power)

    @property
    def _identity(self) -> Identity:
        self._require_own_data()
        frame = self.model.frame
        fixed, columns = frame.mean.fixed, frame.columns
        arrays = {"the response": self._responses if isinstance(self, Fits) else frame.response}
        arrays |= {"trials": columns["trials"]} if "trials" in columns else {}
        return Identity(
            {name: mark(np.asarray(values)) for name, values in arrays.items()},
            (mark(columns["freq_weights"]),) if "freq_weights" in columns else (),
            (mark(fixed.matrix), fixed.log_det) if self._options["reml"] else None,
            self._is_discrete,
            is_censored=False,
            nodes=self._options.get("quadrature"),
        )

    def _by_ml(self) -> Self:
        self._require_own_data()
        return self._refitted(self._options | {"reml": False}) if self._options["reml"] else self

    def _refitted(self, options: dict[str, Any]) -> Self:
        if not isinstance(self, Fits):
            return self.model.fit(**options)
        return replace(self.model.fit_many(self._responses, offset=self._offsets, **options), _labels=self._labels)

    def _scales_of(self, index: int) -> list[int]:
        if not (names := self._names())[index].startswith("cor("):
            return []
        sds = {k: name[3:] for k, name in enumerate(names) if name.startswith("sd(")}
        pairs = ((a, b) for a in sds for b in sds if sds[a].rpartition("|")[2] == sds[b].rpartition("|")[2])
        return next(([a, b] for a, b in pairs if names[index] == f"cor({sds[a].rpartition('|')[0]},{sds[b]}"), [])

    def _params_at(self, vector: Array) -> Any:
        """A parameter also goes by its name in tables."""
        return _WithNames(super()._params_at(vector), self._names(), vector)


def beside(coefficients: Sequence[str], scalars: Sequence[str]) -> list[str]:
    """The names of both. A family's parameter gives way to a covariate of the same name."""
    return [*coefficients, *(f"family:{name}" if name in coefficients else name for name in scalars)]


@jax.tree_util.register_pytree_with_keys_class
class _WithNames(dict[str, Any]):
    def __init__(self, params: dict[str, Any], names: list[str], vector: Array) -> None:
        super().__init__(params)
        self._names, self._vector = names, vector

    def __missing__(self, name: str) -> Array:
        return self._vector[choose("parameter", name, {each: k for k, each in enumerate(self._names)})]

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return [(jax.tree_util.DictKey(name), value) for name, value in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: Any, values: Any) -> Any:
        return dict(zip(names, values, strict=True))


class FormulaFit(FormulaResult, Fit):
    """One fit of a formula model."""

    fitted: Any

    def simulate(self, n: int = 1, seed: Any = None) -> np.ndarray:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<Fit of {self.model.frame.formula!r} by {self._method}: {self.status}, loglik {self.loglik:.8g}>"

    def _on_fitted_rows(self, cluster: Any) -> Any:
        frame = self.model.frame
        for index in () if frame.index is None else (frame.index, frame.index[frame.kept]):
            require_same_order("cluster", cluster, index)
        if np.shape(cluster) != frame.kept.shape:
            return cluster
        labels = as_labels("cluster", cluster)
        if (is_missing := labels.isna().to_numpy() & frame.kept).any():
            raise ValueError(f"cluster has a missing label in row {is_missing.argmax()}.")
        return labels[frame.kept]

    def _standard_residuals(self) -> tuple[str, np.ndarray]:
        """Residuals that are about standard normal if the model holds, and what to call them."""
        raise NotImplementedError

    def _replicates(self, findings: Any, responses: Any) -> Fits:
        """Many fits of this model, from their `_findings`: a pytree whose arrays have a row per response."""
        raise NotImplementedError

    def _repeated_response(self, count: int) -> np.ndarray:
        """A resampled replicate keeps no rows of its own, and predicts the original ones."""
        return np.broadcast_to(np.asarray(self.model.frame.response), (count, self.model.frame.nrows))

    def _simulated(self, count: int, entropy: int) -> Fits:
        frame = self.model.frame
        if "freq_weights" in frame.columns:
            raise ValueError("A parametric bootstrap needs a row for each observation. Repeat the weighted rows.")
        responses = Simulations.of(self.simulate, count, frame.nrows, entropy)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* have no verified maximum")  # They are counted once, at the end.
            blocks = [self.model.fit_many(Y, **self._options)._findings for Y in responses.blocks()]
        return self._replicates(jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *blocks), responses)
