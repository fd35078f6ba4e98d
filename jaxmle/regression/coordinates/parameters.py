"""From a regression's coordinates to the parameters that it reports, by name. Any axis of responses is first.

A `spread` has a further first axis: it is the change in the values that each independent error makes.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jaxmle.covariances.structure import Structure
from jaxmle.numerics.arrays import Array, namespace
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.rows import consecutive
from jaxmle.problem.constraints import positive
from jaxmle.problem.parameter_map import ByName
from jaxmle.problem.parameters import Layout, read_init
from jaxmle.regression.coordinates.components import Component, ModelPoint, of_latents, of_layout, plain_entry
from jaxmle.regression.specification import Specification


@immutable()
class Parameters:
    """Maps a model's coordinates to its reported parameters.

    The fit works with *basis coefficients*: those of each predictor's dense columns in a near-orthonormal basis, then
    any thresholds, and then those of the wide factors, which have very many levels. `transform` takes them to the
    user's coefficients.
    """

    model: Specification

    @property
    def dense(self) -> int:
        """How many of the basis coefficients are coordinates: all but the wide ones."""
        return self.model.spans.thresholds.stop

    @cached_property
    def places(self) -> dict[str, np.ndarray]:
        """The positions of each predictor's basis coefficients among all of them."""
        designs = {name: predictor.fixed for name, predictor in self.model.frame.predictors.items()}
        wide = consecutive((design.rank - design.width for design in designs.values()), self.dense)
        return {
            name: np.r_[dense_span, wide_span].astype(int)
            for (name, dense_span), wide_span in zip(self.model.spans.coefficients.items(), wide, strict=True)
        }

    @property
    def count(self) -> int:
        """The number of basis coefficients."""
        return self.dense + self.model.wide_count

    def placed(self, name: str, rows: Any) -> Any:
        """Widen `rows` of weights on one predictor's basis coefficients, dense or sparse, to weights on all of them."""
        places = self.places[name]
        if sparse.issparse(rows) or self.count > self.dense:
            rows = sparse.coo_array(rows)
            return sparse.csr_array((rows.data, (rows.row, places[rows.col])), (rows.shape[0], self.count))
        wider = np.zeros((len(rows), self.count))
        wider[:, places] = rows
        return wider

    @cached_property
    def coefficients(self) -> dict[str, tuple[list[str], Any]]:
        """For each predictor and any thresholds, the names, and the weights that give the user's coefficients."""
        frame, by_predictor = self.model.frame, {}
        for name, predictor in frame.predictors.items():
            by_predictor[name] = (
                [predictor.prefix + column for column in predictor.fixed.names],
                self.placed(name, predictor.fixed.transform),
            )
        if self.model.response.has_baseline:
            return {name: (names[1:], rows[1:]) for name, (names, rows) in by_predictor.items()}
        if self.model.response.has_thresholds:
            (names, rows), levels = by_predictor["mean"], frame.response_levels or ()
            count = len(levels) - 1
            cuts = np.eye(count, self.count, self.model.spans.thresholds.start - 1) * (np.arange(count) > 0)[:, None]
            labels = self.model.threshold_names
            cuts = sparse.csr_array(cuts - rows[[0]].toarray()) if sparse.issparse(rows) else cuts - rows[0]
            by_predictor = {"mean": (names[1:], rows[1:]), "thresholds": (labels, cuts)}
        return by_predictor

    @property
    def origin(self) -> np.ndarray:
        """The weights on the coordinates that give the intercept, where thresholds or a baseline hazard replace it."""
        model, origin = self.model, np.zeros(self.model.spans.size)
        if model.response.has_thresholds or model.response.has_baseline:
            origin[model.spans.coefficients["mean"]] = model.frame.mean.fixed.basis.transform[0]
        return origin

    @cached_property
    def coefficient_names(self) -> list[str]:
        return [name for names, _ in self.coefficients.values() for name in names]

    @cached_property
    def transform(self) -> Any:
        """The matrix, dense or sparse, that takes the basis coefficients to the user's."""
        parts = [rows for _, rows in self.coefficients.values()]
        return sparse.vstack(parts, "csr") if any(map(sparse.issparse, parts)) else np.vstack(parts)

    @cached_property
    def aliased(self) -> np.ndarray:
        """Which of the user's coefficients belong to columns that were dropped as redundant."""
        return abs(self.transform).sum(1) == 0

    @cached_property
    def dense_transform(self) -> np.ndarray:
        """The `transform` of the coefficients that are coordinates. A wide coefficient reads as 0."""
        dense = self.transform[:, : self.dense]
        return dense.toarray() if sparse.issparse(dense) else dense

    @cached_property
    def is_held(self) -> np.ndarray:
        """Which of the user's coefficients are held by `fix`."""
        return np.array([name in self.model.fix for name in self.coefficient_names], bool)

    @cached_property
    def catalogue(self) -> list[Component]:
        """The components with arbitrary values, for their names, limits and coordinates."""
        model = self.model
        anywhere = ModelPoint(np.ones(model.spans.size), np.eye(model.axis_count))
        with np.errstate(all="ignore"):
            return self.components(anywhere, np.zeros(len(self.coefficient_names)), None)

    def components(self, point: ModelPoint, values: Array, spread: Array | None) -> list[Component]:
        """All the components at a point, in the order of `params`, given the user's coefficients and their spread."""
        model, parts = self.model, []
        spans = consecutive(len(names) for names, _ in self.coefficients.values())
        for (path, (names, _)), span in zip(self.coefficients.items(), spans, strict=True):
            within = slice(span.start, span.stop)
            change = None if spread is None else spread[..., within]
            entry, vanishes = plain_entry(path, len(names)), path == "zero_inflation"
            parts.append(Component((path,), entry, names, values[..., within], change, vanishes=vanishes))
        if model.residual:
            parts += self._of_residuals(point, model.residual)
        elif model.is_relative or not model.is_linear:
            layout = (
                read_init({"sigma": positive(1.0)}, None, np.float64) if model.is_relative else model.response.layout
            )
            for part in of_layout(point, layout[0], layout[1], model.spans.scalars):
                names = [f"family:{name}" if name in self.coefficient_names else name for name in part.names]
                parts.append(part._replace(names=names, vanishes=part.entry.name in model.response.vanishing))
        parts += of_latents(point, *model.response.latents)
        if order := getattr(model.response, "order", None):
            parts.sort(key=lambda part: order.index(part.path[0]))
        variances = [part for term, placement in model.placed for part in term.components(point, placement)]
        kinds = ["sd", *(part.path[0] for part in variances)]
        parts += sorted(variances, key=lambda part: kinds.index(part.path[0]))
        return [_with_held(part, model.fix) for part in parts] if model.fix else parts

    def at(self, z: Array, axes: Array) -> list[Component]:
        """The components of one fit, as JAX functions of z and the axes. A wide coefficient reads as 0."""
        return self.components(ModelPoint(z, axes), self.dense_transform @ z[: self.dense], None)

    def tabled(self, z: Array, axes: Array) -> Array:
        """The entries that tables list, as one vector that is a JAX function of z and the axes."""
        return namespace(z).concatenate([part.values.ravel()[part.entry.tabled] for part in self.at(z, axes)])

    def named(self, components: list[Component]) -> Any:
        """Build the `params` that a penalty receives, in which a parameter also goes by its name in `cov`.

        A hand-written model's tree is that of its `init`, so a penalty on all its leaves does not touch the variances.
        """
        tree, beside = self.layout(components).structure.unflatten([part.values for part in components]), {}
        if not self.model.response.is_ready_made:
            tree, beside = self.model.response.tree(tree[0]), tree[1]  # type: ignore[attr-defined]
        readers: list[tuple[Any, int | None]] = [(part.values, k) for part in components for k in part.entry.tabled]
        readers += [(subtree, None) for subtree in beside.values()]
        names = [name for part in components for name in part.names] + list(beside)
        if not isinstance(tree, dict):
            return tree
        return ByName(tree, names, _Entries(readers))  # type: ignore[arg-type]  # It only indexes its vector.

    def layout(self, components: list[Component]) -> Layout:
        """The layout of `params`. A hand-written model's is shaped like its `init`, with the variances beside it."""
        tree: Any = OrderedDict()
        count = len(getattr(self.model.response, "order", ()))
        kinds = {component.path[0] for component in components if len(component.path) > 1}
        for name, *group in (component.path for component in components[count:]):
            if group:
                tree.setdefault(name, OrderedDict())[group[0]] = 0
            else:  # A multinomial's level may be called "sd".
                tree[f"{name}:" if name in kinds else name] = 0
        structure = jax.tree.structure((list(range(count)), tree) if count else tree)
        return Layout(structure, tuple(component.entry for component in components))

    def _of_residuals(self, point: ModelPoint, structure: Structure) -> Iterator[Component]:
        """Sigma, and the parameters of the residuals' structure."""
        for part in of_layout(point, *structure.layout, self.model.spans.scalars):
            key, labels = structure.reported_name(part.entry), structure.labels(part.entry)
            path, stem = (("sigma",), "sigma") if key == "sd" else (("residual", key), f"residual:{key}")
            alone = "family:sigma" if stem == "sigma" and stem in self.coefficient_names else stem
            names = [f"{stem}({label})" for label in labels] or [alone]
            yield part._replace(path=path, names=names, scales=[[]] * len(names))


@immutable()
class _Entries:
    """Entries of arrays, or whole trees, by position. Each is read when asked for, so a trace has no others."""

    readers: list[tuple[Any, int | None]]

    def __getitem__(self, place: int) -> Any:
        values, position = self.readers[place]
        return values if position is None else values.ravel()[position]


def _with_held(part: Component, fix: Mapping[str, float]) -> Component:
    """Give each held entry of a component its exact value, and no error."""
    held = np.full(part.entry.shape, np.nan)
    held.flat[part.entry.tabled] = [fix.get(name, np.nan) for name in part.names]
    if not (is_held := ~np.isnan(held)).any():
        return part
    return part._replace(
        entry=replace(part.entry, fixed=part.entry.fixed | is_held),
        values=namespace(part.values).where(is_held, held, part.values),
        spread=None if part.spread is None else np.where(is_held, 0.0, part.spread),
        scales=part.scales and [[] if name in fix else sds for name, sds in zip(part.names, part.scales, strict=True)],
    )
