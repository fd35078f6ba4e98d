"""Find one program for the series of a long table, whose lengths differ."""

from typing import Any

import numpy as np

from jaxmle.objective.likelihood import Likelihood, Traced, build_model
from jaxmle.problem.datasets import Datasets
from jaxmle.recurrence.program import LoopProgram, loop_program, program_for_any_length
from jaxmle.running.loops import has_loops
from jaxmle.running.starts import CohortInit
from jaxmle.tracing.lengths import may_read_lengths
from jaxmle.tracing.program import digest


def ragged_program(
    likelihood: Likelihood,
    longest: Traced,
    penalty: Traced | None,
    start: CohortInit,
    datasets: Datasets,
    sizes: np.ndarray,
) -> LoopProgram | None:
    """The formulas that hold for series of all these `sizes`, or None. `longest` is the trace at the greatest.

    A function that reads no length is traced at the least size too, and any other at each.
    """
    is_marked = any(op.name == "name" for op in longest.terms.program.ops)  # as `unsplittable` leaves it
    if is_marked or longest.rows != sizes.max() or not has_loops(build_model(start.layout, longest.terms, penalty)):
        return None

    def inputs_of(traced: Traced) -> tuple[list[np.ndarray], list[bool]]:
        """The inputs that all the datasets share, and which inputs are not shared."""
        settings: Any = [(None,) * 3] * len(start.layout.entries) if start.settings is None else start.settings
        data = [None if flag else x for x, flag in zip(datasets.data.arrays, datasets.mapped, strict=True)]
        inputs = traced.inputs(settings, data)
        return inputs, [x is None for x in inputs]

    def outline(traced: Traced) -> tuple[object, ...]:
        return traced.settings_used, traced.data_used, traced.is_total, *map(digest, traced.captured)

    traces, lengths = [longest], np.unique(sizes).tolist()[:-1]
    reads_length = may_read_lengths(lambda: traces.append(likelihood.trace(datasets.types(lengths[0]))))
    traces += [] if len(traces) > 1 else [likelihood.trace(datasets.types(lengths[0]))]

    def common_program() -> LoopProgram | None:
        if any(outline(trace) != outline(longest) or trace.rows is None for trace in traces):
            return None
        return program_for_any_length(((x.terms, x.rows or 0) for x in traces), *inputs_of(longest))

    if (program := common_program()) and reads_length and len(lengths) > 1:
        traces += (likelihood.trace(datasets.types(length)) for length in lengths[1:])
        program = common_program()
    if program is None or (penalty and loop_program(penalty.terms, *inputs_of(penalty)) is None):
        return None
    # A sandwich takes the scores of the steps for those of the rows.
    shape, part = longest.terms.program.slots[longest.terms.program.outputs[0]].shape, program.sums.get(program.result)
    is_by_step = part is not None and part.total.series == 1
    return program if longest.is_total or (is_by_step and 2 * shape[0] > sizes.max()) else None
