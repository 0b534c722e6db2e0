"""Parse formatted numbers: `1.234,5`, `(200)`, `$40`, `12.5%`, `1/3`."""

import polars as pl

MISSING_MARKERS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan")
SPREADSHEET_ERROR = r"^#(N/A|NV|[A-Z/0]+[!?])$"

_SIGN = r"[-+]?"
_CURRENCY = r"[$€£¥₹]"
_UNIT = r"\s+(\p{L}[\p{L}/]*)$"
# Excel's accounting formats write zero as a dash, beside the currency symbol or padded with spaces.
_ACCOUNTING_ZERO = rf'^[\s"]*({_CURRENCY}\s*[-–]|[-–]\s*{_CURRENCY})[\s"]*$|^ +- {{2,}}$'
_MAGNITUDE = "(k|m|mm|mn|mio|mln|b|bn)"
_PLACEHOLDER = r"(?i)^([-–—?.]*|n/?a|nan|null|none|tb[cd]|unknown)$"


def parse_numerals(cells: pl.Series) -> pl.DataFrame:
    """Parse each distinct cell under both decimal conventions.

    The result has the columns `cell`, `unit`, `point` and `comma`. The last two hold the value
    with that decimal mark, or null if the cell is not a number under that convention.
    """
    cell = pl.col("cell")
    numeral = pl.col("numeral")
    frame = cells.drop_nulls().unique().cast(pl.String).to_frame("cell")
    frame = frame.with_columns(numeral=cell, divisor=pl.lit(1.0), unit=pl.lit(None, pl.String))
    is_formatted = cell.str.contains(r"[^0-9.,eE+-]|-$")
    frame = pl.concat([frame.filter(~is_formatted), _strip_formatting(frame.filter(is_formatted))])
    return frame.filter(numeral != "").select(
        cell,
        "unit",
        point=_parse_digits(numeral, ".", ",") / pl.col("divisor"),
        comma=_parse_digits(numeral, ",", ".") / pl.col("divisor"),
    )


def _strip_formatting(frame: pl.DataFrame) -> pl.DataFrame:
    """Reduce `numeral` to a sign, digits and separators, and set `unit` and `divisor`."""
    numeral = pl.col("numeral")
    frame = frame.with_columns(
        numeral.str.normalize("NFKC")
        .str.replace(_ACCOUNTING_ZERO, "0")
        .str.strip_chars(' \t\r\n\0"')
        .str.replace(r"^[−–]", "-")
        .str.replace("⁄", "/")
    )
    unit = pl.coalesce(numeral.str.extract(f"({_CURRENCY})"), numeral.str.extract(rf"\d{_UNIT}"))
    frame = frame.with_columns(
        numeral.str.replace(rf"^([-(]?){_CURRENCY}\s*(.+)$", "${1}${2}")
        .str.replace(rf"(\d)\s*{_CURRENCY}(\)?)$", "${1}${2}")
        .str.replace(rf"(\d){_UNIT}", "${1}")
        .str.replace(r"^\((.+)\)$", "-${1}")
        .str.replace(r"^(.*\d)-$", "-${1}")
        .str.replace(r"(?i)^true$", "1")
        .str.replace(r"(?i)^false$", "0"),
        unit=unit,
    )
    numerator = numeral.str.replace(r"^(-?\d+)\s*/\s*[1-9][0-9]*$|^(.*\d)\s*%$", "${1}${2}")
    denominator = numeral.str.extract(r"^-?\d+\s*/\s*([1-9][0-9]*)$").cast(pl.Float64)
    has_digit_groups = numeral.str.contains(rf"^{_SIGN}\d{{1,3}}([ '’]\d{{3}})+([.,]\d+)?$")
    ungrouped = numeral.str.replace_all(r"[ '’]", "")
    is_percentage = numeral.str.ends_with("%")
    return frame.with_columns(
        numeral=pl.when(has_digit_groups).then(ungrouped).otherwise(numerator),
        divisor=pl.when(is_percentage).then(100.0).otherwise(denominator.fill_null(1.0)),
    )


def _parse_digits(numeral: pl.Expr, decimal_mark: str, thousands_mark: str) -> pl.Expr:
    # The Indian numbering system has groups of two digits: 12,34,567.
    groups = rf"[1-9]\d{{0,2}}([{thousands_mark}]\d{{2,3}})*[{thousands_mark}]\d{{3}}"
    is_valid = numeral.str.contains(rf"^{_SIGN}{groups}([{decimal_mark}]\d*)?$")
    is_valid |= ~numeral.str.contains(thousands_mark, literal=True)
    digits = numeral.str.replace_all(thousands_mark, "", literal=True)
    digits = digits.str.replace(",", ".", literal=True)
    return pl.when(is_valid).then(digits.cast(pl.Float64, strict=False))


def classify_text(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """For non-numeric cells, return the masks of unparsable quantities and of words.

    `5k`, `~40`, `#REF!` and `=B2*3` are quantities. A placeholder such as `-` is neither.
    """
    text = cells.str.strip_chars(' \t\r"')
    amount = rf"[~≈<>≤≥]?\s*[-+−(]?{_CURRENCY}?\s*[-−]?\d[\d.,]*"
    is_quantity = text.str.contains(rf"(?i)^{amount}\s*{_MAGNITUDE}?\s*{_CURRENCY}?\)?$")
    # 1.2.3 and 01.02.2020 are a version and a date.
    is_quantity &= ~text.str.contains(r"^[\d.,]+$")
    is_quantity |= text.str.contains(SPREADSHEET_ERROR) | text.str.contains(r"^=[\w$(]")
    units = text.str.extract(rf"^{amount}(\p{{L}}[\p{{L}}/]*)$")
    if units.drop_nulls().n_unique() == 1:
        is_quantity |= units.is_not_null()
    return is_quantity, ~is_quantity & ~text.str.contains(_PLACEHOLDER)


def infer_decimal_marks(parsed: pl.DataFrame) -> set[str]:
    """Return each convention, "point" or "comma", that is the only valid one for some cell."""
    is_valid_with_point = parsed["point"].is_not_null()
    is_valid_with_comma = parsed["comma"].is_not_null()
    masks = {
        "point": is_valid_with_point & ~is_valid_with_comma,
        "comma": is_valid_with_comma & ~is_valid_with_point,
    }
    return {decimal_mark for decimal_mark, mask in masks.items() if mask.any()}
