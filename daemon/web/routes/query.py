"""Parsing of the query parameters that several routes share. An empty parameter is absent."""

from flask import request

from midwatch.daemon.web.routes.common import MAX_LIST_LENGTH, parse_integer_parameter
from midwatch.daemon.web.search import EPISODE_STATUSES, SearchFilter, get_time_key
from midwatch.engine.errors import InputError
from midwatch.engine.message import SEVERITIES
from midwatch.engine.times import format_time, parse_time

_MAX_SEARCH_LENGTH = 1000


def parse_time_field(name: str, text: str) -> int:
    try:
        return parse_time(text)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def parse_time_range() -> tuple[int | None, int | None]:
    """Return `from` and `to`."""
    start, end = (
        parse_time_field(name, text) if (text := request.args.get(name, "").strip()) else None
        for name in ("from", "to")
    )
    if start is not None and end is not None and start > end:
        raise InputError(f"from ({format_time(start)}) is after to ({format_time(end)})")
    return start, end


def parse_choice(name: str, choices: tuple[str, ...]) -> str | None:
    if (value := request.args.get(name) or None) not in (None, *choices):
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def parse_boolean(name: str, default: bool) -> bool:
    value = parse_choice(name, ("true", "false"))
    return default if value is None else value == "true"


def parse_page(size_name: str, default_size: int, max_size: int) -> slice:
    """Return the slice given by `offset` and by the parameter `size_name`."""
    offset = parse_integer_parameter("offset", 0, 0, MAX_LIST_LENGTH)
    return slice(offset, offset + parse_integer_parameter(size_name, default_size, 0, max_size))


def parse_search_filter() -> SearchFilter:
    arguments = request.args
    for name in ("channel", "text"):
        if len(arguments.get(name, "")) > _MAX_SEARCH_LENGTH:
            raise InputError(f"{name} must be at most {_MAX_SEARCH_LENGTH:,} characters")
    severities = ",".join(arguments.getlist("severity")).upper().replace(",", " ").split()
    if unknown := set(severities).difference(SEVERITIES):
        raise InputError(f"severity must be one of {', '.join(SEVERITIES)}, not {min(unknown)!r}")
    start, end = (
        None if time is None else get_time_key(format_time(time)) for time in parse_time_range()
    )
    return SearchFilter(
        source=arguments.get("source") or None,
        subsystem=arguments.get("subsystem") or None,
        channel=arguments.get("channel") or None,
        severities=frozenset(severities),
        start=start,
        end=end,
        words=tuple(arguments.get("text", "").casefold().split()),
        incident=arguments.get("incident") or None,
        status=parse_choice("status", EPISODE_STATUSES),
    )
