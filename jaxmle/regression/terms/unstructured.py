"""Terms such as (1 + x | g): independent levels, each with a few effects of any covariance."""

from collections.abc import Iterator, Sequence
from dataclasses import field
from functools import cached_property
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import linalg, sparse

from jaxmle.covariances.unstructured import Triangles
from jaxmle.formula.predictor import GroupedDesign, Predictor
from jaxmle.numerics.arrays import Array, namespace
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.constraints import NO_EDGE
from jaxmle.regression.coordinates.components import Component, ModelPoint, plain_entry
from jaxmle.regression.effects.design_blocks import DesignBlock
from jaxmle.regression.effects.levels import LevelQR, Rotation
from jaxmle.regression.effects.prior import Covariance
from jaxmle.regression.terms.base import Placement, RandomTerm, totals_by_level
from jaxmle.regression.terms.tagged import BracketOrigin
from jaxmle.regression.textbook.natural import RootMap
from jaxmle.regression.textbook.plain_priors import Leaves, UnstructuredPrior

# Of a singular covariance, a row of the root this small beside the rest is zero.
_ZERO = 1e-7
# Keeps the slope of a standard deviation finite at zero, as a share of its axis.
_TINY = 1e-30


class UserRoot(NamedTuple):
    """A root of the covariance of one bracket's effects, with a row for each effect as the user wrote it."""

    root: Array  # (responses, effects, rank of the design)
    spread: Array | None  # its change for each independent error, along a further first axis


class _Reported(NamedTuple):
    """One bracket's standard deviations, or its correlations. The fields are those of a `Component`."""

    names: list[str]
    values: Array
    spread: Array | None
    coordinates: list[np.ndarray]
    scales: list[list[str]]


