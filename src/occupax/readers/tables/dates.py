"""Convert dates, times of day and numbered periods to numbers that sort chronologically."""

import polars as pl

_SECONDS_PER_DAY = 86_400
_MONTH_NAMES = (
    "jan(uary)?",
    "feb(ruary)?",
    "mar(ch)?",
    "apr(il)?",
    "may",
    "june?",
    "july?",
    "aug(ust)?",
    "sep(t|tember)?",
    "oct(ober)?",
    "nov(ember)?",
    "dec(ember)?",
)
_CLOCK = (
    r"(?:^|[t\s,]+|\sat\s)(?P<hour>\d+):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r"\s*(?:(?P<half>[ap])\.?m\.?)?\s*(?:z|utc|gmt)?"
    r"\s*(?:(?P<sign>[-+])(?P<offset_hour>\d\d):?(?P<offset_minute>\d\d)?)?$"
)
_SEPARATOR = r"[\s,./-]+"
_YEAR = r"(?P<year>\d{4})"
_ANY_YEAR = r"(?P<year>\d{4}|\d\d)"
_MONTH = r"(?P<month>\d\d?)"
_DAY = r"(?P<day>\d\d?)"
# Month names have been replaced with <1> to <12>.
_NAMED_MONTH = rf"[\s,./-]*<{_MONTH}>[\s,./-]*"
_UNAMBIGUOUS_FORMATS = (
    _SEPARATOR.join((_YEAR, _MONTH, _DAY)),
    rf"{_YEAR}年{_MONTH}月{_DAY}日",
    _YEAR + _NAMED_MONTH + _DAY,
    _DAY + _NAMED_MONTH + _ANY_YEAR,
    _NAMED_MONTH + _DAY + _SEPARATOR + _ANY_YEAR,
    _NAMED_MONTH + _YEAR,
    _YEAR + _NAMED_MONTH,
    rf"<{_MONTH}>-(?P<year>\d\d)",
    _MONTH + _SEPARATOR + _YEAR,
    r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)",
)
_FORMATS_BY_FIELD_ORDER = (
    (_SEPARATOR.join((_DAY, _MONTH, _ANY_YEAR)), rf"{_DAY}(?P<month>\d\d)(?P<year>(?:19|20)\d\d)"),
    (_SEPARATOR.join((_MONTH, _DAY, _ANY_YEAR)), rf"{_MONTH}(?P<day>\d\d)(?P<year>(?:19|20)\d\d)"),
    (rf"(?P<year>\d\d)-{_MONTH}-{_DAY}",),
)


def parse_dates(cells: pl.Series) -> list[pl.Series]:
    """Return seconds since 1970 under each field order: day first, month first and year first.

    A cell that is not a date in that order is null. A time of day and a UTC offset are optional.
    """
    text = _normalize_text(cells)
    clock = _parse_clock(text).fill_null(0)
    dates = text.str.replace(_CLOCK, "").cast(pl.String)
    distinct = dates.unique()
    canonical = distinct.str.replace(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[\s,.]+", "")
    canonical = canonical.str.replace(r"(\d)(st|nd|rd|th)\b( of)?", "${1}").str.strip_chars_end(".")
    for number, name in enumerate(_MONTH_NAMES, 1):
        canonical = canonical.str.replace(name, f"<{number}>")
    # pandas writes a duration as "3 days 04:05:06".
    elapsed_days = canonical.str.extract(r"^(\d+) days?$").cast(pl.Float64)
    unambiguous = _parse_days(canonical, _UNAMBIGUOUS_FORMATS).fill_null(elapsed_days)
    interpretations = []
    for formats in _FORMATS_BY_FIELD_ORDER:
        days = unambiguous.fill_null(_parse_days(canonical, formats))
        days = dates.replace_strict(distinct, days, return_dtype=pl.Float64)
        interpretations.append(days * _SECONDS_PER_DAY + clock)
    return interpretations


def restore_numeric_dates(cells: pl.Series) -> pl.Series:
    """Convert DDMMYYYY or MM.YYYY dates that were parsed as numbers back to strings."""
    if not cells.dtype.is_numeric():
        return cells
    digits = (cells * 10_000).round(6) if cells.is_between(1, 13).all() else cells
    if not (digits.is_between(10_000, 32_000_000) & (digits % 10_000).is_between(1900, 2099)).all():
        return cells
    text = digits.cast(pl.Int64).cast(pl.String)
    if digits is not cells:
        text = text.str.replace(r"(\d{4})$", ".${1}")
    is_date = (digits % 1 == 0).all() and any(not days.has_nulls() for days in parse_dates(text))
    return text if is_date else cells


def parse_times_of_day(cells: pl.Series) -> pl.Series:
    """Return seconds since midnight, or null for a cell that holds anything but a time of day."""
    # A workbook's time without a date is read as a time on this day.
    text = _normalize_text(cells).str.strip_prefix("1899-12-31 ")
    return _parse_clock(text).set(text.str.replace(_CLOCK, "") != "", None)


def rank_periods(cells: pl.Series) -> pl.Series | None:
    """Rank periods in one format, such as `Year 3`, `2019/20` or `Q1 2019`, or return None."""
    text = _normalize_text(cells)
    if text.str.replace_all(r"\d+", "0").n_unique() > 1:
        return None
    numbers = text.str.extract_all(r"\d+").cast(pl.List(pl.Float64))
    if text.str.contains(r"^\p{L}+[\s_]?\d+$|^(fy\s?)?\d{4}([-/\s]*\p{L}+\d+|[-/–]\d+)+$").all():
        return numbers.rank("dense")
    if text.str.contains(r"^\p{L}+\s?\d\d?[-/\s,]+(fy)?\d{4}$").all():
        return numbers.list.reverse().rank("dense")
    return None


def _normalize_text(cells: pl.Series) -> pl.Series:
    return cells.str.normalize("NFKC").str.to_lowercase().str.strip_chars(' \t\r"')


def _parse_clock(text: pl.Series) -> pl.Series:
    def get_number(field: str) -> pl.Expr:
        return pl.col(field).str.replace(",", ".").cast(pl.Float64, strict=False)

    half = pl.col("half")
    hour = get_number("hour")
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "p"))
    offset = 60 * get_number("offset_hour").fill_null(0) + get_number("offset_minute").fill_null(0)
    offset = pl.when(pl.col("sign") == "-").then(-offset).otherwise(offset)
    seconds = 60 * (60 * hour + get_number("minute") - offset) + get_number("second").fill_null(0)
    return text.str.extract_groups(_CLOCK).struct.unnest().select(seconds).to_series()


def _parse_days(text: pl.Series, formats: tuple[str, ...]) -> pl.Series:
    """Return days since 1970, by the first of `formats` that gives a valid date."""
    days = pl.Series(dtype=pl.Float64).clear(len(text))
    year = pl.col("year")
    for pattern in formats:
        fields = text.str.extract_groups(f"^{pattern}$").struct.unnest()
        day = pl.col("day") if "day" in fields else pl.lit("1")
        # The POSIX rule for two-digit years.
        century = pl.when(year >= "69").then(pl.lit("19")).otherwise(pl.lit("20"))
        full_year = pl.when(year.str.len_chars() == 2).then(century + year).otherwise(year)
        iso = pl.concat_str(full_year, pl.col("month"), day, separator="-")
        parsed = fields.select(iso.str.to_date("%Y-%m-%d", strict=False)).to_series()
        days = days.fill_null(parsed.to_physical().cast(pl.Float64))
    return days
