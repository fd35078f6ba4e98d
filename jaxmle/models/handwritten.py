"""Fit a hand-written likelihood whose `init` holds `predictor()` formulas, by the solvers of the regressions.

The likelihood takes the place of a family. If it can be, it is traced on one row, as a `Density` of that row's
predictors. With `latent()` values, or many parameters beside the predictors, it is traced whole.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxmle.covariances.known import read_known
from jaxmle.formula.encoding import allowing_single_levels
from jaxmle.formula.frame import ModelFrame, model_frame
from jaxmle.models.fits.estimator import fit_one
from jaxmle.models.fits.many_fits import RegressionFits
from jaxmle.models.fits.one_fit import RegressionFit
from jaxmle.models.inference.user_simulation import fit_drawn
from jaxmle.models.predictor_options import flatten_init, read_further_starts, read_method, start_from
from jaxmle.models.requirements import frame_with_weights, require_named
from jaxmle.models.separate.estimator import fit_variants
from jaxmle.models.separate.variants import GroupVariants, Variants
from jaxmle.numerics.arrays import Array
from jaxmle.numerics.immutable import immutable
from jaxmle.objective.likelihood import Traced, trial_call
from jaxmle.policy import policy, using_policy
from jaxmle.problem import trees
from jaxmle.problem.constraints import FormulaParameter, Parameter, Setting
from jaxmle.problem.data import is_table, read_data
from jaxmle.problem.holding import with_held
from jaxmle.problem.parameters import Layout
from jaxmle.problem.weights import NO_SAMPLED_GROUPS
from jaxmle.regression.coordinates.named import listed_starts, read_fix
from jaxmle.regression.general.solver import GeneralSolver
from jaxmle.regression.maximum import Method, Start
from jaxmle.regression.response import Density, Named, Project, Response
from jaxmle.regression.specification import Specification
from jaxmle.regression.terms.build import read_kinds
from jaxmle.regression.traced.solver import TracedSolver
from jaxmle.regression.traced.whole_loglik import WholeLoglik, has_latents, simplex_gauge
from jaxmle.running.crosscheck import require_same_by_row
from jaxmle.running.invalid import explain_invalid
from jaxmle.running.problem import Problem, pose, with_separate_rows
from jaxmle.solver.newton import MOST_DENSE
from jaxmle.tracing.kinks import has_kink
from jaxmle.tracing.settings import double_precision
from jaxmle.tracing.singular import has_powers, may_be_singular, without_singular_slopes
from jaxmle.tracing.snapshot import take_snapshot

_NO_LOGLIK = "This needs the log-likelihood, which a pickle of a fit does not hold. Fit again."


@immutable(eq=False)
class HandwrittenResponse(Response):
    """The user's log-likelihood, in the role of a regression's response."""

    order: list[str]  # the names of the leaves of `init`
    structure: Any  # its tree structure
    starts: dict[str, float]  # the value that each predictor starts from, in every row
    plain_layout: tuple[Layout, list[Setting]]  # of the parameters that are neither predictors nor latent
    latent_layout: tuple[Layout, list[Setting]]
    function: Density | WholeLoglik | None  # None in a pickle
    read: dict[str, np.ndarray]  # the columns that the likelihood reads, by name
    levels: Mapping[str, Any]  # the labels of each categorical column that the likelihood reads as codes
    is_kinked: bool = False
    is_traced_whole: bool = False

    @property
    def layout(self) -> tuple[Layout, list[Setting]]:
        return self.plain_layout

    @property
    def latents(self) -> tuple[Layout, list[Setting]]:
        return self.latent_layout

    def tree(self, leaves: Sequence[Any]) -> Any:
        return self.structure.unflatten(leaves[: len(self.order)])

    def density(self, predictors: tuple[str, ...], columns: tuple[str, ...]) -> Density:
        if not isinstance(self.function, Density):
            raise ValueError(_NO_LOGLIK)
        return self.function

    def whole_loglik(self) -> WholeLoglik:
        if not isinstance(self.function, WholeLoglik):
            raise ValueError(_NO_LOGLIK)
        return self.function

    def columns(self, frame: ModelFrame, y: np.ndarray) -> dict[str, np.ndarray]:
        return {"freq_weights": np.ones(frame.nrows)} | dict(frame.columns)

    def start(self, d: Named, weights: np.ndarray, project: Project) -> dict[str, np.ndarray]:
        for name, value in self.starts.items():
            project(name, value)
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"function": None}


@immutable(eq=False, repr=False)
class HandwrittenModel(Specification):
    """The specification of a hand-written likelihood, with the arguments that build it again for a refit."""

    arguments: Any = field(default=None)  # the likelihood, `init`, the data and the options of any weights
    starts: Any = None  # the option of that name as it was given, which each group of `by=` reads for itself

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"arguments": None, "starts": None}

    _fit_drawn = fit_drawn  # carries out `fit.bootstrap(simulate=)`

    def on_variant(self, variants: Variants, member: int, method: Method) -> tuple["HandwrittenModel", Method]:
        """The model built again for one of the `variants`, and the options of its fit."""
        if self.arguments is None:
            raise ValueError(_NO_LOGLIK)
        loglik, init, _, weights = self.arguments
        weights = {name: variants.by_row(values, member) for name, values in weights.items()}
        model = _holding(_specify(loglik, init, variants.table(member), weights), self.fix)
        return model, method._replace(starts=read_further_starts(model, self.starts))

    def rebuild(self, fit: RegressionFit, data: Any, fix: Any) -> RegressionFit:
        """Carry out `fit.refit`, starting both from the old estimates and in the usual way."""
        if self.arguments is None:
            raise ValueError(_NO_LOGLIK)
        loglik, init, old_data, weights = self.arguments
        if data is not None:
            require_named(weights)
        method = fit._estimator.options
        with double_precision():
            init, by_name = _with_fixed_leaves(init, fix, fit._estimates.values)
            with allowing_single_levels() if data is None else nullcontext():  # The rows may be one group of `by=`.
                model = _specify(loglik, init, old_data if data is None else data, weights)
            model = _holding(model, {**self.fix, **read_fix(model, by_name)})
            starts = [Start(start_from(model, {name: fit.coef for name in model.frame.predictors}, {})), None]
        # The coordinates of the further starts belong to the old model.
        further = tuple(Start(values=start.values) for start in method.starts if start.values)
        return fit_one(model, method._replace(starts=further), starts)


def fit_predictors(
    loglik: Callable[..., Array], init: Any, data: Any, starts: Iterable[Any] | None, **options: Any
) -> RegressionFit:
    """`jaxmle.fit`, with its options, for an `init` that holds predictors."""
    with double_precision():
        init, by_name = _with_fixed_leaves(init, options.pop("fix", None))
        model = _holding(_specify(loglik, init, data, options.pop("weights")), by_name)
        method = read_method(model, starts, **options)
    return fit_one(model, method)


def fit_groups(
    loglik: Callable[..., Array], init: Any, data: Any, by: Any, starts: Any, batch_size: int | None, **options: Any
) -> RegressionFits:
    """`jaxmle.fit_many` with `by`, for an `init` that holds predictors. Each group has its own levels and scales."""
    if by is None:
        raise ValueError("With predictor(), fit_many takes one long table with by=.")
    with double_precision():
        init, by_name = _with_fixed_leaves(init, options.pop("fix", None))
        model = _holding(_specify(loglik, init, data, options.pop("weights"), False), by_name)
        model = replace(model, starts=listed_starts(starts))
        method = read_method(model, model.starts, **options)
    table = data.copy(deep=False) if isinstance(data, pd.DataFrame) else data
    return fit_variants(model, method, GroupVariants.read(by, table, len(model.frame.kept)), batch_size)


def _with_fixed_leaves(init: Any, fix: Any, values: Sequence[Array] | None = None) -> tuple[Any, Any]:
    """`init` with the parameters beside its predictors held as `fix` says, and the rest of `fix`.

    `values`, one for each leaf, replace their starts.
    """
    names, leaves, structure = flatten_init(init)
    others = {name: leaf for name, leaf in zip(names, leaves, strict=True) if not isinstance(leaf, FormulaParameter)}
    if not others or not isinstance(fix, Mapping | None):
        return init, fix
    held = {key: value for key, value in (fix or {}).items() if any(trees.is_within(str(key), name) for name in others)}
    moved = with_held(others, held, values and [values[names.index(name)] for name in others])
    init = structure.unflatten([moved.get(name, leaf) for name, leaf in zip(names, leaves, strict=True)])
    return init, {key: value for key, value in (fix or {}).items() if key not in held}


def _holding(model: HandwrittenModel, fix: Any) -> HandwrittenModel:
    return replace(model, fix=held) if (held := read_fix(model, fix)) else model


def _specify(
    loglik: Callable[..., Array],
    init: Any,
    data: Any,
    weights: Mapping[str, Any],
    checks_start: bool = True,
    is_guarded: bool = False,
) -> HandwrittenModel:
    """Trace the likelihood, read the predictors' formulas, and join them in a model.

    `checks_start` refuses a start at which the likelihood is not finite. `is_guarded` marks the second pass, on a
    likelihood that has been wrapped against singular derivatives.
    """
    names, leaves, structure = flatten_init(init)
    predictors = {name: leaf for name, leaf in zip(names, leaves, strict=True) if isinstance(leaf, FormulaParameter)}
    others = {name: leaf for name, leaf in zip(names, leaves, strict=True) if name not in predictors}
    if not is_table(data) and not isinstance(data, Mapping):
        raise TypeError(f"With predictor(), data must be a table or a dict of columns, not a {type(data).__name__}.")
    table, beside = (data, {}) if is_table(data) else _columns_and_rest(data)

    def on_rows(params: Mapping[str, Array], rows: tuple[Mapping[str, Array], Any, Any]) -> Array:
        etas, columns, extras = rows
        merged = {**params, **etas}
        return loglik(
            structure.unflatten([merged[name] for name in names]), _Joined(columns, extras) if extras else columns
        )

    # The trial finds the columns that the likelihood reads, which a dot in a formula must leave out.
    scalars = others or {"nothing": Parameter(0.0, where_fixed=True)}
    stand_ins = lambda _: {name: jnp.zeros(np.shape(getattr(leaf, "value", leaf))) for name, leaf in scalars.items()}
    etas = {name: np.broadcast_to(float(leaf.start), table.shape[0]) for name, leaf in predictors.items()}
    read = read_data((etas, table, beside), trial_call(on_rows, stand_ins))
    kinds = read_kinds({name: kind for leaf in predictors.values() for name, kind in (leaf.kinds or {}).items()})
    taken = [str(column) for _, column in read.origins if column is not None]
    formulas = {name: leaf.formula for name, leaf in predictors.items()}
    rows, frequencies = table if beside else data, {"freq_weights": weights["freq_weights"]}
    build = partial(model_frame, None, rows, predictors=formulas, kinds=kinds, taken=taken)
    read_frame = partial(frame_with_weights, build, rows, frequencies, weights["sampling_weights"])
    frame = read_frame()

    # Trace the likelihood on the complete rows, with the predictors standing in as columns of the data.
    kept, count = np.flatnonzero(frame.kept), len(frame.kept)
    arrays = {
        str(k): np.asarray(array)[kept] if np.shape(array)[:1] == (count,) else array
        for k, array in enumerate(read.arrays)
    }
    problem = pose(
        lambda params, arrays: on_rows(params, read.build(list(arrays.values()))),
        scalars,
        arrays,
        None,
        1,
        None,
        None,
        None,
        is_dense=True,
    )
    problem = replace(problem, data=replace(problem.data, origins=read.origins))
    places = {k: list(predictors).index(name) for k, name in enumerate(etas)}
    layout, traced = problem.layout, problem.traced
    if has_latents(layout):
        if frame.is_sampled:
            raise ValueError(NO_SAMPLED_GROUPS)
        columns = [k for k in traced.data_used if k not in places and np.shape(read.arrays[k])[:1] == (count,)]
    else:
        traced = with_separate_rows(problem.likelihood, traced, 1, "predictor() needs")
        require_same_by_row(problem, traced, list(places))
        columns = [k for k in traced.row_arrays if k not in places]
    values = {f"read {k}": np.array(problem.data.arrays[k], traced.types[k].dtype) for k in columns}
    first = len(traced.terms.spans)
    moving = [*range(first), *(first + traced.position(k) for k in places if k in traced.data_used)]

    is_whole = has_latents(layout) or len(predictors) + layout.size > policy().most_density_directions
    if is_whole:
        frame = _with_dense_designs(frame, read_frame, layout)
        copies = [
            np.array(a) if k in traced.data_used and k not in places else a for k, a in enumerate(arrays.values())
        ]
        copied = replace(problem, data=replace(problem.data, arrays=copies))
        function: WholeLoglik | Density = WholeLoglik(copied, places, dict(zip(columns, values, strict=True)))
        program, sources = traced.terms.program, moving
    else:
        function = _row_density(problem, traced, places, dict(zip(columns, values.items(), strict=True)), frame.nobs)
        program, sources = function.program, [*range(len(predictors) + layout.size)]
    response = HandwrittenResponse(
        names,
        structure,
        {name: leaf.start for name, leaf in predictors.items()},
        _of_kind(problem, others, is_latent=False),
        _of_kind(problem, others, is_latent=True),
        function,
        {problem.data.names[k]: array for k, array in zip(columns, values.values(), strict=True)},
        read.named_levels,
        has_kink(traced.terms.program, moving),
        is_whole,
    )
    known = {}
    for leaf in predictors.values():
        known.update(read_known(leaf.known_cov, leaf.known_precision))
    model = HandwrittenModel(frame.with_columns(**values), response, False, kinds, known, (loglik, init, data, weights))
    model = model.with_known_levels()
    if not is_guarded and may_be_singular(program) and (has_powers(program, sources) or _has_singular_slope(model)):
        return replace(
            _specify(without_singular_slopes(loglik, False), init, data, weights, checks_start, True),
            arguments=model.arguments,
        )
    if checks_start and (message := explain_invalid(problem, lambda row: f"row {kept[row]}")):
        raise ValueError(message)
    return model


def _columns_and_rest(data: Mapping[Any, Any]) -> tuple[pd.DataFrame, dict[Any, Any]]:
    """A dict's longest vectors are its columns. The rest, such as a value for each group, are for loglik alone."""
    length = max((len(values) for values in data.values() if np.ndim(values) == 1), default=0)
    rest = {name: values for name, values in data.items() if np.shape(values) != (length,)}
    return pd.DataFrame({name: values for name, values in data.items() if name not in rest}), rest


