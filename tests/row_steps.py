"""Steps from which to build a covariate: those that keep rows apart, and those that do not."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

TABLE = np.random.default_rng(0).normal(size=2500)
KNOTS = np.array([-2, -0.5, 0.1, 1, 3])


def table():
    return jnp.asarray(TABLE)


def times(v):
    """Three columns for each row."""
    return jnp.stack([v, v * v, 1 - v], 1)


# Each takes a value for each row and the data, and gives another value for each row.
ROW_BY_ROW = {
    "arithmetic": lambda v, d: jnp.tanh(v) + 0.7 * d["x"],
    "choice": lambda v, d: jnp.where(d["g"] == 1, v, -abs(v)),
    "product": lambda v, d: times(v) @ KNOTS[:3] + jnp.einsum("ij,ij->i", times(v), times(d["x"])) / 9,
    "batched_product": lambda v, d: (times(v)[:, None] @ times(d["x"])[..., None])[:, 0, 0],
    "transpose": lambda v, d: times(v).T[::-1].cumsum(0)[1],
    "reduction": lambda v, d: jax.nn.logsumexp(times(v), 1) - times(v).min(1),
    "reshape": lambda v, d: jnp.tile(times(v), 2).reshape(-1, 3, 2)[:, 1].sum(-1),
    "pad": lambda v, d: jnp.split(jnp.pad(times(v), ((0, 0), (1, 2))), 2, 1)[0].mean(1),
    "sort": lambda v, d: jnp.sort(times(v), 1)[:, 1] + lax.top_k(times(v), 2)[0][:, 0],
    "columns": lambda v, d: times(v)[:, np.array([2, 0])].at[:, 1].mul(2.0).sum(1),
    "label": lambda v, d: v + table()[d["g"]],
    "column_by_label": lambda v, d: times(v)[jnp.arange(len(v)), d["g"]],
    "along_axis": lambda v, d: jnp.take_along_axis(times(v), d["g"][:, None], 1)[:, 0],
    "set_by_label": lambda v, d: times(v).at[jnp.arange(len(v)), d["g"]].set(0.5).sum(1),
    "ones": lambda v, d: v + jnp.ones(len(v)) + jnp.tile(KNOTS, (len(v), 1))[:, 3],
    "interp": lambda v, d: jnp.interp(v, KNOTS, TABLE[:5]) + v,
    "digitize": lambda v, d: v + table()[jnp.digitize(d["x"], KNOTS)] + jnp.isin(d["g"], np.array([0, 2])),
    "searchsorted": lambda v, d: v + jax.vmap(lambda x: jnp.searchsorted(x + KNOTS, 0.3, "right"))(d["x"]),
    "map": lambda v, d: lax.map(lambda x: jnp.sin(x) + x, v),
    "loop": lambda v, d: lax.fori_loop(0, 3, lambda k, x: 0.5 * x + k * d["x"], v),
    "while": lambda v, d: v + jax.vmap(lambda g: lax.while_loop(lambda k: k < 2 * g, lambda k: k + 3, 0))(d["g"]),
    "branch": lambda v, d: lax.cond(table()[0] > 0, jnp.sin, jnp.cos, v) + v,
    "checkpoint": lambda v, d: jax.checkpoint(lambda x: x * jax.nn.sigmoid(x))(v),
}
OF_OTHER_ROWS = {
    "centre": lambda v, d: v - v.mean(),
    "largest": lambda v, d: v / (1 + abs(v).max()),
    "first": lambda v, d: v + v[0],
    "last": lambda v, d: v + v[-1:],
    "roll": lambda v, d: jnp.roll(v, 1),
    "lag": lambda v, d: jnp.concatenate([jnp.ones(1), v[:-1]]),
    "shift": lambda v, d: lax.pad(v, 1.0, [(1, -1, 0)]),
    "reverse": lambda v, d: v[::-1],
    "cumsum": lambda v, d: v + jnp.cumsum(v) / 9,
    "rank": lambda v, d: jnp.sort(v),
    "reshape_across": lambda v, d: times(v).reshape(3, -1).sum(0),
    "set_first": lambda v, d: v.at[0].set(3.0),
    "update": lambda v, d: lax.dynamic_update_slice(v, jnp.full(1, 3.0), (0,)),
    "scatter": lambda v, d: v.at[d["g"] % 1].add(0.01),
    "gather": lambda v, d: v + v[d["g"] % 1],
    "first_row_by_label": lambda v, d: v + times(v)[:1, d["g"]][0],
    "wrapped_position": lambda v, d: times(v)[jnp.arange(len(v)).astype(np.uint8).astype(int), d["g"]],
    "previous_by_label": lambda v, d: times(v)[jnp.arange(len(v)) - 1, d["g"]],
    "group_sum": lambda v, d: v + jax.ops.segment_sum(v, d["g"], 3)[d["g"]] / 9,
    "filter": lambda v, d: lax.scan(lambda last, x: (last / 2 + x,) * 2, 0.0, v)[1],
    "map_of_all": lambda v, d: lax.map(lambda x: x + v.max(), v),
    "convolve": lambda v, d: jnp.convolve(jnp.pad(v, 1), jnp.ones(3), "valid"),
    "table_of_rows": lambda v, d: v + jnp.searchsorted(jnp.sort(d["x"]), 0.3 + d["x"]) / 9,
}
OF_POSITION = {
    "slice": lambda v, d: v + table()[: len(v)],
    "stride": lambda v, d: v + table()[1 : 2 * len(v) : 2],
    "tail": lambda v, d: v + table()[-len(v) :],
    "window": lambda v, d: v + lax.dynamic_slice(table(), (3,), v.shape),
    "split": lambda v, d: v + jnp.split(table(), [len(v)])[0],
    "take": lambda v, d: v + table()[jnp.arange(len(v))],
    "rows_of_table": lambda v, d: v + table().reshape(-1, 2)[: len(v), np.array([1])][:, 0],
    "across": lambda v, d: v + (v[:, None] + table())[:1, : len(v)][0],
    "inside_loop": lambda v, d: lax.fori_loop(0, 2, lambda k, x: x + table()[: len(x)], v),
    "trend": lambda v, d: v + jnp.linspace(0, 1, len(v)),
    "captured": lambda v, d: v + TABLE[: len(v)],
    "identity": lambda v, d: v + jnp.eye(len(v), 3)[:, 0],
    "noise": lambda v, d: v + jax.random.normal(jax.random.key(0), v.shape),
}
OF_LENGTH = {
    "share": lambda v, d: v + 30 / len(v),
    "parity": lambda v, d: v + len(v) % 2,
    "short": lambda v, d: v if len(v) > 40 else 2 * v,
    "long": lambda v, d: v if v.size < 280 else jnp.sin(v),
    "one_size": lambda v, d: v * (2 if v.shape[0] == 33 else 1),
    "single": lambda v, d: v + (np.size(v) == 1),
    "result_of_branch": lambda v, d: v + lax.cond(table()[0] > 0, lambda: len(v) / 50, lambda: 0.0),
    "turns": lambda v, d: lax.fori_loop(0, len(v) % 5, lambda k, x: x + 0.1, v),
    "column": lambda v, d: times(v)[:, len(v) % 3],
    "entry": lambda v, d: v + table()[len(v)],
}
STEPS = ROW_BY_ROW | OF_OTHER_ROWS | OF_POSITION | OF_LENGTH
REFUSED = list(STEPS)[len(ROW_BY_ROW) :]


def random_steps(seed, count):
    """The names of `count` steps that keep rows apart, and for an odd seed one that does not."""
    rng = np.random.default_rng(seed)
    names = list(rng.choice(list(ROW_BY_ROW), count))
    if seed % 2:
        names.insert(rng.integers(count + 1), REFUSED[17 * (seed // 2) % len(REFUSED)])
    return names


def covariate(names, d):
    """Of the columns `x` and `g`, which holds labels from 0 to 2."""
    v = d["x"]
    for name in names:
        v = jnp.arcsinh(STEPS[name](v, d))
    return v + 0.3
