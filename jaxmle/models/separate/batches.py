"""Fit together those variants of a table that are like one model, their template, but for some columns or rows.

A batch answers only for what is plain. A variant with an aliased column, other levels or a doubtful maximum is handed
to the single fit, so that the route never changes an answer.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.batched.changing import ChangingColumns, learns_from_rows
from jaxmle.batched.general import GeneralBatch
from jaxmle.batched.linear import LinearBatch
from jaxmle.batched.members import BatchMembers, FixedColumns, MemberDesign
from jaxmle.batched.solving import Engine, engine_of, solve_members
from jaxmle.formula.table import InputTable
from jaxmle.linalg.threads import blas_threads
from jaxmle.models.fits.estimator import RegressionEstimator
from jaxmle.models.separate.portions import Portion
from jaxmle.models.separate.variants import ColumnVariants, GroupVariants, Variants
from jaxmle.policy import policy
from jaxmle.problem.messages import quietly
from jaxmle.regression.maximum import Method, Responses
from jaxmle.regression.specification import Specification
from jaxmle.running.blocks import block_capacity
from jaxmle.solver.solution import Solution

Job = Callable[[], list[Portion]]
Alone = Callable[[int], Portion]

# So many variants are tried for a template, before all are fitted alone.
_MOST_TRIED = 30


def batched_jobs(
    model: Specification, options: Method, variants: Variants, batch_size: int | None, alone: Alone
) -> list[Job] | None:
    """Jobs that fit all the `variants` between them, or None if they cannot be batched. `alone` is the single fit."""
    block_capacity(1, 1, 1, batch_size)  # Refuses a bad size.
    if not policy().traces(len(variants)) or engine_of(model, options) is None:
        return None
    if isinstance(variants, GroupVariants):
        return _group_jobs(model, options, variants, batch_size, alone)
    assert isinstance(variants, ColumnVariants)
    return _column_jobs(model, options, variants, batch_size, alone)


def _column_jobs(
    model: Specification, options: Method, variants: ColumnVariants, batch_size: int | None, alone: Alone
) -> list[Job] | None:
    """The jobs of a scan. Every member starts from the fit without the changing columns."""
    if not model.response.is_ready_made:  # Its function may read the columns too.
        return None
    if not ChangingColumns(model.frame, frozenset(variants.matrices)).are_fixed_terms:
        return None
    for template in _templates(model, options, variants):
        changing = ChangingColumns(template.frame, frozenset(variants.matrices))
        engine = engine_of(template, options)
        if engine and changing.is_full_rank and (not template.is_linear or changing.predictors == ["mean"]):
            break
    else:
        return None
    # BLAS's idle threads would go on spinning beside the workers, so only a large kinship gets them.
    widest = max((len(known.labels) for known in template.known.values()), default=0)
    with np.errstate(all="ignore"), blas_threads(widest, False):
        start = engine.start(changing.template)
    constant: dict[bytes, Portion] = {}

    def alone_once(member: int) -> Portion:
        """Markers that do not vary are common, and all alike."""
        values = np.stack([*variants.values(slice(member, member + 1)).values()])[:, 0]
        if not (values == values[:, :1]).all() or len(constant) > _MOST_TRIED:
            return alone(member)
        if (key := values[:, 0].tobytes()) not in constant:
            constant[key] = alone(member)
        return constant[key]._replace(members=np.array([member]))

    def job(block: slice) -> list[Portion]:
        with np.errstate(all="ignore"):
            members, is_regular = changing.members(variants.values(block))
        return _portions(engine, members, is_regular, start, np.arange(len(variants))[block], alone_once)

    bytes_each = engine.bytes_each(changing.width, False)
    size = block_capacity(len(variants), bytes_each, 8 * bytes_each, batch_size)
    return [partial(job, slice(first, first + size)) for first in range(0, len(variants), size)]


def _templates(model: Any, options: Method, variants: ColumnVariants) -> Iterator[Specification]:
    """Models that may stand for all the variants: the table's own, and then the first few with their gaps filled."""
    columns = InputTable(variants.data).read(variants.matrices)[0].values()
    is_plain = all(column.missing is None and column.values.dtype.kind in "iuf" for column in columns)
    is_plain &= all(np.dtype(matrix.dtype).kind != "b" for matrix in variants.matrices.values())
    if is_plain and ChangingColumns(model.frame, frozenset(variants.matrices)).are_bare:
        yield model
    for member in range(min(len(variants), _MOST_TRIED)):
        values = {name: block[0] for name, block in variants.values(slice(member, member + 1)).items()}
        filled = {name: pd.Series(column).ffill().bfill().to_numpy() for name, column in values.items()}
        with suppress(ValueError):
            with quietly():
                template = model.on_variant(variants, member, options, variants.table_with(filled))[0]
            yield template


