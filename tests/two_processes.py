"""One of the two processes of test_large.py: python two_processes.py PORT PROCESS REPORT."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from likelihoods import AR1_INIT, NORMAL_INIT, ar1, normal

import jaxmle

port, process = map(int, sys.argv[1:3])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_enable_x64", True)
jax.distributed.initialize(f"127.0.0.1:{port}", 2, process, coordinator_bind_address=f"127.0.0.1:{port}")

x = np.random.default_rng(0).normal(5, 2, 3000)
own = np.split(x, [1100])[process]
everywhere = jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))
here = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(), ("rows",)), jax.P("rows"))

fits = {
    "own rows": jaxmle.fit(normal, NORMAL_INIT | {"mu": own.mean()}, own),
    "own stream": jaxmle.fit(normal, NORMAL_INIT, jaxmle.stream(lambda: np.array_split(own, 2 + process))),
    "global array": jaxmle.fit(
        normal, NORMAL_INIT, jax.make_array_from_process_local_data(everywhere, np.split(x, 2)[process])
    ),
    "own weights": jaxmle.fit(normal, NORMAL_INIT, x, freq_weights=np.arange(3000) % 2 == process),
    "replicated": jaxmle.fit(normal, NORMAL_INIT, x),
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
found = {name: [*fit.params.values(), float(fit.nobs)] for name, fit in fits.items()}
Path(sys.argv[3]).write_text(json.dumps({"fits": found, "errors": errors}))