@immutable(eq=False)
class UnstructuredTerm(RandomTerm[tuple[GroupedDesign, ...]]):
    """All the brackets of one predictor that share a grouping factor, as (1 | g) + (0 + x | g) do.

    Brackets with a tag, as in (1 | a | g), come from any predictors, and those of one tag are joined into one. The
    effects stand side by side in one block, each bracket in its design's orthonormal basis. The root is block diagonal,
    with a free triangle for each bracket.
    """

    origins: tuple[BracketOrigin, ...] = field(
        default=(), kw_only=True
    )  # of the brackets as written, in the effects' order

    is_unstructured: ClassVar[bool] = True
    is_reducible: ClassVar[bool] = True

    @property
    def codes(self) -> np.ndarray:
        """The level of each row."""
        return self.parsed[0].codes

    @property
    def count(self) -> int:
        """The number of levels."""
        return len(self.parsed[0].grouping.members)

    @property
    def widths(self) -> tuple[int, ...]:
        """The number of effects in each bracket."""
        return tuple(bracket.design.rank for bracket in self.parsed)

    @property
    def typical_variance(self) -> float:
        """Of a level's u."""
        return 1.0

    @cached_property
    def columns(self) -> np.ndarray:
        """What each effect multiplies: (width, rows)."""
        return _columns(self.parsed)

    @cached_property
    def triangles(self) -> Triangles:
        return Triangles((self.widths,))

    @cached_property
    def block(self) -> DesignBlock:
        is_intercept = len(self.columns) == 1 and (self.columns == 1).all()
        values = None if is_intercept else np.ascontiguousarray(self.columns)
        direction = self.directions if len(self.directions) > 1 else self.direction
        return DesignBlock(direction, self.count, len(self.columns), self.codes, values)

    @property
    def directions(self) -> tuple[int, ...]:
        of_effects = tuple(origin.direction for origin in self.origins for _ in range(origin.width))
        return of_effects if len(set(of_effects)) > 1 else (self.direction,)

    def loadings(
        self, predictor: Predictor, point: ModelPoint, placement: Placement
    ) -> tuple[sparse.csr_array, np.ndarray]:
        effects, columns, codes = self._in_predictor(predictor)
        index = effects * self.count + codes.clip(0)[:, None]
        values = np.where(codes[:, None] < 0, 0 * columns, columns)
        starts = np.arange(len(codes) + 1) * len(effects)
        rows = sparse.csr_array((values.ravel(), index.ravel(), starts), (len(codes), self.count * self.axis_count))
        return rows, np.square(self.unseen_root(predictor, point, placement)).sum(1)

    def unseen_root(self, predictor: Predictor, point: ModelPoint, placement: Placement) -> np.ndarray:
        """What the effects of an unseen level add to each row of a predictor, as weights on standard normal values."""
        effects, columns, codes = self._in_predictor(predictor)
        root = self.basis_root(point, placement)[0][effects] * np.sqrt(self.typical_variance)
        return np.where(codes[:, None] < 0, columns @ root, 0.0)

    def decoupled(self, levels: LevelQR) -> LevelQR | Rotation:
        """The decomposition of its design in which the levels are independent, given that by level."""
        return levels

    def require_replicates(self, nrows: int) -> None:
        if self.count == nrows:
            raise ValueError(
                f"The grouping factor {self.name!r} has one row per level, so its variance cannot be told from the "
                "residual variance. If that is known, as in a meta-analysis, pass known_variance=."
            )
        if (effects := self.count * max(self.widths)) >= nrows:
            raise ValueError(
                f"The grouping factor {self.name!r} has {effects:,} random effects for {nrows:,} rows, so their "
                f"covariance cannot be told from the residual variance. For repeated measures, pass "
                f"residual='us(visit | {self.name})' instead; or else drop a random slope."
            )

    @property
    def size(self) -> int:
        return self.triangles.count

    @property
    def scale_count(self) -> int:
        return 0

    @property
    def axis_count(self) -> int:
        """One for each effect."""
        return self.triangles.size

    @property
    def edges(self) -> np.ndarray:
        return np.full(self.size, NO_EDGE)

    def covariance(self, placement: Placement) -> Covariance:
        return Covariance(placement.from_end, placement.axes.start, self.triangles)

    def plain_prior(
        self, point: ModelPoint, placement: Placement, leaves: Leaves, estimates: Sequence[np.ndarray]
    ) -> UnstructuredPrior:
        sd, cor = leaves["sd", self.name], leaves.get(("cor", self.name))
        sizes = np.array([len(bracket.design.names) for bracket in self.parsed])
        sds = np.split(estimates[sd], np.cumsum(sizes)[:-1])
        cors = np.split(np.zeros(0) if cor is None else estimates[cor], np.cumsum(sizes * (sizes - 1) // 2)[:-1])
        root, axes = self.basis_root(point, placement)[0], point.axes[placement.axes, placement.axes]
        if placement.log_sigma is not None:
            axes = axes * np.exp(point.z[placement.log_sigma])
        maps = [
            RootMap.of(bracket.design.transform, axes[span, span], root[span, span], *reported)
            for bracket, span, *reported in zip(self.parsed, self.triangles.term_spans, sds, cors, strict=True)
        ]
        return UnstructuredPrior(sd, cor, maps, self.covariance(placement).precision)  # type: ignore[arg-type]

    def level_scores(self, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return totals_by_level(self.codes, self.columns, scores, weights)

    def start(self, variance: np.ndarray, unit: np.ndarray) -> np.ndarray:
        rows, columns = self.triangles.entries
        return (np.sqrt(variance) / unit).T[:, rows] * (rows == columns)

    def basis_root(self, point: ModelPoint, placement: Placement) -> tuple[Array, Array | None]:
        """The root in the brackets' bases and the predictor's units, (responses, width, width); and its spread."""
        theta, axes = slice(placement.span.start, placement.span.stop), point.axes[..., placement.axes, placement.axes]
        root = self.triangles.root(point.z[..., theta], axes)
        spread = None if point.changes is None else self.triangles.root(point.changes[..., theta], axes)
        if placement.log_sigma is None:
            return root, spread
        sigma = namespace(point).exp(point.z[..., placement.log_sigma, None, None])
        if point.changes is None:
            return sigma * root, None
        return sigma * root, sigma * (spread + root * point.changes[..., placement.log_sigma, None, None])

    def user_roots(self, point: ModelPoint, placement: Placement) -> Iterator[UserRoot]:
        """One for each bracket. At a `point` with errors, a row that is zero to rounding is made exactly so."""
        whole, spread = self.basis_root(point, placement)
        for bracket, span in zip(self.parsed, self.triangles.term_spans, strict=True):
            transform, in_basis = bracket.design.transform, whole[..., span, span]
            root = transform @ in_basis
            if spread is None:
                yield UserRoot(root, None)
                continue
            lengths = np.linalg.norm(point.axes[..., placement.axes, placement.axes][..., span, span], axis=-1)
            size = np.linalg.norm(in_basis / lengths[..., None], axis=(-2, -1))[..., None]
            floor = _ZERO * np.linalg.norm(transform * lengths[..., None, :], axis=-1) * size
            is_singular = (root == 0).all(axis=-2).any(axis=-1, keepdims=True)
            is_zero = (np.linalg.norm(root, axis=-1) < floor) & is_singular
            yield UserRoot(np.where(is_zero[..., None], 0.0, root), transform @ spread[..., span, span])

    def components(self, point: ModelPoint, placement: Placement) -> Iterator[Component]:
        """The standard deviations of all its effects, and any correlations within a bracket."""
        roots = self.user_roots(point, placement)
        sds, cors = zip(*(self._reported(k, *root, point, placement) for k, root in enumerate(roots)), strict=True)
        for key, parts, limits in (("sd", sds, (0.0, np.inf)), ("cor", cors, (-1.0, 1.0))):
            if names := [name for part in parts for name in part.names]:
                yield Component(
                    (key, self.name),
                    plain_entry(f"{key}.{self.name}", len(names)),
                    names,
                    namespace(point).concatenate([part.values for part in parts], -1),
                    None if point.changes is None else np.concatenate([part.spread for part in parts], -1),
                    limits,
                    [places for part in parts for places in part.coordinates],
                    key == "sd",
                    [scales for part in parts for scales in part.scales],
                )

    @property
    def effect_names(self) -> list[str]:
        return [name for bracket in self.parsed for name in bracket.design.names]

    def covariance_matrix(self, point: ModelPoint, placement: Placement) -> np.ndarray:
        """For one fit or for many at once."""
        width = len(self.effect_names)
        cov, first = np.zeros((*point.z.shape[:-1], width, width)), 0
        for root, _ in self.user_roots(point, placement):
            span = slice(first, first := first + root.shape[-2])
            cov[..., span, span] = root @ root.mT
        return cov

    @cached_property
    def to_user(self) -> sparse.csr_array:
        transform = linalg.block_diag(*(bracket.design.transform for bracket in self.parsed))
        return sparse.kron(transform, sparse.eye_array(self.count), "csr")

    def table(self, values: np.ndarray) -> pd.DataFrame:
        return super().table(values).set_axis(self.parsed[0].levels)

    def _in_predictor(self, predictor: Predictor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The effects that add to a predictor, what they multiply in its rows (rows, effects), and the rows' levels."""
        brackets = [predictor.random[origin.number] for origin in self.origins if origin.prefix == predictor.prefix]
        is_in = [origin.prefix == predictor.prefix for origin in self.origins for _ in range(origin.width)]
        return np.flatnonzero(is_in), _columns(brackets).T, brackets[0].codes

    def _reported(
        self, k: int, root: Array, spread: Array | None, point: ModelPoint, placement: Placement
    ) -> tuple[_Reported, _Reported]:
        """For bracket k. Its sds are the lengths of its root's rows, and its correlations the cosines between them."""
        xp, design, span = namespace(point), self.parsed[k].design, self.triangles.term_spans[k]
        rows = self.triangles.entries[0]
        places = placement.span.start + np.flatnonzero((span.start <= rows) & (rows < span.stop))
        least = 0.0
        if xp is not np:
            of_ones = self.basis_root(point._replace(z=jnp.asarray(point.z).at[places].set(1.0)), placement)[0][
                span, span
            ]
            least = _TINY * np.linalg.norm(design.transform, axis=1) * abs(jax.lax.stop_gradient(of_ones)).max()
        second, first = np.tril_indices(len(design.names), -1)
        sd = xp.sqrt((root**2).sum(-1) + least**2)
        unit = root / sd[..., None]
        cor, sd_spread, cor_spread = (unit[..., first, :] * unit[..., second, :]).sum(-1), None, None
        if spread is not None:
            sd_spread = (spread * unit).sum(-1)
            half = (spread - sd_spread[..., None] * unit) / sd[..., None] @ unit.mT
            is_edge = ((root != 0).any(-2).sum(-1, keepdims=True) == 1) | (abs(cor) >= 1)
            cor_spread = np.where(is_edge, np.nan, (half + half.mT)[..., first, second])
            cor = np.where(is_edge, np.sign(cor), cor)
        names, pairs = [f"sd({effect}|{self.name})" for effect in design.names], list(zip(first, second, strict=True))
        labels = [f"cor({design.names[a]},{design.names[b]}|{self.name})" for a, b in pairs]
        return (
            _Reported(names, sd, sd_spread, [places] * len(names), [[]] * len(names)),
            _Reported(labels, cor, cor_spread, [places] * len(pairs), [[names[a], names[b]] for a, b in pairs]),
        )


def _columns(brackets: Sequence[GroupedDesign]) -> np.ndarray:
    """Their designs side by side, in shape (width, rows). It may be a view of one."""
    matrices = [bracket.design.matrix.T for bracket in brackets]
    return matrices[0] if len(matrices) == 1 else np.vstack(matrices)
