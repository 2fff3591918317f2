"""Finds the numbers and dates in a text, however they are written."""

import datetime
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

# How their names begin in English, German, French, Spanish, Italian, Portuguese and Dutch.
_MONTHS = [
    *("jan|jän|ene|gen", "feb|f[eé]v", "m[aä]r|mrz|maa", "a[pvb]r", "ma[yig]|mei", "jun|juin|giu"),
    *("jul|juil|lug", "aug|ao[uû]|ago", "se[pt]", "o[cktu]t", "nov", "d[eéi][cz]"),
]
_MONTH = rf"(?P<month>(?:{'|'.join(_MONTHS)})[a-zçé]{{0,6}})\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|er)?", r"(?P<year>(?:19|20)?\d\d)"
_DATES = [
    re.compile(rf"(?<![\d/])(?<!\d[.-]){pattern}", re.IGNORECASE)
    for pattern in (
        r"(?P<year>(?:19|20)\d\d) ?[-/.年] ?(?P<month>\d\d?) ?[-/.月] ?(?P<day>\d\d?)日?(?![-/.]?\d)",
        rf"(?P<day>\d\d?)(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark){_YEAR}(?=\d\d:|(?![-/.]?\d))",
        rf"{_DAY}\.?(?: de | of |[-/ ])?{_MONTH}(?: de |, ?|[-/ ])?'?{_YEAR}(?![:.,]?\d)",
        rf"(?<![a-z]){_MONTH} ?{_DAY}(?:, ?| ){_YEAR}(?![:.]?\d)",
    )
]
_TIME = re.compile(r"(?<!\d)[012]?\d:[0-5]\d(?::[0-5]\d)?(?![.,]?\d)")
_NUMBER = re.compile(
    r"(?:(?<![\w.,)-])[-−](?:[$€£¥₹]|(?=\d)))?"
    r"(?:\d{1,3}(?:(?:[,.'’\u00a0\u202f]\d{3})+(?:[.,]\d\d?)?|(?: \d{3})+,\d\d"
    r"|(?:,\d\d)+,\d{3}(?:\.\d\d)?)(?!\d)"
    r"|\d+(?:[.,]\d+)?|(?:(?<![\w.])|(?<=\b[A-Z]{2}))\.\d\d(?!\d))"
)
_CENTS = re.compile(r"(?<![.,\d])[\d.,]*\d([.,])\d\d(?![.,]?\d)")
_MONTH_FIRST = re.compile(r"\b[A-Z]{2},? \d{5}(?:-\d{4})?$|\(\d{3}\) ?\d{3}-\d{4}|\bUSA\b", re.MULTILINE)


class Printed(NamedTuple):
    value: float | str  # a date is in ISO 8601
    text: str
    start: int
    is_ambiguous: bool = False  # its day and its month could be the other way round

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def dates_in(text: str, is_month_first: bool | None = None) -> list[Printed]:
    """Unless that is known, the other dates say whether 03/04 has its month first, or else a US address."""
    found: list[re.Match[str]] = []
    for match in (match for pattern in _DATES for match in pattern.finditer(text)):
        if not any(match.start() < other.end() and other.start() < match.end() for other in found):
            found.append(match)
    either_way = [one for one in found if one.groupdict().get("mark") in ("/", "-")]
    orders = {_date(one) is None for one in either_way if (_date(one) is None) != (_date(one, True) is None)}
    is_known = is_month_first is not None or len(orders) == 1
    if is_month_first is None:
        is_month_first = orders.pop() if is_known else bool(_MONTH_FIRST.search(text))
    dates = []
    for match in sorted(found, key=re.Match.start):
        ways = (is_month_first, not is_month_first) if match in either_way else (False,)
        if days := list(dict.fromkeys(filter(None, (_date(match, way) for way in ways)))):
            dates.append(Printed(days[0], match[0], match.start(), len(days) > 1 and not is_known))
    return dates


def decimal_mark(*texts: str) -> str:
    """The amounts in the first text that has any say whether 1.250 has a decimal point."""
    marks: list[str] = next(filter(None, map(_CENTS.findall, texts)), [])
    return "," if 2 * marks.count(",") > len(marks) else "."


def numbers_in(text: str, decimal: str) -> list[Printed]:
    """Leaves out dates and times."""
    spans = [(one.start, one.end) for one in dates_in(text)] + [one.span() for one in _TIME.finditer(text)]
    for start, end in spans:
        text = text[:start] + " " * (end - start) + text[end:]
    return list(_numbers(text, decimal))


def _numbers(text: str, decimal: str) -> Iterator[Printed]:
    for match in _NUMBER.finditer(text):
        whole, fraction = match[0], ""
        if last := re.search(r"([.,])(\d+)\Z", whole):
            before = whole[: last.start()]
            may_group = len(last[2]) == 3 and re.fullmatch(r"\D*[1-9]\d{0,2}(?:\D\d+)*", before)
            if not (may_group and (last[1] != decimal or last[1] in before)):
                whole, fraction = before, last[2]
        digits = re.sub(r"\D", "", whole)
        if len(digits) <= 15:  # a longer one is a code, which no float holds
            sign = "-" * (match[0][0] in "-−")
            yield Printed(float(f"{sign}{digits or 0}.{fraction or 0}"), match[0], match.start())


def _date(match: re.Match[str], is_swapped: bool = False) -> str | None:
    name, day, year = match["month"], int(match["day"]), int(match["year"])
    months = (number for number, start in enumerate(_MONTHS, 1) if re.match(start, name, re.IGNORECASE))
    month = int(name) if name.isdigit() else next(months)
    year += 0 if year > 99 else 2000 if year < 50 else 1900
    with suppress(ValueError):
        return datetime.date(year, *((day, month) if is_swapped else (month, day))).isoformat()
    return None
