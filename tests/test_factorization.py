"""The sparse factorization against dense algebra, on seeded random patterns."""

import jax
import numpy as np
import pytest
from scipy import sparse

from jaxmle.linalg import ordering, symbolic
from jaxmle.linalg.cholesky import factorize
from jaxmle.linalg.symbolic import TooLargeError, analyse

close = np.testing.assert_allclose


def lattice(rng, side=17):
    nodes = rng.permutation(side**2).reshape(side, side)
    return np.r_[nodes[1:].flat, nodes[:, 1:].flat], np.r_[nodes[:-1].flat, nodes[:, :-1].flat]


def within(labels):
    return np.nonzero(labels == labels[:, None])


def bordered(rng, edges, width):
    size = np.max(edges) + 1
    return np.c_[edges, np.indices((size + width, width)).reshape(2, -1) + np.array([[0], [size]])]


PATTERNS = {
    "diagonal": lambda rng: (np.arange(40), np.arange(40)),
    "blocks": lambda rng: within(rng.integers(60, size=200)),
    "nested": lambda rng: (np.arange(300), np.r_[np.zeros(5, int), rng.integers(5, size=45), rng.integers(5, 50, 250)]),
    "band": lambda rng: np.nonzero(abs(np.arange(300) - np.arange(300)[:, None]) <= rng.integers(1, 6)),
    "lattice": lattice,
    "crossed": lambda rng: (rng.integers(300, size=900), rng.integers(300, 400, 900)),
    "scattered": lambda rng: rng.integers(300, size=(2, rng.integers(100, 1200))),
    "dense": lambda rng: np.indices((70, 70)).reshape(2, -1),
    "blocks and border": lambda rng: bordered(rng, within(rng.integers(90, size=200)), rng.integers(1, 6)),
    "lattice and border": lambda rng: bordered(rng, lattice(rng), rng.integers(1, 6)),
}


def definite(edges, rng):
    """Entries on either side of the diagonal, some repeated, in badly matched units."""
    size = np.max(edges) + 1
    i, j = (np.r_[ends, np.arange(size)] for ends in edges)
    values = rng.normal(size=len(i))
    values[-size:] += 0.1 - np.linalg.eigvalsh(dense(i, j, values))[0]
    units = np.exp(rng.normal(0, 3, size))
    return i, j, values * units[i] * units[j], units


def dense(i, j, values):
    matrix = sparse.coo_array((values, (i, j))).toarray()
    return (matrix + matrix.T) / 2


def check(i, j, values, units, rng, transform=lambda function: function, **options):
    def everything(plan, values, sides, changes):
        factor = factorize(plan, values)
        return factor.logdet, factor.solve(sides), factor.selected_inverse(), factor.inverse_change(changes)

    scale, sides, changes = units[i] * units[j], rng.normal(size=(2, len(units))), rng.normal(size=(2, len(i)))
    plan, matrix = analyse(i, j, len(units), **options), dense(i, j, values / scale)
    logdet, solved, selected, changed = map(
        np.asarray, transform(everything)(plan, values, sides * units, changes * scale)
    )
    inverse = np.linalg.inv(matrix)
    close(logdet, np.linalg.slogdet(matrix)[1] + 2 * np.log(units).sum(), rtol=1e-11)
    close(solved * units, sides @ inverse, atol=1e-9)
    close(selected * scale, inverse[i, j], atol=1e-10)
    close(changed * scale, [-(inverse @ dense(i, j, own) @ inverse)[i, j] for own in changes], atol=1e-8)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", PATTERNS)
def test_any_pattern_matches_dense_algebra(name, seed, monkeypatch):
    if seed == 2:  # as if the matrix were large
        monkeypatch.setattr(ordering, "WIDEST", 5)
        monkeypatch.setattr(symbolic, "BATCH_SIZE", 500)
        monkeypatch.setattr(symbolic, "BATCH_COST", 0)
    rng = np.random.default_rng(seed)
    check(*definite(PATTERNS[name](rng), rng), rng)


@pytest.mark.parametrize("most_compiled", [100, 0])
def test_under_jit_whether_compiled_or_called_back(most_compiled, set_policy):
    set_policy(most_compiled_batches=most_compiled)
    rng = np.random.default_rng(0)
    with jax.enable_x64():
        check(*definite(bordered(rng, (np.arange(1, 60), np.arange(59)), 2), rng), rng, jax.jit)


def test_a_saddle_point_whose_leading_block_is_singular():
    """A random walk's precision, with the sum of its states constrained."""
    steps, rng = np.diff(np.eye(100), axis=0), np.random.default_rng(0)
    matrix = np.block([[steps.T @ steps, np.ones((100, 1))], [np.ones(100), -0.5]])
    (i, j), units = np.nonzero(matrix), np.exp(rng.normal(0, 3, 101))
    values = matrix[i, j] * units[i] * units[j]
    check(i, j, values + 0.05 * (i == j) * units[i] ** 2, units, rng, last=[7, 100], negative=1)
    logdets = [factorize(analyse(i, j, 101, [7, 100], negative), values).logdet for negative in (0, 1, 2)]
    close(logdets, [np.nan, np.linalg.slogdet(matrix)[1] + 2 * np.log(units).sum(), np.nan], rtol=1e-10)


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("fault", [-1, np.nan])
def test_a_matrix_that_is_not_definite_has_no_determinant(name, fault):
    rng = np.random.default_rng(0)
    i, j, values, units = definite(PATTERNS[name](rng), rng)
    values[np.isin(i, [3, 30]) & (i == j)] *= fault  # Two, so that the determinant may be positive.
    assert np.isnan(factorize(analyse(i, j, len(units)), values).logdet)


def test_a_band_takes_few_batches_and_linear_storage():
    plan = analyse(np.arange(1, 20_000), np.arange(19_999), 20_000)
    assert len(plan.batches) <= 12
    assert plan.storage <= 3.1 * 20_000


def test_a_factor_too_large_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr(symbolic, "MOST_BYTES", 1e8)
    with pytest.raises(TooLargeError, match=r"would need over 0\.\d GB"):
        analyse(*np.random.default_rng(0).integers(10_000, size=(2, 40_000)), 10_000)
