"""One formula for each marker, each group or each draw of clusters. The peer is a loop of single fits."""

import tempfile
from pathlib import Path

import numpy as np
from harness import Result, agree, megabytes, reset_peak_memory, timed, workload

# The loop is timed on so many fits.
SAMPLED = 10


def cohort(people, markers):
    """A table of families of four, and a row of genotypes for each marker."""
    import pandas as pd

    rng, family = np.random.default_rng(0), np.arange(people) // 4
    G = rng.binomial(2, rng.uniform(0.05, 0.5, (markers, 1)), (markers, people)).astype(np.int8)
    table = pd.DataFrame({"snp": G[0], "age": rng.uniform(20, 70, people), "sex": rng.choice(["f", "m"], people)})
    trait = 0.02 * table["age"] + rng.normal(0, 0.7, people)[family] + rng.normal(size=people)
    return table.assign(y=trait, case=trait > 1.5, family=family, person=np.arange(people)), G


def scan(build, table, G):
    fits, first, warm = timed(lambda: build(table).fit_many(columns={"snp": G}))
    alone, _, seconds = timed(lambda: [build(table.assign(snp=snp)).fit().coef for snp in G[:SAMPLED]], 0)
    agree(fits.coef[:SAMPLED], alone, fits.stderr["mean"][:SAMPLED])
    return Result(first, warm, "a loop", seconds * len(G) / SAMPLED)


@workload
def scan_families():
    """5,000 markers on 4,000 people, with REML for each."""
    import jaxmle

    return scan(lambda table: jaxmle.lmm("y ~ snp + age + sex + (1 | family)", table), *cohort(4000, 5000))


@workload
def scan_cases():
    """5,000 logistic regressions on 4,000 people."""
    import jaxmle

    return scan(lambda table: jaxmle.glm("case ~ snp + age + sex", table, "binomial"), *cohort(4000, 5000))


@workload
def scan_relatives():
    """5,000 markers on 1,000 people with a kinship, with REML for each."""
    import pandas as pd

    import jaxmle

    table, G = cohort(1000, 5000)
    known = {"person": pd.DataFrame(np.corrcoef(G.T) + np.equal.outer(*[table["family"].to_numpy()] * 2))}
    return scan(lambda table: jaxmle.lmm("y ~ snp + age + sex + (1 | person)", table, known_cov=known), table, G)


@workload
def scan_mapped():
    """100,000 markers on 5,000 people, from a file of 500 MB."""
    import jaxmle

    table, G = cohort(5000, 2000)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "markers").write_bytes(G.tobytes() * 50)
        mapped, model = (
            np.memmap(path, np.int8, "r").reshape(-1, 5000),
            jaxmle.lmm("y ~ snp + age + (1 | family)", table),
        )
        reset_peak_memory()
        before = megabytes("VmRSS")
        _, first, warm = timed(lambda: model.fit_many(columns={"snp": mapped}).coef, 0)
    return Result(first, warm, note=f"{(added := megabytes() - before):.0f} MB added", holds=added < 300)


@workload
def formula_by_site():
    """A mixed model for each of 500 sites of 120 people."""
    import jaxmle

    table = cohort(60_000, 1)[0].assign(site=lambda table: table["family"] % 500)
    build = lambda table: jaxmle.lmm("y ~ age + sex + (1 | family)", table)
    fits, first, warm = timed(lambda: build(table).fit_many(by="site"))
    alone, _, seconds = timed(lambda: [build(table[table["site"] == k]).fit().coef for k in range(SAMPLED)], 0)
    agree(fits.coef[:SAMPLED], alone, fits.stderr["mean"][:SAMPLED])
    return Result(first, warm, "a loop", seconds * len(fits) / SAMPLED)


@workload
def bootstrap_families():
    """1,000 draws of 500 families, for a mixed model."""
    import jaxmle

    fit = jaxmle.lmm("y ~ age + sex + (1 | family)", cohort(2000, 1)[0]).fit()
    _, first, warm = timed(lambda: fit.bootstrap(1000, 0, cluster="family"))
    seconds = timed(lambda: fit.bootstrap(SAMPLED, 0, cluster="family"), 0)[2]
    return Result(first, warm, "a loop", seconds * 1000 / SAMPLED)