def _of_kind(problem: Problem, leaves: Mapping[str, Any], is_latent: bool) -> tuple[Layout, list[Setting]]:
    """The layout and settings of those `leaves` that are latent, or of those that are not."""
    pairs = zip(problem.layout.entries, problem.settings, strict=True)
    chosen = [(entry, setting) for entry, setting in pairs if leaves and entry.is_latent == is_latent]
    entries = tuple(entry for entry, _ in chosen)
    return Layout(jax.tree.structure([0] * len(entries)), entries), [setting for _, setting in chosen]


def _with_dense_designs(frame: ModelFrame, read_frame: Callable[[], ModelFrame], layout: Layout) -> ModelFrame:
    """The frame with a column for each level of every fixed factor, however many. `read_frame` reads it again."""
    designs = [predictor.fixed for predictor in frame.predictors.values()]
    if (count := layout.outer + sum(design.rank for design in designs)) > MOST_DENSE:
        raise ValueError(
            f"With latent() or more than {policy().most_density_directions} numbers beside predictor(), a model may "
            f"have at most {MOST_DENSE:,} coefficients and other parameters, and this one has {count:,}. Write an "
            "array indexed by a factor as predictor('~ 0 + g'), or make a factor of many levels random."
        )
    if not any(design.wide for design in designs):
        return frame
    with using_policy(wide_columns=sys.maxsize):
        return read_frame()


