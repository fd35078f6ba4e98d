"""A saved fit as it is opened: its stored results at once, and all else by making the fit again when first needed."""

import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from html import escape
from typing import Any

import jax
import numpy as np
import pandas as pd

import jaxmle
from jaxmle.inference import delta
from jaxmle.models.distributions.fits import DistributionFit, DistributionFits
from jaxmle.models.fits.cox_fit import CoxFit
from jaxmle.models.fits.many_fits import RegressionFits
from jaxmle.problem.history import Absent, PublicCall
from jaxmle.problem.messages import listing, quietly, warn
from jaxmle.problem.parameter_map import ByName
from jaxmle.results.fit import Fit
from jaxmle.results.fits import ByLabel, Fits
from jaxmle.results.result import frozen
from jaxmle.results.summary import Summary
from jaxmle.results.wald import cautious_ends, is_weak, wald_columns, wald_ends
from jaxmle.solver.status import Status
from jaxmle.storage.archive import as_damage, read_archive
from jaxmle.storage.saving import write
from jaxmle.storage.values import decoded
from jaxmle.tracing.settings import double_precision

# All that a file may call: first a function of jaxmle's, and then methods of what that returns.
_FUNCTIONS = {"fit", "fit_many", "lmm", "glm", "glmm", "distribution"}
_METHODS = {"fit", "fit_many", "robust", "refit", "__getitem__"}
_REQUIRED = {"params", "stderr", "loglik", "nobs", "aic", "bic", "steps", "status", "labels", "names", "columns"}
_REQUIRED |= {"places", "title", "summary", "table"}
_OF_EACH_DATASET = ("params", "stderr", "loglik", "nobs", "aic", "bic", "steps")


def load(path: str | os.PathLike[str], **arguments: Any) -> Any:
    """Open a `Fit` or `Fits` that `save` wrote. No code from the file is run.

    Its estimates, errors, table and summary are as they were saved. Any other member first makes the fit again, by the
    calls that made it.

    Args:
        path: The file's name, as text or a path.
        arguments: What the file lacks for those calls, by name: `loglik` and `data`, a `penalty`, and so on. The fit is
            then made again at once.

    Raises:
        ValueError: The file is damaged or of a newer format, or the arguments do not give the saved fit.
    """
    contents, arrays = read_archive(path)
    with as_damage(path):
        report = {name: decoded(value, arrays) for name, value in contents["results"].items()}
        calls = [
            PublicCall(name, {k: decoded(v, arrays) for k, v in given.items()}) for name, given in contents["calls"]
        ]
        if missing := _REQUIRED - report.keys():
            raise ValueError(f"it lacks {listing(sorted(missing))}")
        if any(call.name not in (_METHODS if k else _FUNCTIONS) for k, call in enumerate(calls)):
            raise ValueError("it names a call that makes no fit")
        np.array(list(Status), object)[report["status"]]
    saved = (SavedFit if report["labels"] is None else SavedFits)(report, _completed(calls, arguments))
    if arguments:
        saved._make_again(is_strict=True)
    return saved


def _completed(calls: list[PublicCall], arguments: dict[str, Any]) -> list[PublicCall]:
    """The calls, with each of the `arguments` in the first that lacks it, or else the first that has it."""
    calls = [PublicCall(name, dict(given)) for name, given in calls]
    for name, value in arguments.items():
        name = "x" if name == "data" and calls and calls[0].name == "distribution" else name
        takers: list[Any] = [given for _, given in calls if name in given]
        if not takers and value is not None:
            known = sorted({key for _, given in calls for key in given})
            raise ValueError(f"The saved fit was made without {name}. Its calls have {listing(known) or 'been lost'}.")
        for given in sorted(takers, key=lambda given: given[name] is not Absent)[:1]:
            given[name] = value
    # An optimizer changes the way to the maximum, and not the maximum.
    return [
        call._replace(arguments={k: v for k, v in call.arguments.items() if not (k == "optimizer" and v is Absent)})
        for call in calls
    ]


@cache
def _members() -> frozenset[str]:
    """The names of all that any fit has."""
    kinds = CoxFit, RegressionFits, DistributionFit, DistributionFits
    return frozenset(name for kind in kinds for name in (*dir(kind), *kind.__dataclass_fields__))


