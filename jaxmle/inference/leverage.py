"""The leverage of clusters: corrections of their scores, and the degrees of freedom of a clustered error.

Take coordinates in which the information is the identity, and let H_g be the part of it that cluster g holds. If the
model is right, the true score s_g has covariance H_g, and the fitted one is s_g - H_g Σ s_h, with covariance
H_g - H_g². CR2 multiplies it by A_g = (I - H_g)^(-1/2), which restores H_g, and HC3 by (I - H_g)⁻¹, which is one Newton
step of leaving the cluster out. HC0 has A_g = I.

For q contrasts C, put U_g = A_g C and B_g = H_g U_g. The sandwich is V = Σ t_g t_g', where t_g is U_g' times the fitted
score. Its distribution is worked out for normal true scores with the covariances a_g H_g, whose sum is T. CR2 takes the
model at its word, so a_g = 1. But one clusters because rows are correlated, which gives a cluster of n rows Kish's
design effect 1 + (n - 1) r, and lets the large clusters dominate the error. So the other kinds take a_g = 1 + n_g / n̄,
which is the correlation that doubles the variance of an average cluster. Even clusters do not notice it. Then

    Cov(t_g, t_h) = Ω_gh = δ_gh D_g - B_g'P_h - P_g'B_h,    where D_g = a_g U_g'B_g and P_g = (a_g I - T / 2) B_g.

So V has the mean Σ Ω_gg, and the truth is C'TC. In units where that mean is I, the variances of V's entries add up to
Σ tr(Ω_gh²) + (tr Ω_gh)², which for a Wishart matrix on η degrees of freedom is q (q + 1) / η. For one contrast η is
Satterthwaite's, and for several it leads to Hotelling's test. Strata centre the t_g, and with them the B_g and P_g.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxmle.inference.meat import SamplingDesign
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.rows import summed
from jaxmle.progress import checkpoint

# The most numbers in the clusters' information: their count times the square of the parameters'.
MOST_LEVERAGE = 2**25
# The same where they serve the default's degrees of freedom alone, which should cost less than the fit. From
# `_MANY_CLUSTERS` on, they are sought only if some cluster stands out, and below that up to the larger limit.
MOST_BY_DEFAULT, _MANY_CLUSTERS = 2**22, 100
# The textbook's degrees of freedom, such as G - 1, stand unless a 95% interval would then miss more often than this.
MOST_MISSED = 0.065
# The most multiplications for a number of degrees of freedom in each of many rows.
_MOST_WORK = 2e10
_FEWEST_DF = 0.1
# The step, in standard errors, of differences of the scores.
_STEP = 1e-4


@immutable(eq=False)
class ClusterLeverage:
    """Gives the degrees of freedom of contrasts of some estimates, whose covariance by the model is `root @ root.T`.

    Clusters in two ways have the fewer of each way's, which extends the usual rule of the smaller G.
    """

    root: np.ndarray
    ways: tuple["ClusterShares", ...]
    df: float  # the design's, such as G - 1

    @classmethod
    def of(
        cls,
        design: SamplingDesign,
        root: np.ndarray,
        scores: np.ndarray,
        shares: Callable[[SamplingDesign], np.ndarray],
        sizes: np.ndarray | None = None,
    ) -> "ClusterLeverage | None":
        """The leverage of a design's clusters, or None if it is not needed.

        Args:
            design: The design, whose units are rows or the smallest clusters.
            root: Of the model's covariance, with a row for each estimate.
            scores: The units' scores along the columns of the root.
            shares: Takes a design with one way of clusters, and gives their H_g along the columns of the root.
            sizes: How many independent rows, by the model, each unit holds. None if the model correlates them.
        """
        ways = []
        for way, totals in design.each_way():
            if _needs_leverage(way, totals(scores)):
                ways.append(ClusterShares.of(way, shares(way), None if sizes is None else totals(sizes)))
        return cls(root, tuple(ways), design.df) if ways else None

    @property
    def size(self) -> int:
        """The number of estimates."""
        return len(self.root)

    def restricted(self, rows: Any) -> "ClusterLeverage":
        """The same for the combinations in `rows`, as if those were the estimates. They may read the first few."""
        return replace(self, root=rows @ self.root[: rows.shape[-1]])

    def degrees(self, rows: Any) -> np.ndarray:
        """The degrees of freedom of each combination in `rows`. Very many all get the fewest of an even sample."""
        contrasts = self.restricted(rows).root
        step = max(1, int(np.ceil(len(contrasts) * self.ways[0].information.size / _MOST_WORK)))
        df = np.min([way.degrees(contrasts[::step]) for way in self.ways], 0)
        df = df if self.ways[0].is_satterthwaite else np.minimum(df, self.df)
        return df if step == 1 else np.full(len(contrasts), df.min())

    def joint_degrees(self) -> tuple[float, float]:
        """For the F test of all the estimates, the denominator's degrees of freedom and a factor for the statistic."""
        df, factor = min(way.joint_degrees(self.root) for way in self.ways)
        return df if self.ways[0].is_satterthwaite else min(df, self.df), factor