def _row_density(
    problem: Problem, traced: Traced, places: Mapping[int, int], columns: Mapping[int, tuple[str, Array]], nobs: float
) -> Density:
    """The log-likelihood of one row, from its trace on one.

    `places` says which predictor some of the data's arrays are, and `columns` has the name and values of the others.
    """
    layout, settings, count = problem.layout, problem.settings, len(places) + problem.layout.size

    def row(*numbers: Array) -> Array:
        directions, (*read, weight) = numbers[:count], numbers[count:]
        given = dict(enumerate(problem.data.arrays)) | {k: directions[place][None] for k, place in places.items()}
        given |= {k: values[None] for k, values in zip(columns, read, strict=True)}
        z = directions[len(places) :]
        pairs = zip(traced.terms.spans, traced.terms.program.slots, strict=False)
        pieces = [
            jnp.stack(z[span.start : span.stop]).reshape(slot.shape) if slot.shape else z[span.start]
            for span, slot in pairs
        ]
        value = traced.terms.program.run([*pieces, *traced.inputs(settings, given)])[0].sum()
        # Any multiple of the gauge does its work, so the rows can share it.
        return weight * (value - simplex_gauge(layout, settings, z) / nobs if problem.penalty else value)

    types = [np.zeros(())] * count + [values[0] for _, values in columns.values()] + [np.zeros(())]
    program, used, captured = take_snapshot(row, types, count, "loglik", True)
    names = [*(name for name, _ in columns.values()), "freq_weights"]
    return Density(program, tuple(name for k, name in enumerate(names, count) if k in used), captured)


def _has_singular_slope(model: Specification) -> bool:
    """Whether a derivative is not finite where the likelihood is: near the start, but off any round number."""
    if model.response.is_traced_whole:
        return TracedSolver(model, Method()).has_singular_slope()
    solver = GeneralSolver(model, Method())
    rows = solver.observed_rows
    derivatives = rows.derivatives([1.001 * eta for eta in rows.predictors(solver.usual_start()[0])])
    return bool((np.isfinite(derivatives[()]) & ~np.isfinite(sum(derivatives.values()))).any())


class _Joined(Mapping[Any, Any]):
    """A dict's columns, and its other entries."""

    def __init__(self, columns: Mapping[Any, Any], others: Mapping[Any, Any]) -> None:
        self._columns, self._others = columns, others

    def __getitem__(self, name: Any) -> Any:
        return self._others[name] if name in self._others else self._columns[name]

    def __iter__(self) -> Any:
        return iter([*self._columns, *self._others])

    def __len__(self) -> int:
        return len(self._columns) + len(self._others)
