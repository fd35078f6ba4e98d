"""Reads a formula's text into a tree, by R's grammar and precedence."""

import ast
import re
from dataclasses import field, replace
from typing import Any, NoReturn

from jaxmle.numerics.immutable import immutable

TOKEN = re.compile(
    r"""(?P<quoted>`[^`]+`)
    |(?P<string>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')
    |(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?L?(?![\w.]))
    |(?P<name>(?:[\w.]|[^\x00-\x7f\s])+)
    |(?P<operator>%(?:[a-z]*|[/*])%|\|\||&&|\*\*|//|<-|->|[=!<>]=|\S)""",
    re.VERBOSE,
)
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
# From the loosest to the tightest. Python's own spellings keep Python's places.
_LADDER = (
    "~",
    "| || or",
    "& && and",
    "!",
    " ".join(COMPARISONS) + " in",
    "+ -",
    "* / % //",
    "%% %/% %in%",
    ":",
    "sign",
)
_PRECEDENCE = {word: rank for rank, words in enumerate((*_LADDER, "^ **"), 1) for word in words.split()}
_PREFIXES = {"~": "~", "!": "!", "not": "!", "+": "sign", "-": "sign"}
_FROM_PYTHON = {"**": "^", "%": "%%", "//": "%/%", "in": "%in%", "and": "&", "or": "|", "not": "!"}
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_ADVICE = {
    "<-": "In R that assigns; to compare with a negative number, write '< -'.",
    "=": "To compare, write '=='.",
    "[": "A formula cannot pick rows: use ifelse, or compute the column beforehand.",
}


@immutable()
class Node:
    """A node of a formula's tree. `kind` is "name", "constant", "operator", "call" or "keyword".

    `value` is the name or the constant, `args` are the children, and `source` is the text that the node spans.
    """

    kind: str
    value: Any
    args: tuple["Node", ...] = ()
    source: str = field(default="", compare=False)
    is_bracketed: bool = field(default=False, compare=False)

    @property
    def operator(self) -> str | None:
        return self.value if self.kind == "operator" else None


def parse(text: str) -> Node:
    parser = _Parser(text)
    tree = parser.expression()
    if parser.word:
        parser.refuse()
    return tree


class _Parser:
    """A parser by precedence climbing. `position` is the index of the next token."""

    def __init__(self, text: str) -> None:
        self.text, self.tokens, self.position = text, list(TOKEN.finditer(text)), 0
        self.words = [token.group() for token in self.tokens] + ["", ""]

    @property
    def word(self) -> str:
        return self.words[self.position]

    def take(self, word: str) -> bool:
        """Step past `word` if it comes next, and say whether it did."""
        is_next = self.word == word
        self.position += is_next
        return is_next

    def span(self, first: int) -> str:
        """The text from the token `first` to the last one read."""
        return self.text[self.tokens[first].start() : self.tokens[self.position - 1].end()]

    def expression(self, floor: int = 0) -> Node:
        """The longest expression whose operators all bind tighter than `floor`."""
        first, left, previous = self.position, self.operand(), None
        while (word := self.word) not in ("!", "sign") and (rank := _PRECEDENCE.get(word, 0)) > floor:
            if rank == previous == _PRECEDENCE["<"]:
                raise ValueError(f"Comparisons cannot be chained in {self.text!r}. Join them with '&'.")
            self.position += 1
            right = self.expression(rank - (rank == _PRECEDENCE["^"]))
            left, previous = Node("operator", _FROM_PYTHON.get(word, word), (left, right), self.span(first)), rank
        return left

    def operand(self) -> Node:
        """A name, a constant, a call, a bracketed expression, or a prefix operator with its argument."""
        first, word = self.position, self.word
        kind = self.tokens[first].lastgroup if word else "operator"
        if kind == "operator" and word not in _PREFIXES and word not in _CLOSERS:
            self.refuse(lacks_term=True)
        self.position += 1
        if word in _PREFIXES and (kind == "operator" or self.word not in (*_PRECEDENCE, "", ")", ",")):
            inner = self.expression(_PRECEDENCE[_PREFIXES[word]])
            return Node("operator", _FROM_PYTHON.get(word, word), (inner,), self.span(first))
        if word == "(":
            inner = self.expression()
            self.close(first)
            return replace(inner, source=self.span(first), is_bracketed=True)
        if word in _CLOSERS:  # A Python list or dict, or formulaic's braces for I()
            items = self.arguments(first)
            name = "I" if word == "{" and items and items[0].kind != "keyword" else word
            return Node("call", name, items, self.span(first))
        if kind == "name" and self.take("("):
            return Node("call", word, self.arguments(first + 1), self.span(first))
        if kind in ("name", "quoted"):
            return Node("name", word.strip("`"), source=word)
        if kind == "number":
            digits = word.removesuffix("L")
            return Node("constant", int(digits) if digits.isdigit() else float(digits), source=word)
        return Node("constant", _unquoted(word), source=word)

    def arguments(self, opener: int) -> tuple[Node, ...]:
        """The items that follow the bracket at the token `opener`, up to and past its closing bracket."""
        items = []
        while self.word not in _CLOSERS.values():
            name, following = self.words[self.position : self.position + 2]
            is_key = self.words[opener] == "{" and following == ":"
            if is_key or (following == "=" and name.replace(".", "_").isidentifier()):
                self.position += 2
                items.append(Node("keyword", _unquoted(name) if is_key else name, (self.expression(),)))
            else:
                items.append(self.expression())
            if not self.take(","):
                break
        self.close(opener)
        return tuple(items)

    def close(self, opener: int) -> None:
        if not self.word:
            raise ValueError(f"The formula has an unclosed bracket at {self.text[self.tokens[opener].start() :]!r}.")
        if not self.take(_CLOSERS[self.words[opener]]):
            self.refuse()

    def refuse(self, lacks_term: bool = False) -> NoReturn:
        """Raise the error that best explains why the next token cannot stand here."""
        word, text = self.word, self.text
        before = text[: self.tokens[self.position].end()] if word else text
        if lacks_term and {word, self.words[self.position - 1]} & {"|", "||"}:
            raise ValueError(f"Malformed random term at the end of {before!r}. It is written (effects | group).")
        if lacks_term and (not word or word in _PRECEDENCE or word in _CLOSERS.values()):
            raise ValueError(f"The formula lacks a term at the end of {before!r}. For an intercept alone, write 1.")
        if word in _CLOSERS.values():
            raise ValueError(f"The formula has an unmatched {word!r} at the end of {before!r}.")
        if word in ("`", "'", '"'):
            raise ValueError(f"The formula has an unclosed quotation at {text[len(before) - 1 :]!r}.")
        if word == "(" or self.tokens[self.position].lastgroup != "operator":
            raise ValueError(f"The formula lacks an operator in {before!r}. A name with spaces needs back-ticks.")
        advice = _ADVICE.get(word, "An unusual column name belongs between back-ticks.")
        raise ValueError(f"Unexpected {word!r} at the end of {before!r}. {advice}")


def _unquoted(word: str) -> str:
    try:
        return str(ast.literal_eval(word))
    except (SyntaxError, ValueError):
        raise ValueError(f"Cannot read {word} in the formula as quoted text.") from None
