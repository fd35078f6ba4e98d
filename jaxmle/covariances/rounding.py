"""Tell the negative eigenvalues that rounding gave a semidefinite matrix from those of a matrix that is wrong."""

import numpy as np

from jaxmle.covariances.matrices import ROUNDING

# As a share of the mean diagonal: the coarsest rounding, and the most that its errors may add up to by their pattern.
_COARSEST = 0.05
# The rows from which the last digit is read, and the eigenvalues that are examined.
_SAMPLE = 64


def beyond_rounding(matrix: np.ndarray, values: np.ndarray, vectors: np.ndarray) -> int | None:
    """The index of the lowest eigenvalue that rounding cannot explain, if any. `values` ascend.

    Errors of at most E move the eigenvalue of a vector v by at most |v|' E |v|. That bound is tight where a few levels
    contradict each other. For many levels it is far too wide, since independent errors grow only as their square root.
    """
    typical, count = matrix.diagonal().mean(), len(matrix)
    lowest = -values[values < -ROUNDING * matrix.diagonal().max() * np.sqrt(count)][:_SAMPLE]
    if not len(lowest):
        return None
    rows = np.arange(0, count, -(-count // _SAMPLE))
    # The diagonal is left out, since a small ridge is often added to it after the rounding.
    sample = matrix[rows][rows[:, None] != np.arange(count)]
    step, share = _fixed_step(sample, _COARSEST * typical), _relative_step(sample)
    sizes = abs(vectors[:, : len(lowest)])
    worst = (step * sizes.sum(0) ** 2 + share * (sizes * (abs(matrix) @ sizes)).sum(0)) / 2
    independent = step * np.sqrt(count) + share * np.linalg.norm(matrix, axis=1).max()
    is_beyond = lowest > np.minimum(worst, max(independent, _COARSEST * typical))
    return int(is_beyond.argmax()) if is_beyond.any() else None


def _fixed_step(entries: np.ndarray, coarsest: float) -> float:
    """The unit of the last decimal, or of the grid that a later scaling made of it; else 0."""
    distinct = np.unique(entries)
    gaps = np.diff(distinct)
    if coarsest <= 0 or not len(gaps):
        return 0.0
    decimals = 10.0 ** (np.floor(np.log10(coarsest)) - np.arange(6))
    steps = [step for step in decimals if _are_whole(distinct / step)]
    if gaps.min() < coarsest and len(gaps) > 10 and _are_whole(gaps / gaps.min()):
        steps.append(gaps.min())
    return max(steps, default=0.0)


def _relative_step(entries: np.ndarray) -> float:
    """The most that the last of three to six significant digits, or of half precision, is worth, as a share; else 0."""
    sizes = abs(entries[entries != 0])
    leading = sizes / 10 ** np.floor(np.log10(sizes))
    steps = [step for step in 10.0 ** -np.arange(2, 6) if _are_whole(leading / step)]
    if not (np.frexp(sizes)[0] * 2**11 % 1).any():
        steps.append(2.0**-10)
    return max(steps, default=0.0)


def _are_whole(numbers: np.ndarray) -> bool:
    """Up to the error of single precision."""
    return bool((abs(numbers - numbers.round()) < np.minimum(1e-3 + 2e-7 * abs(numbers), 0.1)).all())
