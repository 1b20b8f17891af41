"""Parsing and formatting durations as people write them: `90`, `500ms`, `1h30m`, `10 s`, `PT10S` or `00:00:10`."""

import functools
import re
from datetime import timedelta
from decimal import Decimal
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator, TypeAdapter

_UNITS = {
    ("d", "day", "days"): timedelta(days=1),
    ("h", "hr", "hrs", "hour", "hours"): timedelta(hours=1),
    ("m", "min", "mins", "minute", "minutes"): timedelta(minutes=1),
    ("s", "sec", "secs", "second", "seconds"): timedelta(seconds=1),
    ("ms", "millisecond", "milliseconds"): timedelta(milliseconds=1),
    ("us",): timedelta(microseconds=1),
}
_MICROSECONDS = {name: unit // timedelta.resolution for names, unit in _UNITS.items() for name in names}

_NUMBER = r"(?:\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})"
_TERM = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_CLOCK = re.compile(r"(\d{1,9}):([0-5]\d):([0-5]\d(?:\.\d{1,9})?)")
_ISO_8601 = TypeAdapter(timedelta)


def parse_duration(value: object) -> timedelta:
    """Parse a duration, or raise `ValueError`. Negative and very long durations are accepted, so check the range."""
    if isinstance(value, timedelta):
        return value
    try:
        if isinstance(value, int | float) and not isinstance(value, bool):
            return timedelta(seconds=value)
        if isinstance(value, str):
            text = value.strip()
            return -_parse_text(text[1:]) if text.startswith("-") else _parse_text(text)
    except OverflowError:
        raise ValueError(f"{value!r} is too long to be a duration.") from None
    except (KeyError, ValueError):
        pass
    raise ValueError(f"{value!r} is not a duration. Write it like 500ms, 10s, 1h30m, 3d, PT10S or 00:00:10.")


def parse_expiry(value: object) -> timedelta | None:
    """Parse a duration, or return `None` for the word `never`."""
    return None if value is None or str(value).strip().lower() == "never" else parse_duration(value)


@functools.lru_cache(maxsize=256)  # Each read of a run's row parses a few durations.
def _parse_text(text: str) -> timedelta:
    if text.upper().startswith("P"):
        return _ISO_8601.validate_python(text.upper())
    if re.fullmatch(_NUMBER, text):
        terms = [(text, "s")]
    elif clock := _CLOCK.fullmatch(text):
        terms = list(zip(clock.groups(), "hms", strict=True))
    elif re.fullmatch(f"(?:{_TERM.pattern})+", text.lower()):
        terms = _TERM.findall(text.lower())
    else:
        raise ValueError(text)
    return timedelta(microseconds=round(sum(Decimal(count) * _MICROSECONDS[unit] for count, unit in terms)))


def format_duration(duration: timedelta) -> str:
    """Format a duration in a short form that `parse_duration` reads back exactly, such as `1h30m`."""
    rest, terms = abs(duration), []
    for names, unit in _UNITS.items():
        count, rest = divmod(rest, unit)
        if count:
            terms.append(f"{count}{names[0]}")
    return ("-" if duration < timedelta() else "") + ("".join(terms) or "0s")


def format_rough_duration(duration: timedelta, units: int = 2) -> str:
    """Format a duration with only its largest units, such as `6d23h`. `units` is the number of units to keep."""
    exact = format_duration(timedelta(seconds=max(0, round(duration.total_seconds()))))
    return "".join(re.findall(r"\d+[a-z]", exact)[:units])


Duration = Annotated[
    timedelta,
    PlainValidator(parse_duration, json_schema_input_type=str | float),
    PlainSerializer(format_duration, return_type=str, when_used="json"),
]
