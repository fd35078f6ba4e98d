"""The columns of a design that change when some columns of its table are replaced, for many versions at once."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxmle.batched.members import BatchMembers, FixedColumns, MemberDesign
from jaxmle.formula.design import Design
from jaxmle.formula.encoding import Block
from jaxmle.formula.expression import Expression
from jaxmle.formula.frame import ModelFrame
from jaxmle.formula.functions import Levels
from jaxmle.formula.levels import factorize
from jaxmle.formula.predictor import Variables
from jaxmle.formula.table import Column, InputTable
from jaxmle.numerics.immutable import immutable


def learns_from_rows(frame: ModelFrame, but: Any = ()) -> bool:
    """Whether a scale, a knot or a summary depends on which rows there are, in a variable that reads none of `but`."""
    return any(v.learning_calls() and not set(v.columns) & set(but) for v in frame.variables)


@immutable(eq=False)
class ChangingColumns:
    """A template's `frame`, in whose table the columns `names` take other values in each member."""

    frame: ModelFrame
    names: frozenset[str]

    @property
    def are_fixed_terms(self) -> bool:
        """Whether those columns are read by fixed terms alone, so that the members share all else."""
        return self.names.isdisjoint(self.frame.columns_beyond_fixed_terms)

    @property
    def is_full_rank(self) -> bool:
        """Whether no changing column of the template takes part in an alias."""
        pairs = ((predictor.fixed, self._is_changing(predictor.fixed)) for predictor in self.frame.predictors.values())
        return not any(design.aliased[mask].any() or design.basis.takes_part[mask].any() for design, mask in pairs)

    @property
    def are_bare(self) -> bool:
        """Whether the terms take the columns as numbers, as they stand, so that a design's column is a product."""
        designs = [predictor.fixed for predictor in self.frame.predictors.values()]
        parts = [part for d in designs for block in d.encoding.blocks for part in block if self._reads(part.variable)]
        return all(part.variable.is_column and part.coding is None and not part.has_complement for part in parts)

    @property
    def predictors(self) -> list[str]:
        """The names of the predictors whose designs change."""
        return [name for name, fixed in self._fixed.items() if fixed.changing.size]

    @property
    def width(self) -> int:
        """The number of changing columns in all the designs."""
        return sum(fixed.changing.shape[1] for fixed in self._fixed.values())

    @property
    def template(self) -> BatchMembers:
        """The template itself, as a batch of one."""
        columns = InputTable(self.frame.table.whole).read(self.names)[0]
        return self.members({name: column.values.to_numpy()[None] for name, column in columns.items()})[0]

    def members(self, values: dict[str, np.ndarray]) -> tuple[BatchMembers, np.ndarray]:
        """The members whose columns have these `values` (members, rows), and which are like the template."""
        kept = self.frame.kept
        values = {name: block if kept.all() else block[:, kept] for name, block in values.items()}
        count, present = len(next(iter(values.values()))), None
        is_regular = np.ones(count, bool)
        for block in values.values():
            if block.dtype.kind == "f" and not np.isfinite(block.sum()):
                is_regular &= ~np.isinf(block).any(1)
                present = np.isfinite(block) & (True if present is None else present)
        if present is not None and (learns_from_rows(self.frame, self.names) or self._reads_missing):
            is_regular &= present.all(1)
        designs = {}
        for name, predictor in self.frame.predictors.items():
            blocks = [block for block in predictor.fixed.encoding.blocks if any(self._reads(p.variable) for p in block)]
            if not blocks:
                columns = np.zeros((count, 0, self.frame.nrows))
            elif self.are_bare:
                columns = self._products(predictor.fixed, blocks, values, present)
            else:
                columns = self._evaluated(predictor.fixed, blocks, values, present)
            designs[name], is_independent = MemberDesign.of(columns, self._fixed[name], present)
            is_regular &= is_independent
        return BatchMembers(designs, present), is_regular

    def _products(self, design: Design, blocks: list[Block], values: dict[str, np.ndarray], present: Any) -> np.ndarray:
        """The changing columns (members, k, rows), each as the product of the new values and of what stays."""
        parts = []
        for block in blocks:
            factors = [values[part.variable.columns[0]] for part in block if self._reads(part.variable)]
            product = np.asarray(factors[0], float) if len(factors) == 1 else np.prod(factors, 0, float)
            product = (product if present is None else np.where(present, product, 0.0))[:, None]
            rest = tuple(part for part in block if not self._reads(part.variable))
            parts.append(product * self._filled(design, [rest], self._others) if rest else product)
        return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)

    def _evaluated(
        self, design: Design, blocks: list[Block], values: dict[str, np.ndarray], present: Any
    ) -> np.ndarray:
        """The same where a term transforms a column, which is done member by member, with scales and knots of its own.

        A member for which that fails, or gives other levels, gets zeros, and so is not of full rank.
        """
        count, nrows = next(iter(values.values())).shape
        columns, parts = np.zeros((count, self._is_changing(design).sum(), nrows)), [p for b in blocks for p in b]
        for member in range(count):
            rows = np.ones(nrows, bool) if present is None else present[member]
            new = {name: Column(name, pd.Series(block[member], self._others.rows)) for name, block in values.items()}
            try:
                variables = Variables(self._others.columns | new, rows, True)
                for variable in {part.variable for part in parts if self._reads(part.variable)}:
                    value = variables[replace(variable, memory={})]
                    if isinstance(value, Levels) and not factorize(value.values)[1].equals(
                        design.encoding.levels[variable]
                    ):
                        raise ValueError("The levels differ.")
                columns[member][:, rows] = self._filled(design, blocks, variables)
            except ValueError:
                continue
        return columns

    def _filled(self, design: Design, blocks: list[Block], variables: Variables) -> np.ndarray:
        """The columns (k, rows) of some `blocks` of a design."""
        encoding = replace(design.encoding, blocks=tuple(blocks), wide=())
        columns = np.empty((encoding.spans[-1].stop, len(variables.rows)))
        encoding.filler(variables)(slice(None), columns)
        return columns

    def _reads(self, variable: Expression) -> bool:
        return not self.names.isdisjoint(variable.columns)

    def _is_changing(self, design: Design) -> np.ndarray:
        flags = [any(self._reads(part.variable) for part in block) for block in design.encoding.blocks]
        return np.repeat(np.array(flags, bool), [span.stop - span.start for span in design.encoding.spans])

    @cached_property
    def _reads_missing(self) -> bool:
        """Whether a term, as `is.na` does, gives a value where a changing column has none."""
        absent = {name: Column(name, pd.Series(np.nan, self._others.rows)) for name in self.names}
        variables = set(filter(self._reads, self.frame.variables))
        masks = (v.missing(self._others.columns | absent) for v in variables if not v.is_column)
        return not all(mask.all() for found in masks for name, mask in found.items() if name in self.names)

    @cached_property
    def _fixed(self) -> dict[str, FixedColumns]:
        designs = {name: predictor.fixed for name, predictor in self.frame.predictors.items()}
        return {name: FixedColumns.beside(design, self._is_changing(design)) for name, design in designs.items()}

    @cached_property
    def _others(self) -> Variables:
        """The other columns of the terms that change, on the template's rows."""
        terms = [term for p in self.frame.predictors.values() for term in p.syntax.terms if any(map(self._reads, term))]
        names = {name for term in terms for variable in term for name in variable.columns} - self.names
        return Variables(InputTable(self.frame.table.whole).read(sorted(names))[0], self.frame.kept, False)
