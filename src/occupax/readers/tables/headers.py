"""Detect a table's header row and map its column titles to standard names."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from occupax._support.errors import InputError
from occupax.core.env_spaces import to_signal_name

HEADER_SEARCH_ROWS = 100
"""The number of leading rows that are searched for the header."""

MAX_COLUMNS = 5_000

_ALIASES = {
    "state": ("from", "from_state", "current_state", "s", "observation", "obs"),
    "action": ("a", "act", "decision"),
    "next_state": ("to", "to_state", "next", "new_state", "next_observation", "next_obs", "next_s"),
    "probability": ("prob", "p", "pr", "chance", "likelihood", "transition_probability"),
    "reward": ("r",),
    "terminated": ("done", "terminal", "termination", "ended", "is_terminal", "is_done"),
    "truncated": ("timeout", "truncation"),
    "episode": ("episode_id", "trajectory", "ep"),
    "step": ("time", "t", "timestep"),
    "date": ("timestamp", "datetime", "year"),
    "length": ("episode_length",),
}
# If one of these optional columns is misspelt, the table still parses but changes meaning.
_SPELL_CHECKED_COLUMNS = ("terminated", "action", "next_state", "probability")


def standardize_names(titles: Sequence[str], standard_names: Iterable[str]) -> list[str]:
    """Normalise `titles`, and replace each alias or plural of a standard name with that name."""
    names = [
        to_signal_name(re.sub(r"(?i)^\W*(s(tate)?)['′’]", r"next_\1", title)) for title in titles
    ]
    # `a` and `r` are ambiguous unless the state column is `s`.
    has_single_letter_state = any(re.fullmatch(r"s_?\d*", name) for name in names)
    for standard_name in standard_names:
        keys = [name.replace("_", "") for name in names]
        aliases = _ALIASES.get(standard_name, ())
        if standard_name in ("action", "reward") and not has_single_letter_state:
            aliases = tuple(alias for alias in aliases if len(alias) > 1)
        for alias in (standard_name, *aliases):
            singular = alias.replace("_", "")
            plural = re.sub("y$", "ie", singular) + "s" if len(singular) > 2 else singular
            if matches := [index for index, key in enumerate(keys) if key in (singular, plural)]:
                for index in matches:
                    names[index] = standard_name
                break
    return names


@dataclass(frozen=True)
class TableSchema:
    """The columns of one type of table, by standard name."""

    required: tuple[str, ...]
    optional: tuple[str, ...]
    labels: tuple[str, ...]
    """The columns that are kept as text, even if their cells parse as numbers."""
    vectors: tuple[str, ...] = ()
    """The quantities that may span one column per coordinate: `state_0`, `state_1`, …"""
    max_rows: float = math.inf

    def standardize_titles(self, titles: Sequence[str]) -> list[str]:
        return standardize_names(titles, self.required + self.optional)

    def find_columns(self, quantity: str, names: Sequence[str]) -> list[str]:
        """Return the single column that holds `quantity`, or one column per coordinate."""
        if quantity in names:
            return [quantity]
        if quantity not in self.vectors:
            return []
        for prefix in (quantity, *_ALIASES[quantity]):
            matches = [re.fullmatch(rf"{prefix}s?_?(\d+)", name) for name in names]
            if any(matches):
                by_coordinate = sorted(filter(None, matches), key=lambda match: int(match[1]))
                return [match[0] for match in by_coordinate]
            prefixed = [name for name in names if re.fullmatch(rf"{prefix}s?_\w+", name)]
            if len(prefixed) > 1 and prefix not in ("s", "a", "to", "from", "next"):
                return prefixed
        return []

    def find_missing(self, titles: Sequence[str]) -> list[str]:
        """Return the required quantities that have no column among `titles`."""
        names = self.standardize_titles([title for title in titles if title][: MAX_COLUMNS + 1])
        return [quantity for quantity in self.required if not self.find_columns(quantity, names)]


def build_header_error(
    source: str, schema: TableSchema, rows: Iterable[Sequence[str]]
) -> InputError:
    """Build the error for a file in which none of `rows` names all the required columns."""
    requirement = f"Required columns: {', '.join(schema.required)}."
    candidates = [[title.strip() for title in row if title.strip()] for row in rows]
    if not any(candidates):
        return InputError(f"{source} is empty. {requirement}")
    closest_row = min(candidates, key=lambda row: (len(schema.find_missing(row)), -len(row)))
    missing = schema.find_missing(closest_row)
    row_text = ", ".join(closest_row)[:200]
    if len(missing) in (0, len(schema.required)):
        hint = " Separate them with commas, semicolons or tabs." if len(closest_row) == 1 else ""
        return InputError(
            f"{source} has no header in its first {HEADER_SEARCH_ROWS} rows. The closest row is "
            f"{row_text!r}. {requirement}{hint}"
        )
    title_by_name = dict(zip(schema.standardize_titles(closest_row), closest_row, strict=True))
    similar_title = _find_similar_title(missing[0], title_by_name, schema, cutoff=0.6)
    hint = f"Is {similar_title!r} a misspelling?" if similar_title else f"It has {row_text!r}."
    return InputError(f"{source} has no column {missing[0]!r}. {hint} {requirement}")


def resolve_column_names(source: str, schema: TableSchema, titles: Sequence[str]) -> list[str]:
    """Return each column's name ("" if it has no title). Reject duplicates and likely typos."""
    names = schema.standardize_titles(titles)
    # pandas gives its index column this title after a read and a second write.
    names = ["" if re.fullmatch(r"unnamed_\d+", name) else name for name in names]
    if (column_count := sum(map(bool, names))) > MAX_COLUMNS:
        raise InputError(f"{source} has {column_count:,} columns; the maximum is {MAX_COLUMNS:,}.")
    title_by_name: dict[str, str] = {}
    for name, title in zip(names, titles, strict=True):
        if name and name in title_by_name:
            raise InputError(
                f"{source} has two columns for {name!r}: {title_by_name[name]!r} and {title!r}. "
                "Rename or remove one."
            )
        title_by_name[name] = title
    for name in _SPELL_CHECKED_COLUMNS:
        is_absent = name in schema.optional and not schema.find_columns(name, names)
        if is_absent and (typo := _find_similar_title(name, title_by_name, schema, cutoff=0.87)):
            raise InputError(f"{source} has a column {typo!r}. If it is {name!r}, rename it.")
    return names


def _find_similar_title(
    name: str, title_by_name: Mapping[str, str], schema: TableSchema, cutoff: float
) -> str | None:
    """Return the title of the unrecognised column whose name is most similar to `name`."""
    recognised = schema.required + schema.optional
    candidates = [candidate for candidate in title_by_name if candidate not in recognised]
    matches = difflib.get_close_matches(name, candidates, 1, cutoff)
    return title_by_name[matches[0]] if matches else None
