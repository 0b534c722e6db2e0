"""A recursive-descent parser for utility and constraint expressions. It executes no code.

comparison = sum (("<=" | ">=") sum)+
sum        = product (("+" | "-") product)*
product    = factor (("*" | "/") factor)*
factor     = ("+" | "-") factor | number | parameter | "(" sum ")" | name [arguments]
arguments  = "(" ([key "="] value),* ")"
"""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from occupax._support.errors import InputError
from occupax.config.values import NUMBER_PATTERN, ValueParser, parse_float

REFERENCE_PATTERN = r"[^\W\d][\w.]*:[^\W\d][\w.]*"
"""Matches `module:name`."""

_MAX_FACTORS = 500
_IDENTIFIER_PATTERN = r"[^\W\d]\w*"
_SIGN_PATTERN = r"[-+−–]"


@dataclass(frozen=True)
class Call:
    name: str
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)


type Terms = list[tuple[float, Call | None]]
"""A weighted sum, as (weight, call) pairs. A call of `None` is the constant 1."""


def normalize_name(name: str) -> str:
    """Map `log-coverage`, `log_coverage` and `LogCoverage` to the same string."""
    return re.sub(r"[-_]", "", name).lower()


class ExpressionParser(ValueParser):
    """Parses one expression.

    `known_names` holds normalised names. It distinguishes the hyphen in `log-coverage` from the
    subtraction in `reward-entropy`.
    """

    def __init__(
        self,
        text: str,
        parameters: Mapping[str, float] | None = None,
        known_names: Container[str] = (),
    ) -> None:
        super().__init__(text, parameters)
        self.known_names = known_names
        self.factor_count = 0

    def parse_comparison(self) -> list[tuple[Terms, bool, Terms]]:
        """Return (left, is_less_equal, right) for each comparison in a chain."""
        left = self.parse_sum()
        comparisons = []
        while operator := self._accept_token(r"<=|>=|≤|≥"):
            right = self.parse_sum()
            comparisons.append((left, operator in ("<=", "≤"), right))
            left = right
        if not comparisons:
            raise self._build_syntax_error("<= or >=, as in 'mean(cost) <= 2'")
        return comparisons

    def parse_sum(self) -> Terms:
        terms = self._parse_product()
        while sign := self._accept_token(_SIGN_PATTERN):
            terms += _scale_terms(self._parse_product(), 1 if sign == "+" else -1)
        return terms

    def _parse_product(self) -> Terms:
        terms = self._parse_nested(self._parse_factor)
        while operator := self._accept_token(r"[*/×·]"):
            right_terms = self._parse_nested(self._parse_factor)
            left_constant = get_constant_value(terms)
            right_constant = get_constant_value(right_terms)
            if operator == "/" and right_constant:
                terms = _scale_terms(terms, 1 / right_constant)
            elif operator != "/" and right_constant is not None:
                terms = _scale_terms(terms, right_constant)
            elif operator != "/" and left_constant is not None:
                terms = _scale_terms(right_terms, left_constant)
            else:
                raise InputError(
                    f"In {self.text!r}: a utility can only be multiplied by a number, or divided "
                    "by a nonzero number. Write other combinations in Python, as module:name."
                )
        return terms

    def _parse_factor(self) -> Terms:
        self.factor_count += 1
        if self.factor_count > _MAX_FACTORS:
            raise InputError(f"An expression is limited to {_MAX_FACTORS} numbers and names.")
        if sign := self._accept_token(_SIGN_PATTERN):
            return _scale_terms(self._parse_nested(self._parse_factor), 1 if sign == "+" else -1)
        if number := self._accept_token(NUMBER_PATTERN):
            return [(parse_float(number), None)]
        if self._accept_token(r"\("):
            terms = self.parse_sum()
            self._expect_token(r"\)", "a closing parenthesis")
            return terms
        call = self.parse_call()
        if call == Call(call.name) and call.name in self.parameters:
            return [(float(self.parameters[call.name]), None)]
        return [(1.0, call)]

    def parse_call(self) -> Call:
        name = self._accept_token(REFERENCE_PATTERN) or self._parse_name()
        arguments: list[Any] = []
        keywords: dict[str, Any] = {}

        def parse_argument() -> None:
            if token := self._accept_token(r"[\w-]+\s*="):
                key = token[:-1].strip().replace("-", "_")
                if key in keywords:
                    raise InputError(f"In {self.text!r}: {key} is given twice.")
                keywords[key] = self.parse_value()
            else:
                arguments.append(self.parse_value())

        if self._accept_token(r"\("):
            self._parse_sequence(parse_argument, ")")
        return Call(name, tuple(arguments), keywords)

    def _parse_name(self) -> str:
        """Consume the longest known prefix of a hyphenated token, or all of it if none is known."""
        pattern = rf"{_IDENTIFIER_PATTERN}(-{_IDENTIFIER_PATTERN}){{0,3}}"
        token = self._expect_token(pattern, "a number or a name")
        name = token
        while name and normalize_name(name) not in self.known_names and name not in self.parameters:
            name = name.rpartition("-")[0]
        name = name or token
        self.offset -= len(token) - len(name)
        return name


def _scale_terms(terms: Terms, factor: float) -> Terms:
    return [(factor * weight, call) for weight, call in terms]


def get_constant_value(terms: Terms) -> float | None:
    """Return the value of the sum, or None if it contains a call."""
    return None if any(call for _, call in terms) else sum(weight for weight, _ in terms)