class _Saved:
    """Gives the members that are defined here from the `report`, and any other from the fit that the `calls` make."""

    _report: dict[str, Any]
    _calls: Sequence[PublicCall]
    _made: Any
    _source: Any  # the saved fits that these were taken from, which are made again only once

    def __init__(self, report: dict[str, Any], calls: Sequence[PublicCall]) -> None:
        vars(self).update(_report=report, _calls=calls, _made=None, _source=None)

    def __getattribute__(self, name: str) -> Any:
        state, kind = object.__getattribute__(self, "__dict__"), type(self)
        if name.startswith("__") or name in state or name in vars(_Saved) or name in vars(kind):
            return object.__getattribute__(self, name)
        if name in _OF_EACH_DATASET:
            return _mapped(frozen, state["_report"][name])
        if name == "coef" and name in state["_report"]:
            return state["_report"][name].copy()
        if name not in _members():
            raise AttributeError(f"A fit has no attribute {name!r}.")
        return getattr(self._make_again(), name)

    @property
    def status(self) -> Any:
        """The verdict as it was saved, or an array of them for many fits."""
        return np.array(list(Status), object)[self._report["status"]]

    @property
    def converged(self) -> Any:
        """Whether a local maximum was verified, or an array of that for many fits."""
        return np.isin(np.array(self.status, str), ["interior", "boundary", "kink"])[()]

    @property
    def cov(self) -> Any:
        """The covariance of the estimates, as a table, or for many fits as an array with a matrix for each."""
        if (cov := self._report.get("cov")) is None:
            return self._make_again().cov
        return cov.copy() if cov.ndim > 2 else pd.DataFrame(cov.copy(), self._report["names"], self._report["names"])

    def table(self, *level: Any, **options: Any) -> pd.DataFrame:
        """Return the table of the fit that was saved. `level` and the `options` are those of that fit's `table`."""
        table = self._report["table"].copy()
        if not level and not options:
            return table
        if self._can_be_made or "coef" in self._report or options.keys() - {"level"}:
            return self._make_again().table(*level, **options)
        return table.assign(**self.confint(*level, **options))

    def confint(self, level: float = 0.95, method: str | None = None, **options: Any) -> pd.DataFrame:
        """Return intervals, with the `level`, `method` and `options` of the `confint` of the fit that was saved."""
        report, is_regression = self._report, "coef" in self._report
        if level == 0.95 and method is None and not options and ("confint" in report or not is_regression):
            return report.get("confint", report["table"])[["lower", "upper"]].copy()
        is_percentile = "confint" in report and report["labels"] is not None
        if self._can_be_made or is_regression or is_percentile or options or method not in (None, "wald"):
            return self._make_again().confint(level, method, **options)
        columns, df = report["columns"], report["df"]
        ends, weak = wald_ends(columns, level, df), is_weak(*columns, level) & (method is None)  # type: ignore[call-arg]
        if weak.any():
            warn(f"These intervals come from the standard errors alone, and are rough near a limit. {self._advice}")
        ends = np.where(weak[..., None], cautious_ends(columns, level, df), ends)
        return pd.DataFrame(ends.reshape(-1, 2), report["table"].index, ["lower", "upper"])

    def derive(self, function: Callable[[Any], Any], level: float = 0.95, **options: Any) -> pd.DataFrame:
        """Estimate a `function` of the parameters, with the `level` and the `options` of `Fit.derive`."""
        report = self._report
        if self._can_be_made or options or "cov" not in report or report["labels"] is not None:
            return self._make_again().derive(function, level, **options)

        def at(vector: Any) -> Any:
            read = lambda places: jax.numpy.where(places < 2, 1.0, vector[places.astype(int) - 2])
            params = _mapped(read, report["places"])
            return function(ByName(params, report["names"], vector) if isinstance(params, dict) else params)

        with double_precision():
            names, values, stderr = delta.derive(at, report["columns"][0], report["cov"], self.status == "kink")
        limits = np.array(-np.inf), np.array(np.inf)
        return pd.DataFrame(wald_columns(values, stderr, *limits, level, report["derived_df"]), names)

    def summary(self, *arguments: Any, **options: Any) -> Summary:
        """Return the report of the fit that was saved. Any `arguments` or `options` are those of its `summary`."""
        if arguments or options or self._made is not None:
            return self._make_again().summary(*arguments, **options)
        summary = Summary(self._report["summary"])
        summary.html = f"<pre>{escape(summary)}</pre>"
        return summary

    def save(self, path: str | os.PathLike[str], *, data: bool = True) -> None:
        """Write the fit again to `path`, as `Fit.save` does, and without its rows if `data` is False."""
        is_by_hand = bool(self._calls) and self._calls[0].name in ("fit", "fit_many")
        calls = [
            (name, {k: Absent if k == "data" and is_by_hand else v for k, v in given.items()})
            for name, given in self._calls
        ]
        write(path, self._report, calls, data)

    def __repr__(self) -> str:
        return self._report["title"]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._report, self._calls)

    @property
    def _absent(self) -> list[str]:
        return [name for _, given in self._calls for name, value in given.items() if value is Absent]

    @property
    def _can_be_made(self) -> bool:
        return bool(self._calls) and not self._absent

    @property
    def _advice(self) -> str:
        if not self._calls:
            return "The file holds only results, as it does for a bootstrap, a pickle or a fit that an error carried."
        return f"The file lacks {listing(self._absent)}: pass {'them' if self._absent[1:] else 'that'} to load by name."

    def _make_again(self, is_strict: bool = False) -> Any:
        """The fit that the calls give. One that differs from the report raises if `is_strict`, and otherwise warns."""
        if self._made is None:
            if not self._can_be_made:
                raise ValueError(f"This needs the fit to be made again. {self._advice}")
            made: Any = jaxmle if self._source is None else self._source._make_again()
            with quietly():
                for name, given in self._calls if self._source is None else self._calls[-1:]:
                    made = getattr(made, name)(**given)
            if not _agrees(made, self._report):
                if is_strict:
                    raise ValueError("These arguments do not give the saved fit. Pass those that it was made with.")
                warn("Fitting again gave other estimates than the saved ones. This result comes from the new fit.")
            vars(self)["_made"] = made
        return self._made


