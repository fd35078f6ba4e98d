"""The meat of a sandwich: the covariance of the total score, estimated from the scores s of the sampled units.

Every kind is a signed sum of cross-products of some sums of those scores.

- Independent rows give Σ s s', and G clusters G / (G - 1) times that.
- A stratum of n units gives n / (n - 1) (Σ s s' - t t' / n), where t is its total.
- Clusters in two ways give the meat of each way, less that of the cells in which they cross.
- Newey and West's weight 1 - j / (L + 1) on scores j rows apart is the share of the windows of L + 1 rows that hold
  both. So the meat is the cross-product of the moving sums, over L + 1.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.inference.clusters import HasColumns, aligned_labels, labels_of
from jaxmle.linalg.cholesky import NEVER_THREADED
from jaxmle.linalg.threads import blas_threads
from jaxmle.numerics.linalg import qr_triangle
from jaxmle.policy import policy
from jaxmle.problem.labels import require_distinct_spellings
from jaxmle.problem.messages import warn
from jaxmle.problem.options import is_count

# For each kind, the power of (I - leverage)⁻¹ by which a unit's score is multiplied.
POWERS = {"HC0": 0.0, "HC1": 0.0, "HC3": 1.0, "CR2": 0.5}
_NOT_DEFINITE = (
    "Clustering both ways gave some contrasts a negative variance, which was put at zero. That happens with few "
    "clusters, or with a coefficient for each. Distrust any error that is smaller than from either way alone."
)


class RobustOptions(NamedTuple):
    """The arguments of `robust`. `clusters` has an entry for each way in which the rows are clustered."""

    clusters: tuple[Any, ...] = ()
    strata: Any = None
    kind: str = "HC0"
    lags: int | None = None

    @classmethod
    def read(cls, cluster: Any, strata: Any, kind: Any, lags: Any) -> "RobustOptions":
        if not isinstance(kind, str) or (kind := kind.upper()) not in POWERS:
            raise ValueError(f"kind must be 'HC0', 'HC1', 'HC3' or 'CR2', not {kind!r}.")
        if lags is not None and not is_count(lags, 0):
            raise ValueError(f"lags must be a whole number that is not negative, not {lags!r}.")
        ways = () if cluster is None else (cluster,)
        if hasattr(cluster, "columns"):
            ways = tuple(cluster[name] for name in cluster.columns)
        elif isinstance(cluster, list | tuple) and 0 < len(cluster) < 4:
            ways = tuple(cluster) if all(isinstance(way, str) or np.ndim(way) for way in cluster) else ways
        if len(ways) > 2:
            raise ValueError(f"cluster takes one column, or two to cluster both ways, but has {len(ways)}.")
        if lags is not None and (ways or strata is not None):
            raise ValueError("lags is for one series, in the order of its rows. For a panel, cluster by series alone.")
        if len(ways) == 2 and strata is not None:
            raise ValueError("Each cluster lies in one stratum, so strata do not go with clusters in two ways.")
        if POWERS[kind] and (len(ways) == 2 or strata is not None or lags is not None):
            raise ValueError(f"{kind} is for independent rows or clusters. With strata, lags or two ways, use HC1.")
        return cls(ways, strata, kind, None if lags is None else int(lags))

    def with_labels(self, select: Callable[[Any], Any]) -> "RobustOptions":
        """The options for some of the rows. `select` is applied to the labels that were not given by name."""
        part = lambda labels: labels if isinstance(labels, str | None) else select(labels)
        return self._replace(clusters=tuple(map(part, self.clusters)), strata=part(self.strata))


@jax.tree_util.register_static
@dataclass(frozen=True)
class SandwichKind:
    """What a summary says of a sandwich. All the datasets of a batch share it."""

    name: str = "HC0"
    ways: int = 0
    has_strata: bool = False
    lags: int | None = None
    is_sampled: bool = False

    @classmethod
    def of(cls, options: RobustOptions, is_sampled: bool) -> "SandwichKind":
        return cls(options.kind, len(options.clusters), options.strata is not None, options.lags, is_sampled)


class LabelledRows(NamedTuple):
    """The rows that `cluster` and `strata` label."""

    table: HasColumns
    index: Any  # of a pandas table
    kept: np.ndarray  # which rows of the table were fitted
    weights: np.ndarray | None  # of those
    is_sampled: bool  # whether they are sampling weights, and not frequencies

    @property
    def counted(self) -> np.ndarray:
        """Which rows of the table have a score."""
        counted = self.kept.copy()
        counted[self.kept] = True if self.weights is None else self.weights > 0
        return counted

    def codes(self, option: str, given: Any) -> tuple[np.ndarray, Any]:
        """A code for each row of the table, or -1 for one that has neither a label nor a score; and their labels."""
        import pandas as pd

        labels = aligned_labels(option, labels_of(given, self.table, option), self.kept.sum(), self.index, self.kept)
        codes = np.full(len(self.kept), -1)
        codes[... if len(labels) == len(codes) else self.kept], levels = pd.factorize(labels, size_hint=2**14)
        if codes.min() < 0 and (is_missing := (codes < 0) & self.counted).any():
            raise ValueError(f"{option} has a missing label in row {is_missing.argmax()}.")
        require_distinct_spellings(option, pd.Index(levels))
        return codes, levels


@dataclass(frozen=True)
class SamplingDesign:
    """The units that have a score, which are rows or the smallest clusters, and how they were drawn."""

    kind: SandwichKind
    codes: np.ndarray | None  # the unit of each of the log-likelihood's values, unless each is one
    count: int
    clusters: Any = None  # their number G, or the smaller of two
    df: Any = None  # of the tests, unless the model's own hold
    factor: float = 1.0  # on the whole meat
    repeats: np.ndarray | None = None  # for how many equal units each stands
    ways: tuple[np.ndarray, ...] = ()  # each unit's cluster, in each of two ways
    strata: np.ndarray | None = None  # each unit's
    sizes: np.ndarray | None = None  # of the strata, with the units that the fit left out

    @classmethod
    def of_stream(cls, options: RobustOptions, rows: int) -> "SamplingDesign":
        """The design of rows that come in batches, and so can only be independent."""
        if options.clusters or options.strata is not None or options.lags is not None or POWERS[options.kind]:
            raise ValueError(
                "Clusters, strata, lags, HC3 and CR2 need every row at once, which a fit to a stream does not keep."
            )
        return cls(SandwichKind.of(options, False), None, rows)

    @property
    def power(self) -> float:
        return POWERS[self.kind.name]

    @property
    def needs_units(self) -> bool:
        """Whether the meat needs more than the cross-product of the units' scores."""
        return self.codes is not None or self.strata is not None or bool(self.kind.lags) or self.kind.name == "CR2"

    def corrected(self, nobs: Any, estimated: int) -> "SamplingDesign":
        """With the factor of the kind. HC3 and CR2 correct by leverage, in place of any other."""
        if self.kind.name != "HC1":
            return replace(self, factor=1.0) if self.power else self
        if nobs <= estimated:
            raise ValueError(f"HC1 needs more observations than the {estimated:,} estimates, but has {nobs:,.0f}.")
        return replace(self, factor=self.factor * (nobs - (self.df is not None)) / (nobs - estimated))

    def each_way(self) -> Iterator[tuple["SamplingDesign", Callable[[np.ndarray], np.ndarray]]]:
        """The design of each way of clusters alone, with a function that sums rows for the units by its clusters."""
        if not self.ways:
            yield self, lambda of_units: of_units
        for way in self.ways:
            count = int(way.max()) + 1
            factor = self.factor * count / (count - 1)
            alone = SamplingDesign(self.kind, way[self.codes], count, count, count - 1.0, factor)
            yield alone, partial(_sums, groups=way, weights=np.ones(len(way)))

    def parts(self, scores: Any) -> Iterator[tuple[float, Any]]:
        """Pairs of a number and a matrix, whose cross-products add up to the meat. `scores` may be sparse."""
        scale = None if self.repeats is None else np.where(self.repeats > 0, self.repeats, 1.0) ** -0.5
        if self.strata is not None and self.sizes is not None:
            yield -self.factor, _sums(scores, self.strata, (self.sizes[self.strata] - 1) ** -0.5)
            scale = np.sqrt(self.sizes / (self.sizes - 1).clip(1e-9))[self.strata] * (1.0 if scale is None else scale)
        for way in self.ways:
            yield self.factor * (way.max() + 1) / way.max(), _sums(scores, way, np.ones(len(way)))
        if self.ways:
            yield -self.factor * self.count / (self.count - 1), scores
        elif lags := self.kind.lags:
            yield self.factor / (lags + 1), _moving_sums(scores, lags)
        else:
            yield self.factor, scores if scale is None else scores * scale[:, None]

    def meat(self, scores: np.ndarray, root: np.ndarray | None = None) -> np.ndarray:
        """A matrix whose cross-product is the meat of `scores @ root`, with any negative eigenvalue put at zero."""
        is_long, size = len(scores) > policy().run_numbers, scores.shape[1]
        if root is not None and not is_long:
            scores, root = scores @ root, None
        with blas_threads(size, scores.size < NEVER_THREADED):
            if is_long or self.ways or self.strata is not None:
                products = sum(weight * (part.T @ part) for weight, part in self.parts(scores))
                products = np.asarray(products if root is None else root.T @ products @ root)
                if self.ways and (values := np.linalg.eigvalsh(products)).min(initial=0) < -1e-8 * values.sum():
                    warn(_NOT_DEFINITE)
                return score_rows(products)
            ((weight, part),) = self.parts(scores)
            return qr_triangle(part) * np.sqrt(weight)

    def of_products(self, products: np.ndarray) -> np.ndarray:
        """The same from the cross-product of independent rows' scores, where `needs_units` is false."""
        return score_rows(products * self.factor)


