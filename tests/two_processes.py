"""One of the two processes of test_large.py: python two_processes.py PORT PROCESS REPORT."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from likelihoods import AR1_INIT, NORMAL_INIT, ar1, normal

import jaxmle
from jaxmle.formula import batches

port, process = map(int, sys.argv[1:3])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_enable_x64", True)
jax.distributed.initialize(f"127.0.0.1:{port}", 2, process, coordinator_bind_address=f"127.0.0.1:{port}")

x = np.random.default_rng(0).normal(5, 2, 3000)
own = np.split(x, [1100])[process]
everywhere = jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))
here = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(), ("rows",)), jax.P("rows"))
grid = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("process", "device"))


def spread(spec, array=x, mesh=grid):
    return jax.make_array_from_callback(array.shape, jax.NamedSharding(mesh, spec), array.__getitem__, array.dtype)


fits = {
    "own rows": jaxmle.fit(normal, NORMAL_INIT | {"mu": own.mean()}, own),
    "own stream": jaxmle.fit(normal, NORMAL_INIT, jaxmle.stream(lambda: np.array_split(own, 2 + process))),
    "global array": jaxmle.fit(
        normal, NORMAL_INIT, jax.make_array_from_process_local_data(everywhere, np.split(x, 2)[process])
    ),
    "own weights": jaxmle.fit(normal, NORMAL_INIT, x, freq_weights=np.arange(3000) % 2 == process),
    "replicated": jaxmle.fit(normal, NORMAL_INIT, x),
    "replicated globally": jaxmle.fit(normal, NORMAL_INIT, spread(jax.P())),
    "sharded within each": jaxmle.fit(normal, NORMAL_INIT, spread(jax.P("device"))),
    "with replicated weights": jaxmle.fit(
        normal, NORMAL_INIT, spread(jax.P("process")), freq_weights=spread(jax.P(), np.ones(3000))
    ),
    "held by one": jaxmle.fit(
        normal, NORMAL_INIT, spread(jax.P("rows"), mesh=jax.sharding.Mesh(grid.devices[0], "rows"))
    ),
    "local shards": jaxmle.fit(normal, NORMAL_INIT, jax.device_put(x, here), local=True),
    "many": jaxmle.fit_many(normal, NORMAL_INIT, np.tile(x, (4, 1)), batch_size=1)[3],
}
errors = []
for loglik, init, data in [
    (normal, NORMAL_INIT, np.where((np.arange(len(own)) == 17) & process, np.nan, own)),
    (normal, NORMAL_INIT, own[: 100 * process]),
    (ar1, AR1_INIT, own),
]:
    try:
        jaxmle.fit(loglik, init, data)
    except ValueError as error:
        errors.append(str(error))
coins = np.zeros(3000)  # with the same total in both, and the same in evenly spaced rows
coins[1 + process] = 1
coins = jaxmle.fit(lambda mu, x: -((x - mu) ** 2), 0.0, coins)

# Each process has levels, declared categories and a range of x that the other lacks.
rng = np.random.default_rng(1)
table = pd.DataFrame({"x": np.sort(x), "a": np.sort(rng.choice(list("pqrs"), 3000)), "w": rng.integers(0, 3, 3000)})
table["y"] = rng.poisson(np.exp(table["x"] / 4)) + 0.0
mine = table[:1100] if process == 0 else table[1100:]
in_parts = jaxmle.stream(lambda: (mine[k : k + 500].astype({"a": "category"}) for k in range(0, len(mine), 500)))
for most, data, family, reml in [
    (10**6, in_parts, "poisson", False),
    (1000, in_parts, "quasi_poisson", False),
    (1000, in_parts, "gaussian", True),
    (1000, jaxmle.stream(lambda: [table]), "poisson", False),
]:
    batches.MOST_SAMPLED = most
    spread_fit, whole = (
        jaxmle.glm("y ~ a + ns(x, 3) + I(scale(x) ** 3)", each, family, freq_weights="w").fit(reml=reml)
        for each in (data, table)
    )
    np.testing.assert_allclose([spread_fit.loglik, spread_fit.nobs], [whole.loglik, whole.nobs], 1e-9)
    np.testing.assert_allclose(spread_fit.robust().table(), whole.robust().table(), 1e-5, 1e-9)
    if process == 0:  # A report waits for no other process.
        assert "ns(x, 3)" in str(spread_fit.summary())
try:
    jaxmle.glm("y ~ x", jaxmle.stream(lambda: [mine.assign(y=mine["y"] - 100 * process)]), "poisson")
except ValueError as error:
    errors.append(str(error))
assert len(errors) == 4
found = {name: [*fit.params.values(), float(fit.nobs)] for name, fit in fits.items()}
Path(sys.argv[3]).write_text(
    json.dumps({"fits": found, "errors": errors, "coins": float(coins.nobs)}), encoding="utf-8"
)