def _mapped(function: Callable[[np.ndarray], Any], tree: Any) -> Any:
    """Apply a function to the arrays of a tree of plain containers. Unlike JAX's map, it keeps the order of a dict."""
    if isinstance(tree, dict):
        return {key: _mapped(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(_mapped(function, value) for value in tree)
    return None if tree is None else function(tree)


def _agrees(made: Any, report: dict[str, Any]) -> bool:
    """Whether a fit has the reported maxima, to within a thousandth of a standard error."""
    (values, stderr), (new_values, new_stderr) = report["columns"][:2], made._columns[:2]
    if values.shape != new_values.shape:
        return False
    is_near = partial(np.isclose, equal_nan=True)
    reach = np.where(stderr > 0, 1e-3 * stderr, 1e-4 * abs(np.nan_to_num(values, posinf=0, neginf=0)) + 1e-9)
    has_same_values = is_near(new_values, values, 0, reach).all() and is_near(new_stderr, stderr, 1e-2).all()
    return bool(has_same_values and is_near(made.loglik, report["loglik"], 1e-9, 1e-5).all())


class SavedFit(_Saved, Fit):  # type: ignore[misc]
    """One fit, as `load` returns it."""

    @property
    def converged(self) -> bool:
        return self.status in ("interior", "boundary", "kink")


class SavedFits(_Saved, Fits):  # type: ignore[misc]
    """Many fits, as `load` returns them."""

    @property
    def labels(self) -> pd.Index:
        return self._report["labels"].copy()

    @property
    def loc(self) -> Any:
        return ByLabel(lambda label: self[self.labels.get_loc(label)])

    def __len__(self) -> int:
        return len(self._report["labels"])

    def __getitem__(self, which: Any) -> Any:
        """Some of the fits, with their part of the stored results."""
        if self._made is not None or isinstance(which, str):
            return self._make_again()[which]
        whole, places = self._report, np.arange(len(self))[which]
        report = {name: _rows(whole[name], places) for name in (*_OF_EACH_DATASET, "status", "cov") if name in whole}
        report |= {name: _rows(whole[name], places) for name in ("df", "derived_df") if np.ndim(whole.get(name, 0)) > 1}
        count = len(whole["table"]) // len(self)
        table = whole["table"].iloc[np.ravel(count * places[..., None] + np.arange(count))]
        table = table if places.ndim else table.droplevel(list(range(self.labels.nlevels)))
        report |= {"table": table, "columns": whole["columns"][:, places], "summary": str(table)}
        report |= {"labels": self.labels[places] if places.ndim else None, "title": f"<Part of {self!r}>"}
        report |= {"coef": whole["coef"].iloc[places]} if "coef" in whole else {}
        calls = [*self._calls, PublicCall("__getitem__", {"which": which})] if self._calls else []
        shared = {name: value for name, value in whole.items() if name != "confint"}
        part = (SavedFits if places.ndim else SavedFit)(shared | report, calls)
        vars(part)["_source"] = self
        return part


def _rows(tree: Any, places: np.ndarray) -> Any:
    return _mapped(lambda leaf: np.asarray(leaf[places]), tree)