def score_rows(products: np.ndarray) -> np.ndarray:
    """Rows with the cross-product `products` (..., p, p), which stand for scores that were only ever summed."""
    values, vectors = np.linalg.eigh(products)
    return (vectors * np.sqrt(values.clip(0))[..., None, :]).mT


def read_design(options: RobustOptions, rows: LabelledRows, units_of: Callable[[Any], np.ndarray]) -> SamplingDesign:
    """The design that the options describe.

    `units_of` takes a label for each row. It refuses clusters that the model ties together, and otherwise gives that
    of each of the log-likelihood's values, numbered as they first appear.
    """
    kind, is_survey = SandwichKind.of(options, rows.is_sampled), rows.is_sampled or options.strata is not None
    if not options.clusters:
        return _of_rows(options, rows, kind)
    if len(options.clusters) == 1 and not is_survey:
        count = int((codes := units_of(options.clusters[0])).max()) + 1
        return SamplingDesign(kind, codes, count, count, count - 1.0, count / (count - 1))
    import pandas as pd

    # Clusters with one label in different strata are different clusters.
    ways, counted = [rows.codes("cluster", way)[0] for way in options.clusters], rows.counted
    strata, names = (0 * ways[0], None) if options.strata is None else rows.codes("strata", options.strata)
    other, width = ways[-1] if len(ways) == 2 else strata, ways[0].max() + 1
    cells = np.where((ways[0] < 0) | (other < 0), -1, other * width + ways[0])
    units = np.zeros(len(cells), np.intp)
    units[counted], present = pd.factorize(cells[counted])
    design = SamplingDesign(kind, units_of(units[rows.kept]), len(present), len(present))
    if len(ways) == 2:
        both = tuple(pd.factorize(way)[0] for way in np.divmod(present, width))
        if (fewest := int(min(way.max() for way in both)) + 1) < 2:
            raise ValueError("One way of cluster has one label for all rows, but it takes at least two clusters.")
        return replace(design, clusters=fewest, df=fewest - 1.0, ways=both)
    # A cluster whose rows were all left out was still drawn, and has a score of zero.
    drawn = present if counted.all() else pd.unique(cells[cells >= 0])
    sizes = np.bincount(drawn // width).astype(float)
    return _in_strata(design, present // width, sizes, len(present), names, "cluster")


def _of_rows(options: RobustOptions, rows: LabelledRows, kind: SandwichKind) -> SamplingDesign:
    """The design whose units are the rows, or each repeat of one."""
    repeats = None if rows.is_sampled else rows.weights
    design = SamplingDesign(kind, None, int(rows.kept.sum()), repeats=repeats)
    if repeats is not None and (options.lags is not None or options.kind == "CR2"):
        what = "lags need" if options.lags is not None else "CR2 without a cluster needs"
        raise ValueError(f"{what} a row for each observation, so they do not go with freq_weights.")
    if options.lags is not None:
        if options.lags >= design.count:
            raise ValueError(f"lags must be fewer than the {design.count:,} rows, but is {options.lags:,}.")
        return design
    if options.kind == "CR2":
        return replace(design, df=design.count - 1.0)
    if options.strata is None and not rows.is_sampled:
        return design
    nobs = rows.counted.sum() if repeats is None else repeats.sum()
    if options.strata is None:
        return _in_strata(design, np.zeros(1, int), np.full(1, float(len(rows.kept))), nobs, None, "row")
    strata, names = rows.codes("strata", options.strata)
    sizes = np.bincount(strata[strata >= 0]) if repeats is None else np.bincount(strata[rows.kept].clip(0), repeats)
    of_rows = np.where(rows.counted, strata, strata[rows.counted.argmax()])[rows.kept]
    return _in_strata(design, of_rows, sizes.astype(float), nobs, names, "row")


def _in_strata(
    design: SamplingDesign, strata: np.ndarray, sizes: np.ndarray, units: float, names: Any, unit: str
) -> SamplingDesign:
    """The design with each unit's stratum, and the `sizes` of those. Without `names`, all the units are in one."""
    present = np.flatnonzero(np.bincount(strata))
    if len(lonely := present[sizes[present] <= 1]):
        place = "The sample" if names is None else f"The stratum {names.tolist()[lonely[0]]!r}"
        advice = "" if names is None else " Merge it with a similar stratum."
        raise ValueError(f"{place} has only one {unit}, so its variance cannot be estimated.{advice}")
    design = replace(design, df=max(float(units - len(present)), 1.0))
    if names is None:  # The scores add up to zero, so they need no centring.
        return replace(design, factor=sizes[0] / (sizes[0] - 1))
    return replace(design, strata=strata, sizes=sizes)


def _sums(scores: Any, groups: np.ndarray, weights: np.ndarray) -> Any:
    from scipy import sparse

    return sparse.csc_array((weights, groups, np.arange(len(groups) + 1)), (groups.max() + 1, len(groups))) @ scores


def _moving_sums(scores: Any, lags: int) -> Any:
    """The sum of the scores in each window of `lags` + 1 rows, with the windows that overhang an end."""
    count = scores.shape[0]
    if not isinstance(scores, np.ndarray):
        from scipy import sparse

        return sparse.diags_array(np.ones(lags + 1), offsets=-np.arange(lags + 1), shape=(count + lags, count)) @ scores
    sums = np.zeros((count + lags, scores.shape[1]))
    sums[:count] = scores
    sums[lags + 1 :] -= scores[:-1]
    return np.cumsum(sums, 0, out=sums)
