"""Should the proof that rows do not interact ever be wrong, the check at the estimate still saves the answer."""

import jax.numpy as jnp
import numpy as np
import pytest
from likelihoods import close

import jaxmle
from jaxmle.objective import likelihood

TABLE = np.random.default_rng(0).normal(size=100_000)


@pytest.fixture(autouse=True)
def credulous_proof(monkeypatch):
    monkeypatch.setattr("jaxmle.tracing.rows._require_apart", lambda *_: None)
    yield
    likelihood._marked.cache_clear()
    likelihood._resizings.cache_clear()


def by_position(b, y):
    """At the start, where the slope is zero, the positions do not show."""
    return -((y - b * jnp.asarray(TABLE)[: len(y)]) ** 2) / 2


def response(rows):
    return 2 * TABLE[:rows] + np.random.default_rng(1).normal(size=rows)


def slope(y):
    x = TABLE[: len(y)]
    return x @ y / (x @ x)


@pytest.mark.parametrize("rows", [40_000, 100_000])
def test_chunks_give_way_to_one_piece(rows):
    fit = jaxmle.fit(by_position, 0.0, y := response(rows))
    close(fit.params, slope(y))
    close(fit.refit().params, slope(y))


def test_a_maximum_that_only_a_random_start_finds_is_checked():
    """From the first start, the slope rises to zero as b goes to minus infinity."""
    slope_at = lambda b: jnp.where(b < 0, b / (1 + b**2), b)
    fit = jaxmle.fit(lambda b, y: by_position(slope_at(b), y), -1.5, y := response(40_000), starts=12, max_steps=8)
    close(fit.params, slope(y))


def test_tiles_give_way_to_a_program_for_each_size():
    sizes = [20, 90, 400]
    fits = jaxmle.fit_many(by_position, 0.0, np.concatenate(list(map(response, sizes))), by=np.repeat(sizes, sizes))
    close(fits.params, [slope(response(size)) for size in sizes])


def test_a_stream_is_refused():
    with pytest.raises(ValueError, match="changes when the rows are split"):
        jaxmle.fit(by_position, 0.0, jaxmle.stream(lambda: np.split(response(300), 3)))


def test_a_predictor_is_refused():
    with pytest.raises(ValueError, match="changes when the rows are split"):
        jaxmle.fit(lambda p, d: by_position(p["b"], d["y"]), {"b": jaxmle.predictor("~ 1", 0.0)}, {"y": response(50)})


def test_a_total_that_loses_rows(monkeypatch):
    monkeypatch.setattr("jaxmle.running.passes.stretches_of", lambda block, *_: [(block, slice(0, block.size - 1000))])
    close(jaxmle.fit(lambda m, y: -((y - m) ** 2), 0.0, y := response(40_000)).params, y.mean())
