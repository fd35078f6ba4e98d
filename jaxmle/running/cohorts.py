"""Sort many datasets into cohorts, whose members have arrays of one shape."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.likelihood import FEW_LENGTHS, Likelihood, Repeat, Traced, trace_penalty
from jaxmle.policy import policy
from jaxmle.problem.constraints import Setting
from jaxmle.problem.datasets import Datasets
from jaxmle.problem.parameters import Layout
from jaxmle.recurrence.program import LoopProgram
from jaxmle.running.crosscheck import Unsplit, unsplit_length
from jaxmle.running.problem import for_weights, with_separate_rows
from jaxmle.running.ragged import ragged_program
from jaxmle.running.starts import CohortInit, follows_length, read_start_for, starts_from_values
from jaxmle.solver.solution import Solution
from jaxmle.tracing.lengths import may_read_lengths
from jaxmle.tracing.loop_parts import LoopParts
from jaxmle.tracing.rows import CHANGES_WHEN_SPLIT, InteractionError

# With at most this many group sizes, a function `init` sees each group as it is. Each size lengthens its compilation.
MOST_EXACT_SIZES = 8
# In a shorter series than the first of these, and sometimes the second, a constant may be mistaken for the length.
SHORTEST_RAGGED = 16, 128
_SHAPE_ERRORS = (IndexError, TypeError, ValueError)


@immutable()
class Cohort:
    """Datasets whose arrays have one shape, so that one trace of the log-likelihood serves them all."""

    members: np.ndarray | range  # the numbers of the datasets
    length: int | None  # rows of a group, padding included; None for stacked datasets
    is_padded: bool
    start: CohortInit
    traced: Traced
    is_usable: bool = True  # False for groups at whose size `loglik` or `init` fails; they borrow another's program
    unsplit: Traced | None = None  # for `check_tiles`, in the cohort of the longest group if that is cut into tiles
    loops: LoopProgram | None = None  # for series of unequal length: the formulas that hold at any

    @property
    def data_used(self) -> list[int]:
        """The numbers of the data's arrays that `loglik` or `init` reads."""
        return sorted({*self.traced.data_used, *self.start.data_used})

    @property
    def tiles(self) -> int | None:
        """The rows in a tile, if the members are cut into any."""
        return self.traced.rows if self.is_padded and self.traced.repeats is Repeat.ROW else None

    def check_tiles(
        self, datasets: Datasets, weights: Array | None, members: Any, settings: Sequence[Setting], solution: Solution
    ) -> None:
        """Raise `InteractionError` if tiles changed a log-likelihood at its maximum. One block is checked for all.

        `members` are those of a block, with their `settings` and `solution`. `weights` are of the long data, or None.
        """
        if self.unsplit is None or (groups := datasets.groups) is None or groups.sizes.argmax() not in members:
            return
        place = int(np.argmax(groups.sizes[members] * solution.converged))
        if not solution.converged[place]:
            return
        (rows,), _ = groups.rows(members[place : place + 1], self.unsplit.rows or 1)
        everything = datasets.data.arrays
        arrays = {k: everything[k][rows] if datasets.mapped[k] else everything[k] for k in self.traced.data_used}
        if self.start.snapshot is not None:
            settings = [Setting(s.start[place], s.lower[place], s.upper[place], s.fixed) for s in settings]
        unsplit, layout = Unsplit(self.unsplit, settings, arrays, solution.z[:, place]), self.start.layout
        is_sum = len(rows) == groups.sizes[members[place]] and layout.size == layout.outer
        if not unsplit.agrees_with(self.traced) or (
            is_sum and not unsplit.adds_up_to(solution.loglik[place], None if weights is None else weights[rows])
        ):
            raise InteractionError(CHANGES_WHEN_SPLIT)

    def cost(self, mapped: Sequence[bool]) -> tuple[int, float]:
        """For one dataset: the bytes of its data and its Newton state, and the arithmetic of one step."""
        layout, terms = self.start.layout, self.traced.terms
        tiles = self.length // self.tiles if self.tiles and self.length else 1
        numbers = sum(self.traced.types[k].size for k in self.data_used if mapped[k]) * tiles + 4 * layout.size**2 + 16
        varying = terms.program.downstream(
            len(terms.spans) + self.traced.position(k) for k in self.traced.data_used if mapped[k]
        )
        numbers = max(numbers, max((terms.program.slots[k].size for k in varying), default=0) // 4)
        value = (sum(terms.program.slots[k].size for k in terms.moving) + terms.largest) * tiles
        inner = layout.size - layout.outer
        return 8 * numbers, (value + 100) * (layout.size + 1) * (4 + inner * (layout.outer + 1) ** 2) + layout.size**3


def form_cohorts(
    loglik: Callable[[Any, Any], Array],
    init: Any,
    reml: Any,
    datasets: Datasets,
    is_weighted: bool,
    penalty: Callable[[Any], Array] | None = None,
) -> list[Cohort]:
    """Trace `loglik` and read `init` for each cohort of the datasets.

    Stacked datasets form one cohort. Groups of a long table are padded to a few common lengths if their rows do not
    interact, meet only in sums, or are series for a loop. Otherwise they form a cohort for each size, as they do if
    their numbers of latents differ.
    """

    @cache
    def trace(layout: Layout, length: int | None) -> tuple[Likelihood, Traced]:
        likelihood = Likelihood(loglik, layout, datasets.data.build)
        return likelihood, likelihood.trace(datasets.types(length))

    @cache
    def read(length: int | None) -> tuple[CohortInit, Likelihood, Traced]:
        start = read_start_for(init, reml, datasets, length)
        return start, *trace(start.layout, length)

    def exact(members: np.ndarray | None, length: int | None, start: CohortInit | None = None) -> Cohort:
        """The cohort of datasets that have exactly `length` rows. None stands for all the stacked datasets."""
        start, likelihood, traced = read(length) if start is None else (start, *trace(start.layout, length))
        if is_weighted:
            traced = for_weights(likelihood, traced, trace_penalty(penalty, start.layout))
        elif "dot_general" in traced.terms.uses:  # With rows marked, a linear predictor is cheaper to differentiate.
            traced = _if_separate(likelihood, traced, traced.rows) or traced
        everyone = range(datasets.count([*traced.data_used, *start.data_used]))
        return Cohort(everyone if members is None else members, length, False, start, traced)

    def padded_start(start: CohortInit, members: np.ndarray) -> CohortInit:
        """The start of padded groups. A function `init` sees each as it is, if it must or if that is cheap."""
        if not start.sets_the_model and not (start.snapshot and len(np.unique(sizes)) <= MOST_EXACT_SIZES):
            return start
        exact_sizes = np.unique(sizes[members]).tolist()
        return start._replace(by_size={size: read_start_for(init, reml, datasets, size) for size in exact_sizes})

    def ragged(members: np.ndarray) -> Cohort | None:
        """One cohort for series of unequal length, if their loops read as one formula of the length."""
        start, likelihood, longest = read(int(sizes[members].max()))
        of_penalty = trace_penalty(penalty, start.layout)
        loops = ragged_program(likelihood, longest, of_penalty, start, datasets, sizes[members])
        if loops is None:
            return None
        return Cohort(members, longest.rows, False, padded_start(start, members), longest, loops=loops)

    def has_rows_of_group(traced: Traced, length: int) -> bool:
        """Whether the rows of a trace are those of a group of this `length`, and of no array that all groups share."""
        pairs = zip(traced.types, datasets.mapped, strict=True)
        return traced.rows == length and all(flag or kind.shape[:1] != (length,) for kind, flag in pairs)

    def summed(members: np.ndarray) -> Cohort | None:
        """One cohort for a total in which the rows meet only in sums, as in an extended likelihood.

        The padding gets a weight of zero in each sum.
        """
        start, likelihood, longest = read(length := int(sizes[members].max()))
        if not longest.is_total or start.layout.size > start.layout.outer or not has_rows_of_group(longest, length):
            return None
        if may_read_lengths(lambda: likelihood.trace(datasets.types(length))):
            return None
        with suppress(InteractionError):
            return Cohort(
                members, length, True, padded_start(start, members), likelihood.with_weighted_sums(longest)[0]
            )
        return None

    def padded(sizes: np.ndarray) -> list[Cohort]:
        """The cohorts of padded groups, for all that have several rows. There are none if rows interact."""
        tile, most_padding = policy().tile_rows, policy().most_padding
        _, likelihood, longest = read(int(sizes.max()))
        if likelihood.layout.count(integrated=True, latent=True):  # Their blocks are found from all the rows at once.
            return []
        if is_weighted:
            with_separate_rows(likelihood, longest, longest.rows, "freq_weights need")
        if not has_rows_of_group(longest, int(sizes.max())):
            return []
        try:
            traced = likelihood.resize(longest, tile, any_length=True)
            likelihood.require_same_at(longest, np.unique(sizes).tolist())
            unsplit = likelihood.resize(longest, unsplit_length(longest, int(sizes.max())))
        except InteractionError:
            return []
        several, cohorts = np.flatnonzero(sizes > 1), []
        lengths = np.full(len(several), 2 ** math.ceil(math.log2(max(sizes.max(), tile))))
        too_long = most_padding * np.maximum(sizes[several], tile)
        while (is_short := lengths >= too_long).any():
            lengths[is_short] //= most_padding
        for length, which in _split(lengths):
            start = padded_start(read_start_for(init, reml, datasets, length), several[which])
            has_longest = sizes[several[which]].max() == sizes.max()
            cohorts.append(
                Cohort(several[which], length, True, start, traced, unsplit=unsplit if has_longest else None)
            )
        return cohorts

    if datasets.groups is None:
        return [exact(None, None)]

    sizes, cohorts, unusable = datasets.groups.sizes, [], []
    if starts := starts_from_values(init, reml, datasets):
        return _of_one_model([exact(members, int(sizes[members[0]]), start) for members, start in starts])
    may_be_padded = not follows_length(init, reml, datasets)
    with suppress(*_SHAPE_ERRORS):
        cohorts = padded(sizes) if may_be_padded and len(np.unique(sizes[sizes > 1])) > 1 else []
    rest = np.flatnonzero(sizes == 1) if cohorts else np.arange(len(sizes))
    with suppress(*_SHAPE_ERRORS):
        if may_be_padded and not cohorts and not is_weighted and _runs_along_rows(read(int(sizes.max()))[2]):
            bands = np.log(sizes.max() / sizes) // np.log(policy().most_padding)
            for band in np.unique(bands):
                for shortest in SHORTEST_RAGGED:
                    members = np.flatnonzero((bands == band) & (sizes >= shortest))
                    if len(np.unique(sizes[members])) > 1 and (cohort := ragged(members)):
                        cohorts, rest = [*cohorts, cohort], np.setdiff1d(rest, members)
                        break
        if may_be_padded and not cohorts and not is_weighted:
            for _, members in _split(np.log2(sizes.max() / sizes).astype(int)):  # Padding at most doubles a group.
                if len(np.unique(sizes[members])) > FEW_LENGTHS and (cohort := summed(members[sizes[members] > 1])):
                    cohorts, rest = [*cohorts, cohort], np.setdiff1d(rest, cohort.members)
    for size, which in _split(sizes[rest]) if len(rest) else ():
        try:
            cohorts.append(exact(rest[which], size))
        except _SHAPE_ERRORS:
            if size == sizes.max() and not cohorts:  # It fails at every size, so the fault is not a group's.
                raise
            unusable.append(rest[which])
    if unusable:
        cohorts.append(replace(cohorts[0], members=np.concatenate(unusable), is_usable=False))
    return _of_one_model(cohorts)


def _of_one_model(cohorts: list[Cohort]) -> list[Cohort]:
    """The cohorts, if their parameters differ in nothing but the numbers of latents."""
    outline = lambda entry: (entry.name, len(entry.shape) if entry.is_latent else entry.shape)
    if len({tuple(map(outline, cohort.start.layout.entries)) for cohort in cohorts}) > 1:
        raise ValueError(
            "init must give parameters of the same shapes for every dataset, whatever its size. Only latent() values "
            "may differ in number."
        )
    return cohorts


def _runs_along_rows(traced: Traced) -> bool:
    """Whether derivatives pass through a loop of about as many steps as there are rows, which carries something."""
    program = traced.terms.program
    loops = (op for op in program.ops if op.name == "scan" and op.outputs[0] in traced.terms.moving)
    return any(2 * op.params["length"] > (traced.rows or np.inf) and LoopParts.of(op, program).carried for op in loops)


def _if_separate(likelihood: Likelihood, traced: Traced, rows: int | None) -> Traced | None:
    """The terms with their row axes marked, or None if the rows interact."""
    try:
        return likelihood.resize(traced, rows or 2, any_length=True)
    except InteractionError:
        return None


def _split(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct key, with the positions at which it stands."""
    order = np.argsort(keys, kind="stable")
    values, firsts = np.unique(keys[order], return_index=True)
    return zip(values.tolist(), np.split(order, firsts[1:]), strict=True)
