"""From a regression's coordinates to the parameters that it reports, by name. Any axis of responses is first.

A `spread` has a further first axis: it is the change in the values that each independent error makes.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxmle.covariances.structure import Structure
from jaxmle.numerics.arrays import Array, namespace
from jaxmle.objective.rows import consecutive
from jaxmle.problem.constraints import Constraint, Setting, positive
from jaxmle.problem.parameter_map import ByName
from jaxmle.problem.parameters import Entry, Layout, read_init
from jaxmle.regression.effects import Factor
from jaxmle.regression.maximum import Maximum
from jaxmle.regression.specification import Specification

# Of a singular covariance, a row of the root this small beside the rest is zero.
_ZERO = 1e-7
# Keeps the slope of a standard deviation finite at zero, as a share of its axis.
_TINY = 1e-30


class Component(NamedTuple):
    """One leaf of `params`. `names` are those of its entries that tables list."""

    path: tuple[str, ...]
    entry: Entry
    names: list[str]
    values: Array
    spread: Array | None
    limits: tuple[Array, Array] = (-np.inf, np.inf)
    coordinates: list[Any] | None = None  # for each name, those that move it
    vanishes: bool = False  # whether a smaller model leaves it out by putting it at a limit
    scales: list[list[str]] | None = None  # for each name, the standard deviations without which it means nothing
    setting: Setting | None = None  # where each entry has a coordinate of its own


class Point(NamedTuple):
    z: Array
    axes: Array
    side: Array | None = None
    changes: Array | None = None

    @classmethod
    def of(cls, maximum: Maximum) -> "Point":
        return cls(maximum.z, maximum.axes, maximum.side, np.moveaxis(maximum.root, -1, 0))


@dataclass(frozen=True)
class Parameters:
    """The basis coefficients are the dense ones of each predictor, any thresholds, and then the wide ones."""

    model: Specification

    @property
    def dense(self) -> int:
        return self.model.spans.thresholds.stop

    @cached_property
    def places(self) -> dict[str, np.ndarray]:
        """Of each predictor's basis coefficients among all."""
        designs = {name: predictor.fixed for name, predictor in self.model.frame.predictors.items()}
        wide = consecutive((design.rank - design.width for design in designs.values()), self.dense)
        return {
            name: np.r_[own, more].astype(int)
            for (name, own), more in zip(self.model.spans.coefficients.items(), wide, strict=True)
        }

    @property
    def count(self) -> int:
        return self.dense + sum(block.count for block in self.model.wide_blocks)

    def placed(self, name: str, rows: Any) -> Any:
        """Weights on one predictor's basis coefficients, as weights on all."""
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
        frame, found = self.model.frame, {}
        for name, own in frame.predictors.items():
            found[name] = [own.prefix + column for column in own.fixed.names], self.placed(name, own.fixed.transform)
        if self.model.response.has_thresholds:
            (names, rows), levels = found["mean"], frame.response_levels or ()
            cuts = (
                np.eye(len(levels) - 1, self.count, self.model.spans.thresholds.start - 1)
                * (np.arange(len(levels) - 1) > 0)[:, None]
            )
            labels = self.model.threshold_names
            cuts = sparse.csr_array(cuts - rows[[0]].toarray()) if sparse.issparse(rows) else cuts - rows[0]
            found = {"mean": (names[1:], rows[1:]), "thresholds": (labels, cuts)}
        return found

    @cached_property
    def coefficient_names(self) -> list[str]:
        return [name for names, _ in self.coefficients.values() for name in names]

    @cached_property
    def transform(self) -> Any:
        parts = [rows for _, rows in self.coefficients.values()]
        return sparse.vstack(parts, "csr") if any(map(sparse.issparse, parts)) else np.vstack(parts)

    @cached_property
    def aliased(self) -> np.ndarray:
        return abs(self.transform).sum(1) == 0

    @cached_property
    def dense_transform(self) -> np.ndarray:
        """From the coordinates that are coefficients to the user's. A wide coefficient reads as 0."""
        dense = self.transform[:, : self.dense]
        return dense.toarray() if sparse.issparse(dense) else dense

    @cached_property
    def is_held(self) -> np.ndarray:
        """Which of the user's coefficients are."""
        return np.array([name in self.model.fix for name in self.coefficient_names], bool)

    @cached_property
    def catalogue(self) -> list[Component]:
        """The components with arbitrary values, for their names, limits and coordinates."""
        model = self.model
        anywhere = Point(np.ones(model.spans.size), np.eye(model.triangles.size + len(model.fields)))
        with np.errstate(all="ignore"):
            return self.components(anywhere, np.zeros(len(self.coefficient_names)), None)

    def components(self, point: Point, values: Array, spread: Array | None) -> list[Component]:
        """In the order of `params`, given the user's coefficients and their spread."""
        model, found = self.model, []
        for (path, (names, _)), span in zip(
            self.coefficients.items(), consecutive(len(own[0]) for own in self.coefficients.values()), strict=True
        ):
            part, change = (None if whole is None else whole[..., span.start : span.stop] for whole in (values, spread))
            found.append(
                Component((path,), _entry(path, len(names)), names, part, change, vanishes=path == "zero_inflation")
            )
        if model.residual:
            found += self._of_structure(point, model.residual, model.spans.scalars, None)
        elif model.is_relative or not model.is_linear:
            layout = (
                read_init({"sigma": positive(1.0)}, None, np.float64) if model.is_relative else model.response.layout
            )
            for own in _of_layout(point, layout[0], layout[1], model.spans.scalars):
                names = [f"family:{name}" if name in self.coefficient_names else name for name in own.names]
                found.append(own._replace(names=names, vanishes=own.entry.name in model.response.vanishing))
        if order := getattr(model.response, "order", None):
            found.sort(key=lambda own: order.index(own.path[0]))
        variances = [own for factor in model.factors for own in self._of_factor(point, factor)]
        for field, span in zip(model.fields, model.spans.fields, strict=True):
            variances += self._of_structure(point, field.structure, span, field.name)
        kinds = ["sd", *(own.path[0] for own in variances)]
        found += sorted(variances, key=lambda own: kinds.index(own.path[0]))
        return [_with_held(part, model.fix) for part in found] if model.fix else found

    def at(self, z: Array, axes: Array) -> list[Component]:
        """For one fit, as JAX functions. A wide coefficient reads as 0."""
        return self.components(Point(z, axes), self.dense_transform @ z[: self.dense], None)

    def tabled(self, z: Array, axes: Array) -> Array:
        return namespace(z).concatenate([own.values.ravel()[own.entry.tabled] for own in self.at(z, axes)])

    def named(self, components: list[Component]) -> Any:
        """`params` for a penalty, where a parameter also goes by its name in `cov`. A hand-written model's tree is that
        of its `init`, so a penalty on all its leaves leaves the variances alone.
        """
        tree, beside = self.layout(components).structure.unflatten([part.values for part in components]), {}
        if not self.model.response.is_ready_made:
            tree, beside = self.model.response.tree(tree[0]), tree[1]  # type: ignore[attr-defined]
        readers = [(part.values, k) for part in components for k in part.entry.tabled] + [
            (v, None) for v in beside.values()
        ]
        names = [name for part in components for name in part.names] + list(beside)
        return ByName(tree, names, _Entries(readers)) if isinstance(tree, dict) else tree

    def layout(self, components: list[Component]) -> Layout:
        """Of `params`. A hand-written model's are shaped like its `init`, and its variances stand beside them."""
        tree: Any = OrderedDict()
        count = len(getattr(self.model.response, "order", ()))
        kinds = {component.path[0] for component in components if len(component.path) > 1}
        for name, *group in (component.path for component in components[count:]):
            if group:
                tree.setdefault(name, OrderedDict())[group[0]] = 0
            else:  # A multinomial's level may be called "sd".
                tree[f"{name}:" if name in kinds else name] = 0
        structure = jax.tree.structure((list(range(count)), tree) if count else tree)
        return Layout(structure, tuple(own.entry for own in components))

    def roots(self, point: Point) -> tuple[Array, Array | None]:
        """The block-diagonal root of the unstructured terms' covariance in their bases, and its spread."""
        model, theta = self.model, slice(self.model.spans.theta.start, None)
        root = model.triangles.root(point.z[..., theta], point.axes)
        spread = None if point.changes is None else model.triangles.root(point.changes[..., theta], point.axes)
        if not model.is_relative:
            return root, spread
        sigma = namespace(point).exp(point.z[..., model.spans.scalars.start, None, None])
        return sigma * root, None if point.changes is None else sigma * (
            spread + root * point.changes[..., model.spans.scalars.start, None, None]
        )

    def term_roots(self, point: Point, factor: Factor) -> Iterator[tuple[Array, Array | None, slice]]:
        """For each term, a root with a row for each of the user's effects; its spread; and its place among the axes."""
        root, spread = self.roots(point)
        first = self.model.triangles.spans[[own is factor for own in self.model.factors].index(True)].start
        for term, own in zip(factor.terms, consecutive(factor.widths, first), strict=True):
            span, transform = slice(own.start, own.stop), term.design.transform
            mine = transform @ root[..., span, span]
            if spread is not None:
                floor = (
                    _ZERO
                    * np.linalg.norm(transform, axis=1)
                    * np.linalg.norm(root[..., span, span], axis=(-2, -1))[..., None]
                )
                is_zero = (np.linalg.norm(mine, axis=-1) < floor) & (mine == 0).all(axis=-2).any(axis=-1, keepdims=True)
                mine = np.where(is_zero[..., None], 0.0, mine)
            yield mine, None if spread is None else transform @ spread[..., span, span], span

    def _of_factor(self, point: Point, factor: Factor) -> Iterator[Component]:
        """The standard deviations and any correlations."""
        xp, kinds = namespace(point), {"sd": [], "cor": []}  # type: ignore[var-annotated]
        for term, (root, spread, span) in zip(factor.terms, self.term_roots(point, factor), strict=True):
            effects, rows = term.design.names, self.model.triangles.entries[0]
            own = self.model.spans.theta.start + np.flatnonzero((span.start <= rows) & (rows < span.stop))
            second, first = np.tril_indices(len(effects), -1)
            tiny = (
                0.0
                if xp is np
                else _TINY
                * np.linalg.norm(term.design.transform, axis=1)
                * abs(
                    jax.lax.stop_gradient(self.roots(point._replace(z=point.z.at[own].set(1.0)))[0][span, span])
                ).max()
            )
            sd = xp.sqrt((root**2).sum(-1) + tiny**2)
            unit = root / sd[..., None]
            cor, of_sd, of_cor = (unit[..., first, :] * unit[..., second, :]).sum(-1), None, None
            if spread is not None:
                growth = (spread * unit).sum(-1)
                turn = (spread - growth[..., None] * unit) / sd[..., None] @ unit.mT
                is_edge = ((root != 0).any(-2).sum(-1, keepdims=True) == 1) | (abs(cor) >= 1)
                cor, of_sd, of_cor = (
                    np.where(is_edge, np.sign(cor), cor),
                    growth,
                    np.where(is_edge, np.nan, (turn + turn.mT)[..., first, second]),
                )
            names = [f"sd({effect}|{factor.name})" for effect in effects]
            pairs = list(zip(first, second, strict=True))
            kinds["sd"].append((names, sd, of_sd, [own] * len(names), [[]] * len(names)))
            labels = [f"cor({effects[a]},{effects[b]}|{factor.name})" for a, b in pairs]
            kinds["cor"].append((labels, cor, of_cor, [own] * len(pairs), [[names[a], names[b]] for a, b in pairs]))
        for (kind, parts), limits in zip(kinds.items(), ((0.0, np.inf), (-1.0, 1.0)), strict=True):
            lists, values, spreads, *more = zip(*parts, strict=True)
            if names := [name for own in lists for name in own]:
                spread = None if point.changes is None else np.concatenate(spreads, -1)
                coordinates, scales = ([each for own in group for each in own] for group in more)
                entry = _entry(f"{kind}.{factor.name}", len(names))
                yield Component(
                    (kind, factor.name),
                    entry,
                    names,
                    xp.concatenate(values, -1),
                    spread,
                    limits,
                    coordinates,
                    kind == "sd",
                    scales,
                )

    def _of_structure(self, point: Point, structure: Structure, span: range, group: str | None) -> Iterator[Component]:
        """Of a random term, or with no `group` of the residuals."""
        term, scales = structure.term, list[str]()
        path: tuple[str, ...]
        for own in _of_layout(point, *structure.layout, span):
            name, labels = (
                own.entry.name,
                []
                if not own.entry.shape
                else structure.entry_labels
                if own.entry.name != "sd"
                else structure.cells.places.labels[not structure.has_scale :].tolist(),
            )
            name = "cor" if structure.kind.per == "pair" and name != "sd" else name
            if group is not None:
                path, names = (name, group), [f"{name}({label}|{group})" for label in labels or [term.time]]
                if not labels:  # Every kind of parameter has an array for each factor.
                    own = own._replace(
                        entry=replace(own.entry, fixed=own.entry.fixed[None]),
                        values=own.values[..., None],
                        spread=None if own.spread is None else own.spread[..., None],
                    )
            elif name == "sd":
                path, names = (
                    ("sigma",),
                    [f"sigma({label})" for label in labels]
                    or ["family:sigma" if "sigma" in self.coefficient_names else "sigma"],
                )
            else:
                path, names = (
                    ("residual", name),
                    [f"residual:{name}({label})" for label in labels] or [f"residual:{name}"],
                )
            yield own._replace(
                path=path, names=names, vanishes=name == "sd" and group is not None, scales=[scales] * len(names)
            )
            scales = names if name == "sd" and not labels and group is not None else scales


