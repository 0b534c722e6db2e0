"""Build the key that sorts the rows of an episode, from its step, time, date or year column."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import polars as pl

from occupax._support.errors import InputError
from occupax.pytrees import Array
from occupax.readers.tables.dates import (
    parse_dates,
    parse_times_of_day,
    rank_periods,
    restore_numeric_dates,
)

TIME_COLUMNS = ("step", "date")
# A column whose values are all above this holds years or timestamps, in which gaps are normal.
_MAX_FIRST_STEP = 1_000


@dataclass(frozen=True)
class SortKey:
    values: Array
    may_count_steps: bool = False
    """Whether the values may be step indices, which allow no gaps or duplicates."""
    unsortable_reason: str | None = None
    """Why rows that are out of order are rejected instead of sorted."""


@dataclass(frozen=True)
class TimeColumns:
    """A source's columns among `TIME_COLUMNS`, with one value for each row."""

    columns: Mapping[str, pl.Series]
    titles: Mapping[str, str]
    episode_indices: Array
    parse_numbers: Callable[[str], Array | None]
    """Returns the named text column as numbers, or None if it is not numeric."""
    build_error: Callable[[int, str], InputError]

    def build_sort_key(self) -> SortKey | None:
        """Sort by the step, or else by the date. A time of day is added to the date."""
        names = [name for name in TIME_COLUMNS if name in self.columns]
        names = [name for name in names if self.columns[name].count()]
        if not names:
            return None
        column = self._get_column(names[0])
        if column.dtype != pl.String or parse_times_of_day(column.head(1)).has_nulls():
            key = self._parse_key(names[0])
            if len(names) == 2 and self._is_numeric("step"):
                reason = f"it may be a duration or a time of day within {self.titles['date']}"
                return replace(key, unsortable_reason=reason)
            return key
        seconds = parse_times_of_day(column)
        self._reject_nulls(names[0], seconds)
        if len(names) == 1:
            reason = "a time of day without a date may have passed midnight"
            return SortKey(seconds.to_numpy(), unsortable_reason=reason)
        date = self._parse_key("date", seconds.to_numpy())
        return replace(date, may_count_steps=False)

    def _get_column(self, name: str) -> pl.Series:
        column = self.columns[name]
        if column.dtype.is_float():
            column = column.fill_nan(None)
        if column.has_nulls():
            raise self.build_error(column.is_null().arg_true()[0], f"{self.titles[name]} is empty.")
        is_numeric_step = name == "step" and column.dtype.is_numeric()
        return column if is_numeric_step else column.cast(pl.String)

    def _is_numeric(self, name: str) -> bool:
        first = self.columns[name].head(1).cast(pl.String)
        return first.str.contains(r"^[-\s]*\d*[.,]?\d*(e[-+]?\d+)?\s*$").all()

    def _parse_key(self, name: str, time_of_day: Array | None = None) -> SortKey:
        candidates = self._parse_interpretations(name)
        ranks = [self._rank_rows(values, time_of_day) for values in candidates[1:]]
        if ranks or time_of_day is not None:
            candidates[0] = self._rank_rows(candidates[0], time_of_day)
        for other in ranks:
            if (is_different := other != candidates[0]).any():
                row = int(is_different.argmax())
                raise self.build_error(
                    row,
                    f"{self.titles[name]} is {self.columns[name][row]!r}, which could be day first "
                    "or month first, and the row order depends on it. Write dates as YYYY-MM-DD.",
                )
        values = candidates[0]
        title = self.titles[name].strip()
        is_small = "step" in title.lower() or values.min() < _MAX_FIRST_STEP
        return SortKey(
            values,
            may_count_steps=name == "step" and is_small and not ranks and self._is_numeric(name),
            unsortable_reason="T may be a temperature" if title == "T" else None,
        )

    def _parse_interpretations(self, name: str) -> list[Array]:
        """Return the values under each interpretation that is valid for all of its cells."""
        column = restore_numeric_dates(self._get_column(name))
        if column.dtype != pl.String:
            return [column.cast(pl.Float64).to_numpy()]
        if (integers := column.cast(pl.Int16, strict=False)).null_count() == 0:
            return [integers.cast(pl.Float64).to_numpy()]  # Steps or years: too short for dates.
        dates = sorted(parse_dates(column), key=pl.Series.null_count)
        if not dates[0].has_nulls():
            alternatives = [
                seconds
                for seconds in dates[1:]
                if not seconds.has_nulls() and not seconds.equals(dates[0])
            ]
            return [seconds.to_numpy() for seconds in (dates[0], *alternatives)]
        if (ranks := rank_periods(column)) is not None:
            return [ranks.cast(pl.Float64).to_numpy()]
        # In a time column, 1/2 is a date without a year, not a fraction.
        numbers = None if column.str.contains("/").any() else self.parse_numbers(name)
        if numbers is None:
            self._reject_nulls(name, dates[0])
        return [numbers]

    def _rank_rows(self, values: Array, time_of_day: Array | None) -> Array:
        """Rank the rows by episode and time. Keys that give one order have equal ranks."""
        keys = {"episode": self.episode_indices, "value": values}
        if time_of_day is not None:
            keys["time_of_day"] = time_of_day
        return pl.DataFrame(keys).to_struct().rank("dense").cast(pl.Float64).to_numpy()

    def _reject_nulls(self, name: str, values: pl.Series) -> None:
        if values.has_nulls():
            row = values.is_null().arg_true()[0]
            raise self.build_error(
                row,
                f"{self.titles[name]} is {self.columns[name][row]!r}, which is not a number, date "
                "or time in the format of the other rows. Write dates as YYYY-MM-DD, or rename "
                "the column if it does not order the rows.",
            )