@immutable(eq=False)
class ClusterShares:
    """One way of clusters, with what each holds of the information."""

    information: np.ndarray  # each H_g
    adjustment: np.ndarray | None  # each A_g
    design_effects: np.ndarray  # each a_g
    strata: np.ndarray | None  # each cluster's, numbered from 0
    factor: float  # on the whole meat
    df: float  # the clusters less the strata
    is_satterthwaite: bool

    @classmethod
    def of(cls, design: SamplingDesign, shares: np.ndarray, sizes: np.ndarray | None = None) -> "ClusterShares":
        """From the clusters' H_g and any numbers of rows. They share equally what the H_g lack of the identity."""
        shares, strata, is_satterthwaite = (shares + shares.mT) / 2, None, design.kind.name == "CR2"
        repeats = np.ones((len(shares), 1, 1)) if design.repeats is None else design.repeats[:, None, None]
        shares = shares / np.where(repeats > 0, repeats, 1) + (np.eye(shares.shape[1]) - shares.sum(0)) / repeats.sum()
        adjustment = _inverse_power(shares, design.power) if design.power else None
        effects = np.ones(len(shares)) if sizes is None or is_satterthwaite else 1 + sizes / sizes.mean()
        if design.strata is not None and design.sizes is not None:  # A cluster that the fit left out holds nothing.
            present, strata, counts = np.unique(design.strata, return_inverse=True, return_counts=True)
            absent = np.repeat(np.arange(len(present)), design.sizes[present].astype(int) - counts)
            strata, effects = np.r_[strata, absent], np.pad(effects, (0, len(absent)))
            shares = np.pad(shares, ((0, len(absent)), (0, 0), (0, 0)))
        return cls(shares, adjustment, effects, strata, design.factor, design.df, is_satterthwaite)

    def adjusted(self, scores: np.ndarray) -> np.ndarray:
        """Each cluster's score times its A_g."""
        return scores if self.adjustment is None else (self.adjustment @ scores[..., None])[..., 0]

    def degrees(self, contrasts: np.ndarray) -> np.ndarray:
        """The degrees of freedom of each row of `contrasts`."""
        with np.errstate(all="ignore"):
            contrasts = contrasts / abs(contrasts).max(-1, keepdims=True, initial=0)
            contrasts = contrasts / np.sqrt(np.vecdot(contrasts @ self._total, contrasts))[:, None]
        df, usable = np.full(len(contrasts), self.df), np.flatnonzero(np.isfinite(contrasts).all(-1))
        length = max(1, 2**19 // self.information[..., 0].size) if self.information.size else len(df) + 1
        for part in (usable[first : first + length] for first in range(0, len(usable), length)):
            checkpoint()
            mean, eta = self._moments(contrasts[part, :, None])
            df[part] = self._matched(eta, mean[:, 0, 0].clip(1e-14), 1)
        return df

    def joint_degrees(self, contrasts: np.ndarray) -> tuple[float, float]:
        """For the F test of all the `contrasts`, the denominator's degrees of freedom and the statistic's factor."""
        (count, size, _), q = self.information.shape, len(contrasts)
        if q > min(count, size) or (min(count, 2 * size) * q) ** 2 > MOST_LEVERAGE:
            return self.df, 1.0
        contrasts = np.linalg.qr(np.nan_to_num(contrasts).T)[0]
        values, vectors = np.linalg.eigh(self._moments(contrasts[None])[0][0])
        contrasts = contrasts @ vectors / np.sqrt(values.clip(1e-14))
        bias = q / np.vdot(contrasts, self._total @ contrasts)
        df = float(self._matched(self._moments(contrasts[None])[1], bias, q)[0])
        return df, df / (df + q - 1) if self.is_satterthwaite else 1.0

    @cached_property
    def _total(self) -> np.ndarray:
        """T, the covariance of the total score."""
        return np.tensordot(self.design_effects, self.information, 1)

    def _moments(self, contrasts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For n sets of `contrasts` (n, columns, q), the sandwich's mean; and η, if that is a multiple of I."""
        (n, size, q), count, effects = contrasts.shape, len(self.information), self.design_effects[:, None, None]
        by_set = lambda x: np.ascontiguousarray(x.reshape(len(x), -1, n, q).transpose(2, 0, 1, 3))
        U: np.ndarray = contrasts.transpose(1, 0, 2).reshape(1, size, n * q)
        U = U if self.adjustment is None else self.adjustment @ U
        B = self.information @ U
        D = effects * np.einsum("ngas,ngat->ngst", by_set(U), by_set(B))
        # With L = [B, P] and R = [P, B], the part of Ω_gh that all the clusters share is L_g'R_h.
        L = np.concatenate([B, effects * B - self._total / 2 @ B], 1)
        inner = lambda x, y: (x * y).sum((2, 3)) + np.linalg.trace(x) * np.linalg.trace(y)
        if self.strata is None:
            weights, variance = np.ones(count), inner(D, D).sum(1)
        else:
            sizes = np.bincount(self.strata)
            totals = lambda x: summed(self.strata, x.T, len(sizes)).T
            weights, of_strata = (sizes / (sizes - 1))[self.strata], totals(D.swapaxes(0, 1)).swapaxes(0, 1)
            L = (L - (totals(L) / sizes[:, None, None])[self.strata]) * np.sqrt(weights)[:, None, None]
            variance = inner(D, D) @ (weights * (2 - weights)) + inner(of_strata, of_strata) @ (sizes - 1.0) ** -2
        L = by_set(L)
        R = np.roll(L, size, 2)
        shared = np.einsum("ngas,ngat->ngst", L, R)
        # The sums over all pairs of clusters go through the smaller of two cross-products.
        if count > 2 * size:
            cross = ((flat := L.reshape(n, count, -1)).mT @ flat).reshape(n, 2 * size, q, 2 * size, q)
            other = np.roll(cross, size, (1, 3))
            pairs = np.einsum("nasbt,natbs->n", cross, other) + np.einsum("nasbt,nasbt->n", cross, other)
        else:
            left, right = (x.swapaxes(1, 2).reshape(n, 2 * size, -1) for x in (L, R))
            cross = (left.mT @ right).reshape(n, count, q, count, q)
            pairs = np.einsum("ngsht,ngths->n", cross, cross) + np.square(cross.trace(0, 2, 4)).sum((1, 2))
        mean, variance = (D - shared).sum(1), variance + pairs - 2 * inner(D, shared) @ weights
        with np.errstate(all="ignore"):
            eta = (q + 1) / q * np.square(np.linalg.trace(mean)) / variance
        return mean * self.factor, np.where(eta > 1, np.minimum(eta, count), 1.0)

    def _matched(self, eta: np.ndarray, bias: Any, q: int) -> np.ndarray:
        """The denominator's degrees of freedom, where the sandwich has η and is `bias` times the truth on average.

        Under CR2 they are Hotelling's. Otherwise they are G - 1, unless a 5% test would reject too often; and then
        those at which its critical value is Hotelling's, over the bias.
        """
        from scipy.special import fdtrc, fdtri

        df = np.maximum(eta - q + 1, _FEWEST_DF)
        if self.is_satterthwaite:
            return df
        stretch, matched = (df + q - 1) / df / bias, np.full(len(df), self.df)
        is_short = fdtrc(q, df, fdtri(q, self.df, 0.95) / stretch) > MOST_MISSED
        if is_short.any():
            grid = np.linspace(1 / self.df, 1 / _FEWEST_DF, 400)
            critical = np.log(fdtri(q, df[is_short], 0.95) * stretch[is_short])
            matched[is_short] = 1 / np.interp(critical, np.log(fdtri(q, 1 / grid, 0.95)), grid)
        return matched


@immutable(eq=False)
class LeverageOfMany:
    """The same for many datasets, each with its G - 1 in `df`. A member is None where that number stands."""

    members: np.ndarray
    df: np.ndarray

    @classmethod
    def of(cls, found: dict[Any, ClusterLeverage | None], df: np.ndarray) -> "LeverageOfMany | None":
        return cls(np.array([found.get(k) for k in range(len(df))], object), df) if any(found.values()) else None

    def __getitem__(self, which: Any) -> Any:
        members, df = self.members[which], self.df[which]
        return LeverageOfMany.of(dict(enumerate(members)), df) if np.ndim(df) else members

    @property
    def size(self) -> int:
        return next(member.size for member in self.members if member)

    def restricted(self, rows: Any) -> "LeverageOfMany":
        members = [member and member.restricted(its_rows) for member, its_rows in self._paired(rows)]
        return replace(self, members=np.array(members, object))

    def degrees(self, rows: Any) -> np.ndarray:
        pairs = zip(self._paired(rows), self.df, strict=True)
        return np.array([one.degrees(its) if one else np.full(its.shape[0], df) for (one, its), df in pairs])

    def joint_degrees(self) -> tuple[np.ndarray, np.ndarray]:
        pairs = zip(self.members, self.df, strict=True)
        df, scale = np.array([member.joint_degrees() if member else (df, 1.0) for member, df in pairs]).T
        return df, scale

    def _paired(self, rows: Any) -> list[tuple[Any, Any]]:
        return [(member, rows[k] if rows.ndim > 2 else rows) for k, member in enumerate(self.members)]


def shares_along(root: np.ndarray, information: np.ndarray) -> np.ndarray:
    """The clusters' H_g along the columns of a `root`, from their `information` about the leading coordinates."""
    return (leading := root[: information.shape[-1]]).T @ information @ leading


def information_by_differences(scores: Callable[[np.ndarray], np.ndarray], root: np.ndarray) -> np.ndarray:
    """The clusters' information beside latents, from a function that gives their `scores` after a step from the fit.

    A cluster's observed information in a variance of the latents says more of its luck than of its leverage. Such a
    coordinate shows by an entry that is nearly a multiple of another's score, and it is left out.
    """
    steps, here = _STEP * np.linalg.norm(root, axis=1), scores(np.zeros(len(root)))
    with np.errstate(all="ignore"):
        information = np.nan_to_num(np.stack([here - scores(step) for step in np.diag(steps)], -1) / steps)
    is_kept = np.nan_to_num(explained_by_scores(information, here)).max(0) <= 0.8
    return information * is_kept * is_kept[:, None]


def explained_by_scores(information: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each entry (a, b) off the diagonal of the units' `information`, its R² as a multiple of their score in a."""
    with np.errstate(all="ignore"):
        sizes = np.einsum("gab,gab->ab", information, information) * np.square(scores).sum(0)[:, None]
        return np.einsum("gab,ga->ab", information, scores) ** 2 / sizes * (1 - np.eye(len(sizes)))


def _needs_leverage(design: SamplingDesign, scores: np.ndarray) -> bool:
    """Whether to find the information of one way of clusters, given their `scores`.

    HC0 and HC1 want it for their degrees of freedom alone, and so not where every contrast rests on many clusters.
    """
    count, size = scores.shape
    if design.power:
        require_room_for_leverage(design.kind.name, count, size)
    if design.power or design.clusters is None or design.repeats is not None:
        return bool(design.power)
    most = MOST_LEVERAGE if count < _MANY_CLUSTERS else MOST_BY_DEFAULT
    if not 0 < count * size**2 <= most or not np.isfinite(scores).all():
        return False
    scores = scores[:, scores.any(0)]
    values, vectors = np.linalg.eigh(scores.T @ scores)
    if count < _MANY_CLUSTERS or not len(values) or values[0] < 1e-6 * values[-1]:
        return True
    return bool((np.square(scores @ vectors) @ (1 / values)).max() > 0.1)


def require_room_for_leverage(what: str, count: int, size: int) -> None:
    if count * size**2 > MOST_LEVERAGE:
        raise ValueError(
            f"{what} needs a matrix of {size:,} by {size:,} for each of {count:,} rows or clusters, and the limit is "
            f"{MOST_LEVERAGE:,} numbers."
        )


def _inverse_power(shares: np.ndarray, power: float) -> np.ndarray:
    """(I - H)^-power for each H. A direction that one unit has to itself has no residual, and gets zero."""
    norms = np.sqrt(np.einsum("gab,gab->g", shares, shares))
    is_large, identity = norms > 0.05, np.eye(shares.shape[-1])
    terms = int(np.log(1e-12) / np.log(norms[~is_large].max(initial=1e-6)))
    powers = identity + shares * (power + terms - 1) / terms
    for k in range(terms - 1, 0, -1):  # The binomial series is far quicker than so many eigenvalues.
        powers = shares @ powers
        powers *= (power + k - 1) / k
        powers += identity
    values, vectors = np.linalg.eigh(shares[is_large])
    scales = np.where(values < 1 - 1e-8, (1 - values).clip(1e-8) ** -power, 0.0)
    powers[is_large] = vectors * scales[:, None, :] @ vectors.mT
    return powers
