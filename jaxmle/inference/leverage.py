"""The leverage of clusters: corrections of their scores, and the degrees of freedom of a clustered error.

Take coordinates in which the information is the identity, and let H_g be the part of it that cluster g holds. If the
model is right, the true score s_g has covariance H_g, and the fitted one is s_g - H_g Σ s_h, with covariance
H_g - H_g². CR2 multiplies it by A_g = (I - H_g)^(-1/2), which restores H_g, and HC3 by (I - H_g)⁻¹, which is one Newton
step of leaving the cluster out. HC0 has A_g = I.

For q contrasts C with the model's covariance I, put U_g = A_g C and B_g = H_g U_g. The sandwich is V = Σ t_g t_g', for
normal t_g with Cov(t_g, t_h) = Ω_gh = δ_gh U_g'B_g - B_g'B_h. So V has the mean Σ Ω_gg. In units where that is I, its
entries' variances add up to Σ tr(Ω_gh²) + (tr Ω_gh)², which for a Wishart matrix on η degrees of freedom is
q (q + 1) / η. For one contrast η is Satterthwaite's, and for several it leads to Hotelling's test.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxmle.inference.meat import SamplingDesign
from jaxmle.progress import checkpoint

# The most numbers in the clusters' information: their count times the square of the parameters'.
MOST_LEVERAGE = 2**25
# The same where they serve the default's degrees of freedom alone, which should cost less than the fit.
MOST_BY_DEFAULT = 2**22
# G - 1 degrees of freedom stand unless a 95% interval would then miss more often than this.
MOST_MISSED = 0.065
# The most multiplications for a number of degrees of freedom in each of many rows.
_MOST_WORK = 2e10
_FEWEST_DF = 0.1


@dataclass(frozen=True, eq=False)
class ClusterLeverage:
    """Gives the degrees of freedom of contrasts of some estimates, whose covariance by the model is `root @ root.T`."""

    root: np.ndarray
    information: np.ndarray  # each H_g, along the columns of the root
    adjustment: np.ndarray | None  # each A_g
    factor: float  # on the whole meat
    df: float  # G - 1
    is_satterthwaite: bool

    @classmethod
    def of(cls, design: SamplingDesign, root: np.ndarray, information: np.ndarray) -> "ClusterLeverage":
        """From each cluster's `information` about the leading coordinates. They share the rest of it equally."""
        leading = root[: information.shape[-1]]
        shares = leading.T @ information @ leading
        shares = (shares + shares.mT) / 2
        repeats = np.ones((len(shares), 1, 1)) if design.repeats is None else design.repeats[:, None, None]
        shares = shares / np.where(repeats > 0, repeats, 1) + (np.eye(root.shape[1]) - shares.sum(0)) / repeats.sum()
        adjustment = _inverse_power(shares, design.power) if design.power else None
        return cls(root, shares, adjustment, design.factor, design.df, design.kind.name == "CR2")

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
        if (step := int(np.ceil(len(contrasts) * self.information.size / _MOST_WORK))) > 1:
            return np.full(len(contrasts), self._degrees(contrasts[::step]).min())
        return self._degrees(contrasts)

    def joint_degrees(self) -> tuple[float, float]:
        """For the F test of all the estimates, the denominator's degrees of freedom and a factor for the statistic."""
        (count, size, _), q = self.information.shape, len(self.root)
        if q > min(count, size) or (min(count, size) * q) ** 2 > MOST_LEVERAGE:
            return self.df, 1.0
        contrasts = np.linalg.qr(np.nan_to_num(self.root).T)[0]
        values, vectors = np.linalg.eigh(self._moments(contrasts[None])[0][0])
        values = values.clip(1e-14)
        eta = self._moments((contrasts @ vectors / np.sqrt(values))[None])[1]
        df = float(self._matched(eta, 1 / np.mean(1 / values), q)[0])
        return df, df / (df + q - 1) if self.is_satterthwaite else 1.0

    def _degrees(self, contrasts: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            contrasts = contrasts / abs(contrasts).max(-1, keepdims=True, initial=0)
            contrasts = contrasts / np.linalg.norm(contrasts, axis=-1, keepdims=True)
        df, usable = np.full(len(contrasts), self.df), np.flatnonzero(np.isfinite(contrasts).all(-1))
        length = max(1, 2**19 // self.information[..., 0].size) if self.information.size else len(df) + 1
        for part in (usable[first : first + length] for first in range(0, len(usable), length)):
            checkpoint()
            mean, eta = self._moments(contrasts[part, :, None])
            df[part] = self._matched(eta, mean[:, 0, 0].clip(1e-14), 1)
        return df

    def _moments(self, contrasts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For n sets of `contrasts` (n, columns, q), the sandwich's mean; and η, if that is a multiple of I."""
        (n, size, q), count = contrasts.shape, len(self.information)
        U: np.ndarray = contrasts.transpose(1, 0, 2).reshape(1, size, n * q)
        U = U if self.adjustment is None else self.adjustment @ U
        B = np.ascontiguousarray((self.information @ U).reshape(count, size, n, q).transpose(2, 0, 1, 3))
        U = U.reshape(-1, size, n, q).transpose(2, 0, 1, 3)
        shared = np.einsum("ngas,ngat->ngst", B, B)
        diagonal = np.einsum("ngas,ngat->ngst", U, B) - shared
        squares = lambda omega: (np.square(omega).sum((2, 3)) + np.square(np.linalg.trace(omega))).sum(1)
        # The sums over all pairs of clusters go through the smaller of two cross-products.
        tall = (B if count > size else B.swapaxes(1, 2)).reshape(n, max(count, size), -1)
        cross = (tall.mT @ tall).reshape(n, *(min(count, size), q) * 2)
        traces = cross if count > size else np.trace(cross, axis1=2, axis2=4)
        pairs = np.einsum("nasbt,natbs->n", cross, cross) + np.square(traces).reshape(n, -1).sum(1)
        mean, variance = diagonal.sum(1), pairs - squares(shared) + squares(diagonal)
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


@dataclass(frozen=True, eq=False)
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


def needs_leverage(design: SamplingDesign, scores: np.ndarray) -> bool:
    """Whether to find the units' information, given their `scores` along a root of the model's covariance.

    HC0 and HC1 want it for their degrees of freedom alone, and so not where every contrast rests on many clusters.
    """
    count, size = scores.shape
    if design.power:
        require_room_for_leverage(design.kind.name, count, size)
    if design.power or design.codes is None or design.ways or design.strata is not None:
        return bool(design.power)
    if not 0 < count * size**2 <= MOST_BY_DEFAULT or not np.isfinite(scores).all():
        return False
    scores = scores[:, scores.any(0)]
    values, vectors = np.linalg.eigh(scores.T @ scores)
    if count < 100 or not len(values) or values[0] < 1e-6 * values[-1]:
        return True
    return bool((np.square(scores @ vectors) @ (1 / values)).max() > 0.1)


def require_room_for_leverage(what: str, count: int, size: int) -> None:
    if count * size**2 > MOST_LEVERAGE:
        raise ValueError(
            f"{what} needs a matrix of {size:,} by {size:,} for each of {count:,} rows or clusters, and the limit is "
            f"{MOST_LEVERAGE:,} numbers."
        )


def adjusted_scores(scores: np.ndarray, leverage: ClusterLeverage | None) -> np.ndarray:
    """Each unit's score times its A_g."""
    if leverage is None or leverage.adjustment is None:
        return scores
    return (leverage.adjustment @ scores[..., None])[..., 0]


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
