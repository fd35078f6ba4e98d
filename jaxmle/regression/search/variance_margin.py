"""A bound that says whether the likelihood could be higher at a much smaller variance than the fitted one, or at zero.

A small standard error does not rule that out. Where a few rows make some groups look far apart, and many rows show the
others to be alike, both a large and a small variance can be sharp maxima.
"""

import numpy as np

# A margin above this rules out such a maximum. With even groups, that takes about two standard errors.
CLEAR = 2.0
# The shares d by which the variance is cut.
_CUTS = np.array([0.5, 0.75, 0.9, 0.97, 1.0])


def margin(explained: np.ndarray, information: np.ndarray, count: np.ndarray, ratio: np.ndarray) -> np.ndarray:
    """A lower bound on the deviance that cutting a variance by a share d >= 1/2 costs, over d^2.

    The variance is that of `count` effects, and `ratio` times an average one's sampling variance. `explained` sums
    their squared standardized modes, and `information` is about its logarithm, with the other parameters unknown.
    The arguments broadcast together, and the result is the least bound over several d.

    With u the modes and w their shrinkage factors, the cut adds sum u^2 d / (1 - d w) to the sum of squares and takes
    sum -log(1 - d w) from the log-determinant. At a maximum the two derivatives give sum w = sum u^2, and
    sum u^2 w = information + sum w^2 / 2. Jensen's inequality then bounds the first sum. The second is largest, for
    given means of w and of w / (1 - w), if the groups that have any information all have the same.
    """
    cuts = _CUTS.reshape(-1, *[1] * np.ndim(explained))
    with np.errstate(all="ignore"):
        shrinkage = np.minimum(information / explained + explained / count / 2, 1 - 1e-9)
        common = np.maximum(1 - explained / count / ratio, explained / count)
        cost = explained * (cuts / (1 - cuts * shrinkage) + np.log1p(-cuts * common) / common)
    return np.nan_to_num((cost / cuts**2).min(axis=0))
