"""A recursive-descent parser for literal values, such as settings. It executes no code.

value = "[" value,* "]" | "{" (value ":" value),* "}" | quoted string | unquoted string
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Self

from occupax._support.errors import InputError

NUMBER_PATTERN = r"([0-9]+(_[0-9]+)*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?%?"
MAX_EXPRESSION_LENGTH = 100_000
_MAX_DEPTH = 50
_CONSTANTS = {"true": True, "false": False, "none": None}
# Word processors and web pages substitute these for the ASCII minus sign.
_DASHES = str.maketrans("−–", "--")


def parse_value(text: str) -> Any:
    """Parse a number, true, false, none, a list or a mapping. Anything else is a string."""
    text = text.strip()
    if text.startswith(("[", "(", "{", "'", '"')):
        return ValueParser(text).parse_all(ValueParser.parse_value)
    return _parse_scalar(text)


def parse_float(token: str) -> float:
    """Convert a token that matches `NUMBER_PATTERN`, which may be a percentage."""
    return float(token.rstrip("%")) / (100 if token.endswith("%") else 1)


def _parse_scalar(token: str) -> Any:
    """Convert an unquoted token to a number, a bool or None. Return any other token unchanged."""
    if len(token) < 100 and re.fullmatch(rf"[-+]?{NUMBER_PATTERN}", token):
        if re.fullmatch(r"[-+]?[0-9_]+", token):
            return token if re.match(r"0[0-9]", token) else int(token)
        number = parse_float(token)
        return number if math.isfinite(number) else token
    return _CONSTANTS.get(token.lower(), token)


class ValueParser:
    """Parses one value, substituting its number for each name in `parameters`."""

    def __init__(self, text: str, parameters: Mapping[str, float] | None = None) -> None:
        if len(text) > MAX_EXPRESSION_LENGTH:
            raise InputError(f"An expression is limited to {MAX_EXPRESSION_LENGTH:,} characters.")
        self.text = text
        self.parameters = parameters or {}
        self.offset = 0
        self.depth = 0

    def parse_all(self, rule: Callable[[Self], Any]) -> Any:
        """Apply `rule`, such as `ValueParser.parse_value`, which must consume all of the text."""
        result = rule(self)
        if self._accept_token(r"\Z") is None:
            is_inside_number = re.match(r",\d", self.text[self.offset :])
            expected = "no comma in a number" if is_inside_number else "an operator or the end"
            raise self._build_syntax_error(expected)
        return result

    def parse_value(self, terminators: str = "") -> Any:
        """Parse one value. `terminators` are extra characters that end an unquoted string."""
        if opening := self._accept_token(r"[\[(]"):
            closing = "]" if opening == "[" else ")"
            return self._parse_sequence(lambda: self._parse_nested(self.parse_value), closing)
        if self._accept_token(r"\{"):
            entries = self._parse_sequence(self._parse_entry, "}")
            mapping = dict(entries)
            if len(mapping) < len(entries):
                raise InputError(f"In {self.text[:200]!r}: a key is given twice.")
            return mapping
        if quoted := self._accept_token(r"""'[^']*'|"[^"]*"|“[^”]*”|‘[^’]*’"""):
            return quoted[1:-1]
        # An unquoted string may contain spaces and balanced parentheses, as in `demos (1).csv`.
        pattern = rf"(\(([^()]|\([^()]*\))*+\)|[^,()\[\]{{}}{terminators}])+"
        token = self._expect_token(pattern, "a value").strip()
        if token in self.parameters:
            return self.parameters[token]
        scalar = _parse_scalar(token.translate(_DASHES))
        return token if isinstance(scalar, str) else scalar

    def _parse_entry(self) -> tuple[Any, Any]:
        key = self._to_hashable(self._parse_nested(lambda: self.parse_value(terminators=":=")))
        self._expect_token("[:=]", "a colon")
        return key, self._parse_nested(self.parse_value)

    def _to_hashable(self, value: Any) -> Any:
        if isinstance(value, dict):
            raise self._build_syntax_error("a hashable key before the colon")
        return tuple(map(self._to_hashable, value)) if isinstance(value, list) else value

    def _parse_sequence(self, parse_item: Callable[[], Any], closing: str) -> list[Any]:
        """Parse comma-separated items up to and including the bracket `closing`."""
        items = []
        while not self._accept_token(re.escape(closing)):
            items.append(parse_item())
            if not self._accept_token(","):
                self._expect_token(re.escape(closing), f"a comma or {closing!r}")
                break
        return items

    def _parse_nested[T](self, rule: Callable[[], T]) -> T:
        self.depth += 1
        if self.depth > _MAX_DEPTH:
            raise InputError(f"An expression is limited to a nesting depth of {_MAX_DEPTH}.")
        result = rule()
        self.depth -= 1
        return result

    def _accept_token(self, pattern: str) -> str | None:
        """Consume and return the next token if it matches `pattern`; otherwise return None."""
        match = re.compile(rf"\s*+({pattern})").match(self.text, self.offset)
        if match is None:
            return None
        self.offset = match.end()
        return match[1]

    def _expect_token(self, pattern: str, expected: str) -> str:
        if (token := self._accept_token(pattern)) is None:
            raise self._build_syntax_error(expected)
        return token

    def _build_syntax_error(self, expected: str) -> InputError:
        remainder = self.text[self.offset :].strip()
        location = f"at {remainder[:30]!r}" if remainder else "at its end"
        return InputError(f"Cannot parse {self.text[:200]!r} {location}: expected {expected}.")
