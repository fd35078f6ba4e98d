"""Fit a Poisson regression to a Parquet file, a batch at a time. Needs pyarrow."""

import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jax.scipy.stats import poisson

import jaxmle


def write_claims(path, rows=1_000_000):
    rng = np.random.default_rng(0)
    years, age = rng.uniform(0.1, 1, rows), rng.integers(18, 80, rows)
    claims = rng.poisson(years * np.exp(-1 - 0.02 * age))
    pq.write_table(pa.table({"claims": claims, "years": years, "age": age}), path, row_group_size=100_000)


def loglik(params, batch):
    rate = jnp.exp(params["intercept"] + params["age"] * batch["age"])
    return poisson.logpmf(batch["claims"], batch["years"] * rate)


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "claims.parquet")
    write_claims(path)
    batches = jaxmle.stream(lambda: pq.ParquetFile(path).iter_batches(100_000))
    print(jaxmle.fit(loglik, {"intercept": 0.0, "age": 0.0}, batches).summary())