def _group_jobs(
    model: Specification, options: Method, variants: GroupVariants, batch_size: int | None, alone: Alone
) -> list[Job] | None:
    """The jobs of `by=`. Groups of like size go together, and are padded with copies of a row that have no weight."""
    frame, engine = model.frame, engine_of(model, options)
    has_codes = not model.response.is_ready_made and getattr(model.response, "levels", None)
    is_aliased = any(predictor.fixed.aliased.any() for predictor in frame.predictors.values())
    if engine is None or not engine.has_independent_levels or learns_from_rows(frame) or has_codes or is_aliased:
        return None
    groups, is_kept = variants.groups, frame.kept[variants.groups.order]
    rows, before = (np.cumsum(frame.kept) - 1)[groups.order[is_kept]], np.r_[0, np.cumsum(is_kept)]
    firsts, sizes = before[groups.firsts], before[groups.firsts + groups.sizes] - before[groups.firsts]
    if isinstance(engine, GeneralBatch):
        engine.prepare()

    def job(chosen: np.ndarray) -> list[Portion]:
        within = np.arange(max(1, sizes[chosen].max()))
        present, designs = within < sizes[chosen, None], {}
        places = rows[(firsts[chosen, None] + within * present).clip(max=len(rows) - 1)]
        is_regular = sizes[chosen] > 0
        for name, predictor in frame.predictors.items():
            columns, none = predictor.fixed.matrix[places].mT, FixedColumns.none(predictor.fixed.width, len(within))
            with np.errstate(all="ignore"):
                designs[name], is_independent = MemberDesign.of(columns, none, present)
            is_regular &= is_independent
        for _, bracket in model.brackets:
            Z = bracket.design.matrix[places] * present[..., None]
            is_regular &= np.linalg.eigvalsh(Z.mT @ Z)[:, 0] > 1e-6 * sizes[chosen]
        members = BatchMembers(designs, None if present.all() else present, places)
        return _portions(engine, members, is_regular, None, chosen, alone)

    order, jobs = np.argsort(sizes, kind="stable"), list[Job]()
    bytes_per_row = engine.bytes_each(model.spans.size, True) / frame.nrows
    for alike in np.split(order, np.flatnonzero(np.diff(np.log2((sizes[order] + 8) / (sizes.max() + 8.5)) // 1)) + 1):
        bytes_each = int(bytes_per_row * sizes[alike[-1]]) + 64 * model.spans.size**2 + 1
        size = block_capacity(len(alike), bytes_each, 8 * bytes_each, batch_size)
        jobs += [partial(job, alike[first : first + size]) for first in range(0, len(alike), size)]
    return jobs


def _portions(
    engine: Engine,
    members: BatchMembers,
    is_regular: np.ndarray,
    start: Solution | None,
    places: np.ndarray,
    alone: Alone,
) -> list[Portion]:
    """Fit a block of members, which stand at these `places` among the variants."""
    model, (solution, fitted) = engine.model, solve_members(engine, members, is_regular, start)
    portions = [alone(place) for place in np.delete(places, fitted).tolist()]
    if solution is None:
        return portions
    responses, labels = Responses(np.zeros((len(fitted), 0))), pd.RangeIndex(len(fitted))
    estimator = RegressionEstimator(model, engine.method, responses, labels=labels, has_data=False)
    nobs = members.total(model.frame.columns.get("freq_weights", np.ones(model.frame.nrows)))[fitted]
    batch = estimator.result(solution, estimator.estimates(solution)._replace(nobs=nobs))
    criterion = None
    if isinstance(engine, LinearBatch) and estimator.is_least_squares and engine.method.reml:
        of_weights = 0.0 if model.log_scale is None else members.total(model.log_scale)[fitted]
        log_variance = 2 * solution.z[:, -1] + np.log1p(-model.estimated_rank / nobs)
        criterion = -nobs * (np.log(2 * np.pi) + log_variance + 1) / 2 - of_weights
    return [Portion(places[fitted], batch, criterion), *portions]
