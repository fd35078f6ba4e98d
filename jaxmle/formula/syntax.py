"""Expands a formula in lme4's syntax into its response, fixed terms, offsets and random terms, by R's algebra."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from jaxmle.formula.curves import MAX_COLUMNS
from jaxmle.formula.expression import Expression, read_expression
from jaxmle.formula.grammar import Node, parse
from jaxmle.formula.smooths import SMOOTHS, Smooth, read_smooth
from jaxmle.formula.table import InputTable
from jaxmle.numerics.immutable import immutable
from jaxmle.problem.messages import choose

Product = tuple[Expression, ...]  # A term: the intercept is the empty product.
_BARS = ("|", "||")
_CENSORED = {"Surv": (2, 3), "censored": (2,)}
# Other packages' names for covariance structures.
KNOWN_AS = {"un": "us", "corSymm": "us", "corAR1": "ar1", "corCAR1": "exp", "corExp": "exp", "sp_exp": "exp"}
KNOWN_AS |= {"ou": "exp", "corCompSymm": "cs", "homcs": "cs", "mat": "matern32"}
_MAX_TERMS = 10 * MAX_COLUMNS  # A formula may go on to remove some.


@immutable()
class RandomSyntax:
    """A random term `(terms | group)`. Its effects are not `correlated` if it is written with `||`.

    Those of one group with the same `tag`, as in `(terms | tag | group)`, share one covariance.
    """

    source: str
    terms: tuple[Product, ...]
    group: Product
    correlated: bool
    tag: str = ""
    by: Product = ()  # a factor, each of whose levels has a covariance of its own


@immutable()
class StructureSyntax:
    """A covariance structure `kind(places | group)`. A single series or field has no group.

    A product has its factors as `parts`. Under `by`, the one part is the structure of each level. The `places` are
    then those of `by` and of all the parts.
    """

    source: str
    kind: str
    places: Product
    group: Product
    options: tuple[tuple[str, object], ...] = ()
    by: Product = ()
    parts: tuple["StructureSyntax", ...] = ()


@immutable()
class PredictorSyntax:
    """The right side of a formula, expanded into its fixed terms, offsets, random terms and covariance structures."""

    terms: tuple[Product, ...]
    offsets: tuple[Expression, ...]
    random: tuple[RandomSyntax, ...]
    structured: tuple[StructureSyntax, ...] = ()

    @property
    def smooths(self) -> list[Smooth]:
        return [term[0] for term in self.terms if term and isinstance(term[0], Smooth)]

    def variables(self, random: bool = True) -> list[Expression]:
        """The distinct variables in order of use. Without `random`, only those of the fixed terms and offsets."""
        products = [*self.terms, self.offsets]
        if random:
            products += [product for term in self.random for product in (*term.terms, term.group)]
            products += [product for term in self.structured for product in (term.places, term.group)]
        return list(dict.fromkeys(variable for product in products for variable in product))


class FormulaReader:
    """Reads the formulas of one model. They share their variables, and so what each learns from the fitted rows."""

    def __init__(
        self,
        table: InputTable,
        kinds: Collection[str] = (),
        taken: Sequence[str] = (),
        learned: Iterable[Expression] = (),
    ) -> None:
        """`kinds` name the covariance structures, and `taken` the columns that a dot must not stand for.

        Where a formula has one of the `learned` variables, it takes that one with its memory.
        """
        self.table, self.kinds, self.taken = table, kinds, taken
        self.response: Expression | None = None
        self.bounds: list[Expression] = []  # the arguments of a censored response
        self.mean: PredictorSyntax | None = None
        self._variables = {variable: variable for variable in learned}

    def read(self, formula: str, option: str | None = None) -> PredictorSyntax:
        """Expand the right side, and keep any left side as `response`. The formula of an `option` must have none."""
        if not isinstance(formula, str):
            raise TypeError(f"A formula is a string such as 'y ~ x', not {type(formula).__name__}.")
        try:
            tree = parse(formula)
            if tree.operator != "~" or any(side.operator == "~" for side in tree.args):
                raise ValueError(f"The formula {formula!r} needs exactly one '~', as in 'y ~ x'.")
            if len(tree.args) == 2:
                if option:
                    raise ValueError(
                        f"{option} takes a formula with nothing before the '~', such as '~ x', not {formula!r}."
                    )
                self._read_response(tree.args[0])
            expansion = _Expansion(self)
            terms = expansion.ordered(tree.args[-1], is_outermost=True)
        except RecursionError:
            raise ValueError("The formula is nested too deeply. Compute its longest expression beforehand.") from None
        if not option and self.response and (self.response,) in terms:
            raise ValueError(f"The response {self.response.name!r} is also among the terms of {formula!r}.")
        syntax = PredictorSyntax(terms, tuple(dict.fromkeys(expansion.offsets)), tuple(expansion.random))
        syntax = replace(syntax, structured=tuple(expansion.structured))
        self.mean = self.mean if option else syntax
        return syntax

    def read_residual(self, text: str) -> StructureSyntax:
        """Read the option `residual`, such as "ar1(time | id)"."""
        node = parse(text.strip().removeprefix("~")) if isinstance(text, str) else None
        if node is None or not all(map(_has_bar, _factors(node))):
            raise ValueError(f"residual is written kind(time | group), as in 'us(visit | id)', not {text!r}.")
        return self.structure(node)

    def structure(self, node: Node) -> StructureSyntax:
        """Read `kind(places | group, option=...)`, or a product of such calls."""
        parts, factors = zip(*map(self._call, _factors(node)), strict=True)
        (*_, group), by = sorted((part.group for part in parts), key=len), max(factors, key=len)
        if any(part.group not in ((), group) for part in parts) or any(factor not in ((), by) for factor in factors):
            raise ValueError(f"The factors of {node.source} must have the same group after the bar, and the same by=.")
        places = sum((part.places for part in parts), ())
        if len({*by, *places}) < len(by + places):
            raise ValueError(f"In {node.source}, a variable is used twice before the bars or in by=.")
        parts = tuple(replace(part, group=group) for part in parts)
        kind = " * ".join(part.kind for part in parts)
        whole = StructureSyntax(node.source, kind, places, group, parts=parts) if len(parts) > 1 else parts[0]
        return StructureSyntax(node.source, kind, by + places, group, by=by, parts=(whole,)) if by else whole

    def _call(self, node: Node) -> tuple[StructureSyntax, Product]:
        """One call without its `by`, and that."""
        choose("covariance kind", node.value, dict.fromkeys(self.kinds), KNOWN_AS)
        before, after = node.args[0].args
        places, groups = _Expansion(self, False).ordered(before), _Expansion(self, False).ordered(after)
        if not places or any(len(term) != 1 for term in places):
            raise ValueError(
                f"In {node.source}, the time or place comes before the bar, as in {node.value}(visit | id). "
                "For random slopes, write (1 + x | g)."
            )
        if len(groups) != 1:
            raise ValueError(f"In {node.source}, one grouping follows the bar: g, a:b, or 1 for a single series.")
        given = {arg.value: arg.args[0] for arg in node.args[1:] if arg.kind == "keyword"}
        if len(given) < len(node.args) - 1:
            raise ValueError(f"In {node.source}, each option is named once, as in fa(site | line, rank=2, by=trial).")
        by = _Expansion(self, False).ordered(given.pop("by")) if "by" in given else None
        if by is not None and [len(term) for term in by] != [1]:
            raise ValueError(f"In {node.source}, by= takes one factor. For the combinations of two, make a column.")
        options = tuple((name, arg.value if arg.kind == "constant" else arg.source) for name, arg in given.items())
        syntax = StructureSyntax(node.source, node.value, tuple(term[0] for term in places), groups[0], options)
        return syntax, by[0] if by else ()

    def _read_response(self, node: Node) -> None:
        if node.kind != "call" or node.value not in _CENSORED:
            self.response = self.expression(node)
            return
        if len(node.args) not in _CENSORED[node.value] or any(arg.kind == "keyword" for arg in node.args):
            raise ValueError(
                f"For {node.source}, write Surv(time, event), Surv(entry, time, event) or censored(lower, upper)."
            )
        self.bounds = [self.expression(arg) for arg in node.args]
        columns = dict.fromkeys(name for bound in self.bounds for name in bound.columns)
        self.response = Expression(node.source, tuple(columns), node)

    def variable(self, node: Node) -> Expression:
        """The variable that `node` stands for, which is one object however often the formulas name it."""
        is_smooth = node.kind == "call" and node.value in SMOOTHS
        variable = read_smooth(node, self.expression) if is_smooth else read_expression(node, self.table)
        return self._variables.setdefault(variable, variable)

    def expression(self, node: Node) -> Expression:
        """The same, where a smooth has no place: in a response, an offset, or another smooth."""
        return self._variables.setdefault(variable := read_expression(node, self.table), variable)

    def other_columns(self) -> list[Product]:
        """The terms that a dot stands for: each column that the response does not read, or that is not `taken`."""
        taken = self.response.columns if self.response else self.taken
        return [(self.variable(Node("name", name)),) for name in self.table.names if name not in taken]


class _Expansion:
    """Expands one side of a formula into terms, and collects the offsets and random terms that it meets.

    As in R, 0 and 1 are not terms but switches, wherever they stand, and the last one decides the intercept.
    """

    def __init__(self, reader: FormulaReader, has_intercept: bool = True) -> None:
        self.reader, self.has_intercept = reader, has_intercept
        self.offsets: list[Expression] = []
        self.random: list[RandomSyntax] = []
        self.structured: list[StructureSyntax] = []

    def ordered(self, node: Node, is_outermost: bool = False) -> tuple[Product, ...]:
        """The terms of `node`: any intercept, then main effects, then interactions by their order."""
        terms = sorted(self._terms(node, True, is_outermost), key=len)
        for term in (term for term in terms if len(term) > 1 or not is_outermost):
            if smooths := [variable.name for variable in term if isinstance(variable, Smooth)]:
                raise ValueError(
                    f"{smooths[0]} must be added to the other terms with '+', and nothing else. For a curve at each "
                    "level of g, write g + s(x, by=g); for a surface, te(x, z)."
                )
        return ((),) * self.has_intercept + tuple(terms)

    def _terms(self, node: Node, is_added: bool, is_outermost: bool = False) -> list[Product]:
        """The terms of `node`, without an intercept. `is_added` is false beneath an odd number of minus signs.

        Offsets and random terms may stand only where `is_outermost`, which means added at the top level.
        """
        if node.operator in ("+", "-"):
            return self._sum(node, is_added, is_outermost)
        is_structure = all(_has_bar(call) and call.value in (*self.reader.kinds, *KNOWN_AS) for call in _factors(node))
        if node.operator in (":", "*", "/", "%in%", "^") and not is_structure:
            return self._product(node, is_added)
        if (
            is_structure
            or (node.operator in _BARS and node.is_bracketed)
            or (node.kind, node.value) == ("call", "offset")
        ):
            if not is_outermost:
                raise ValueError(f"{node.source} must be added to the other terms with '+', and nothing else.")
            if is_structure:
                self._add_structure(node)
            elif node.operator:
                self.random += self._random_terms(node)
            elif len(node.args) != 1 or node.args[0].kind == "keyword":
                raise ValueError(f"{node.source} must hold one expression, as in offset(log(t)).")
            else:
                self.offsets.append(self.reader.expression(node.args[0]))
            return []
        if node.kind == "constant" and node.value in (0, 1):
            self.has_intercept = bool(node.value) == is_added
            return []
        if node.kind in ("name", "call"):
            return self._dot(is_added) if node.source.strip("( )") == "." else [(self.reader.variable(node),)]
        if node.operator in _BARS:
            raise ValueError(
                f"Misplaced {node.value!r} in {node.source!r}: a random term is (effects | group), with one bar. "
                "For fixed effects of a group, add C(group) as a term."
            )
        raise ValueError(
            f"Unexpected {node.operator or node.source!r} among the terms of the formula. "
            "Arithmetic and tests belong inside I(...), and an unusual column name between back-ticks."
        )

    def _dot(self, is_added: bool) -> list[Product]:
        """The other columns; or in another predictor's formula, as in glmmTMB, all the mean's terms but its offset."""
        if (mean := self.reader.mean) is None:
            return self.reader.other_columns()
        self.has_intercept &= () in mean.terms or not is_added
        self.random += mean.random
        self.structured += mean.structured
        return [term for term in mean.terms if term]

    def _sum(self, node: Node, is_added: bool, is_outermost: bool) -> list[Product]:
        parts = []
        while node.operator in ("+", "-") and len(node.args) == 2:  # A loop, since a sum may have thousands of terms.
            parts.append((node.value, node.args[1]))
            node = node.args[0]
        parts.append((node.value, node.args[0]) if node.operator in ("+", "-") else ("+", node))
        terms: dict[frozenset[Expression], Product] = {}
        for sign, part in reversed(parts):
            for term in self._terms(part, is_added == (sign == "+"), is_outermost and sign == "+"):
                if sign == "+":
                    terms.setdefault(frozenset(term), term)
                else:
                    terms.pop(frozenset(term), None)
        return list(terms.values())

    def _product(self, node: Node, is_added: bool) -> list[Product]:
        """The terms of a crossing or nesting, by `:`, `*`, `/`, `%in%` or `^`."""
        first, second = node.args
        left = self._terms(first, is_added)
        if node.value == "^":
            if not first.is_bracketed and first.source != ".":
                raise ValueError(f"In a formula, ^ crosses terms. For a power, write I({node.source}).")
            if second.kind != "constant" or not isinstance(second.value, int) or second.value < 1:
                raise ValueError(f"In {node.source!r}, ^ crosses terms, so it takes a whole number such as 2.")
            terms = left
            for _ in range(min(second.value, len(left)) - 1):
                terms = _distinct((a + b for a in left for b in terms), node)
            return terms
        right = self._terms(second, is_added)
        if not left or not right:
            empty = second if left else first
            raise ValueError(f"In {node.source!r}, {empty.source!r} has no variable to form an interaction with.")
        if node.value == "%in%":
            right = [sum(right, ())]
        pairs = (a + b for a in ([sum(left, ())] if node.value == "/" else left) for b in right)
        return _distinct(itertools.chain({"*": left + right, "/": left}.get(node.value, []), pairs), node)

    def _add_structure(self, node: Node) -> None:
        """Record a covariance structure. "us" and "diag" become ordinary random terms, which may be singular."""
        structure = self.reader.structure(node)
        inner = structure.parts[0] if structure.by else structure
        if inner.kind not in ("us", "diag") or len(inner.places) > 1 or inner.options:
            self.structured.append(structure)
            return
        factors = tuple(
            replace(Expression(place.name, place.columns, Node("call", "C", (place.tree,))), is_factor=True)
            for place in inner.places + structure.by
        )
        self.random.append(RandomSyntax(inner.source, (factors,), inner.group, inner.kind == "us", by=factors[1:]))

    def _random_terms(self, node: Node) -> list[RandomSyntax]:
        """The random terms of `(effects | group)`, one for each grouping that the group expands to, as `a/b` does."""
        effects, tag = node.args[0], ""
        try:
            if effects.operator in _BARS and not effects.is_bracketed:
                if "||" in (effects.operator, node.operator) or effects.args[1].kind not in ("name", "constant"):
                    raise ValueError("A tag is one name between single bars, as in (1 | a | g).")
                effects, tag = effects.args[0], str(effects.args[1].value)
            terms = _Expansion(self.reader).ordered(effects)
            groups = _Expansion(self.reader, has_intercept=False).ordered(node.args[1])
            if not terms:
                raise ValueError("It has no effects.")
            if not groups or () in groups:
                raise ValueError("What follows the bar must name grouping columns, as in g, a:b or a/b.")
        except ValueError as error:
            raise ValueError(f"Cannot use the random term {node.source}. {error}") from None
        return [RandomSyntax(node.source, terms, group, node.value == "|", tag) for group in groups]


def _factors(node: Node) -> list[Node]:
    """What `node` joins by `*`, or else itself alone."""
    return [factor for side in node.args for factor in _factors(side)] if node.operator == "*" else [node]


def _has_bar(node: Node) -> bool:
    return node.kind == "call" and bool(node.args) and node.args[0].operator == "|"


def _distinct(products: Iterable[Product], node: Node) -> list[Product]:
    """Each set of variables once, as it was first written."""
    terms: dict[frozenset[Expression], Product] = {}
    for product in products:
        terms.setdefault(frozenset(product), tuple(dict.fromkeys(product)))
        if len(terms) > _MAX_TERMS:
            raise ValueError(f"{node.source!r} has over {_MAX_TERMS:,} terms; the limit is {MAX_COLUMNS:,} columns.")
    return list(terms.values())