@dataclass(frozen=True)
class _Entries:
    """Entries of arrays, or whole trees, by position. Each is read when asked for, so a trace has no others."""

    readers: list[tuple[Any, int | None]]

    def __getitem__(self, place: Any) -> Any:
        values, position = self.readers[place]
        return values if position is None else values.ravel()[position]


def _with_held(part: Component, fix: Mapping[str, float]) -> Component:
    """With the exact value, and no error, for each entry that is held."""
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


def _entry(name: str, count: int) -> Entry:
    return Entry(name, Constraint(), np.zeros(count, bool), False, False)


def _of_layout(point: Point, layout: Layout, settings: list[Setting], span: range) -> Iterator[Component]:
    for entry, own, setting in zip(layout.entries, layout.spans, settings, strict=True):
        own = slice(span.start + own.start, span.start + own.stop)
        z, spread = point.z[..., own], None
        values = entry.value(
            z if point.side is None else np.where(point.side[..., own] == 0, z, point.side[..., own] * np.inf), setting
        )
        if point.changes is not None and point.side is not None:
            spread = entry.spread(z, point.changes[..., own], point.side[..., own] != 0, values, setting)
        places = dict(zip(entry.free, range(own.start, own.stop), strict=True))
        coordinates = [[places[k]] if k in places else [] for k in entry.tabled]
        yield Component(
            (entry.name,),
            entry,
            list(map(entry.label, entry.tabled)),
            values,
            spread,
            entry.constraint.limits(setting),
            coordinates,
            setting=setting,
        )
