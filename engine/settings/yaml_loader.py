"""Reads settings from YAML, with errors that name the key and the line.

YAML infers scalar types: `OFF` becomes false, `12:30` becomes 750, `007` becomes 7 and `1e3` stays
text. This module therefore reads the parser's events directly and keeps every scalar as a string;
the type of the receiving setting determines the conversion.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from midwatch.detectors.registry import DETECTORS, get_detector
from midwatch.engine.errors import InputError

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 20
MAX_VALUES = 500_000  # An alias counts as a copy of its anchor's values.
_MAX_PROBLEMS = 20
_NULLS = ("~", "null", "Null", "NULL")
_MERGE_KEY = "<<"
# Characters that word processors and web pages substitute for spaces and quotes.
_TYPOGRAPHIC_CHARACTER = re.compile("[\u00a0\u200b\u202f\ufeff]|(?<!\\S)[\u2018\u201c\u201e]")
# A webhook's URL often has a secret in its path or query. Group 1 is the host and port.
_URL = re.compile(r"://(?:[^/\s]*@)?([^/?#\s']*)[^\s']*")

Location = tuple[str | int, ...]


@dataclass(frozen=True)
class _Node:
    value: str | list[_Node] | dict[str, _Node] | None
    line: int
    size: int = 1
    depth: int = 0

    def to_builtins(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.to_builtins() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.to_builtins() for node in self.value]
        return self.value

    def find_line(self, location: Location) -> int:
        """Return the line of the value at `location`, or of its nearest enclosing section."""
        try:
            child: _Node = self.value[location[0]]  # type: ignore[index, assignment]
            return child.find_line(location[1:])
        except LookupError, TypeError, AttributeError:
            return self.line


class _Composer:
    def __init__(self, content: bytes, origin: str) -> None:
        self._events: Iterator[Any] = map(
            self._check_characters, yaml.parse(content, yaml.CSafeLoader)
        )
        self._origin = origin
        self._anchors: dict[str, _Node] = {}

    def compose_document(self) -> _Node:
        root = _Node({}, 1)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._compose_node(event, 0)
                if node.value and root.value:
                    raise self._make_error(
                        node.line, "a second YAML document starts; remove the ---"
                    )
                root = node if node.value else root
        return root

    def _check_characters(self, event: Any) -> Any:
        """Reject invisible spaces and typographic quotes, with which a name would match nothing."""
        is_plain = isinstance(event, yaml.ScalarEvent) and not event.style
        if is_plain and (problem := _describe_typographic_character(event.value)):
            raise self._make_error(event.start_mark.line + 1, problem)
        return event

    def _make_error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self._origin}, line {line}: {problem}")

    def _compose_node(self, event: Any, depth: int) -> _Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                problem = f"*{event.anchor} has no anchor before it; put a pattern in quotes"
                raise self._make_error(line, problem)
            node = self._anchors[event.anchor]
        elif event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._make_error(
                line, f"the tag {event.tag} has no meaning here; put text in quotes"
            )
        elif isinstance(event, yaml.ScalarEvent):
            # A key without a value is an empty section, which is an error for any other type.
            is_plain = not event.style and event.tag is None
            blank, null = is_plain and not event.value, is_plain and event.value in _NULLS
            node = _Node({} if blank else None if null else event.value, line)
        elif depth >= MAX_DEPTH:
            raise self._make_error(line, f"nested more than {MAX_DEPTH} deep")
        else:
            node = self._compose_collection(
                isinstance(event, yaml.MappingStartEvent), line, depth + 1
            )
        if depth + node.depth > MAX_DEPTH:
            raise self._make_error(line, f"nested more than {MAX_DEPTH} deep")
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _compose_collection(self, is_mapping: bool, line: int, depth: int) -> _Node:
        items: list[_Node] = []
        entries: dict[str, _Node] = {}
        size = 1
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            event_line = event.start_mark.line + 1
            if not is_mapping:
                item = self._compose_node(event, depth)
            elif not isinstance(event, yaml.ScalarEvent):
                raise self._make_error(event_line, "text that starts with [, { or * needs quotes")
            elif event.value in entries:
                first_line = entries[event.value].line
                raise self._make_error(
                    event_line, f"{event.value!r} is already set on line {first_line}"
                )
            else:
                item = self._compose_node(next(self._events), depth)
                entries[event.value] = _Node(item.value, event_line, item.size, item.depth)
            items.append(item)
            size += item.size
            if size > MAX_VALUES:
                raise self._make_error(
                    event_line, f"more than {MAX_VALUES:,} values, counting aliases"
                )
        collection_depth = 1 + max((item.depth for item in items), default=0)
        return _Node(
            self._apply_merge_key(entries) if is_mapping else items, line, size, collection_depth
        )

    def _apply_merge_key(self, entries: dict[str, _Node]) -> dict[str, _Node]:
        if (merge := entries.pop(_MERGE_KEY, None)) is None:
            return entries
        for part in merge.value if isinstance(merge.value, list) else [merge]:
            if not isinstance(part.value, dict):
                raise self._make_error(
                    merge.line, f"{_MERGE_KEY} takes a section, or a list of sections"
                )
            entries = part.value | entries
        return entries


def parse_settings[Model: BaseModel](
    model: type[Model], content: bytes, origin: str, context: object = None
) -> Model:
    """Validate `content`. `origin` names the file in errors; `context` is passed to validators."""
    try:
        return _parse_content(model, content, origin, context)
    except InputError as error:  # After a reload, it is logged and published in the heartbeat.
        raise InputError(_URL.sub(r"://\1", str(error))) from None


def _parse_content[Model: BaseModel](
    model: type[Model], content: bytes, origin: str, context: object
) -> Model:
    if len(content) > MAX_BYTES:
        raise InputError(f"{origin} is over {MAX_BYTES >> 20} MiB, too large for a settings file")
    try:
        root = _Composer(content, origin).compose_document()
    except yaml.MarkedYAMLError as error:
        raise InputError(_describe_syntax_error(error, content, origin)) from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise InputError(f"{origin}, line {line}: {error.reason}; save it as UTF-8 text") from None
    try:
        return model.model_validate(root.to_builtins(), context=context)
    except ValidationError as error:
        problems = sorted(
            (root.find_line(details["loc"]), _describe_validation_error(model, details))
            for details in error.errors()[:1000]
        )
        lines = [f"{origin}, line {line}: {problem}" for line, problem in problems[:_MAX_PROBLEMS]]
        if (omitted_count := error.error_count() - len(lines)) > 0:
            lines.append(f"and {omitted_count} more")
        raise InputError("\n".join(lines)) from None


def _describe_typographic_character(text: str) -> str | None:
    match = _TYPOGRAPHIC_CHARACTER.search(text)
    return match and f"{unicodedata.name(match[0]).lower()} in {text[:60]!r}; type it again"


def _describe_syntax_error(error: yaml.MarkedYAMLError, content: bytes, origin: str) -> str:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    line_text = b"".join(content.splitlines()[line - 1 : line]).lstrip(b" ")
    problem = str(error.problem)
    if error.context_mark and error.context_mark.line + 1 != line:
        problem += f" {error.context} that starts on line {error.context_mark.line + 1}"
    if line_text.startswith(b"\t"):
        problem = "a tab indents this line; YAML takes only spaces"
    elif line_text.startswith(b"```"):
        problem = "remove the Markdown fence around the settings"
    elif "alias" in str(error.context):
        problem = 'a pattern that starts with * needs quotes, as in "*_temp"'
    return f"{origin}, line {line}: {problem}"


def _describe_validation_error(model: type[BaseModel], error: Mapping[str, Any]) -> str:
    location = tuple(part for part in error["loc"] if part != "[key]")
    value, error_type = error["input"], error["type"]
    if error_type == "extra_forbidden":
        problem = _describe_unknown_key(
            _find_section_model(model, location[:-1]), str(location[-1])
        )
    elif error_type == "missing":
        problem = "is required"
    elif value == {} and (
        error_type != "value_error" or _find_section_model(model, location) is None
    ):
        problem = "has no value"
    elif error_type == "value_error":
        problem = error["msg"].removeprefix("Value error, ")
    else:
        problem = error["msg"].removeprefix("Input ").split(", unable to")[0]
        if error_type in ("model_type", "dict_type"):
            problem = "should be a section of `key: value` lines"
        elif error_type == "list_type":
            problem = "should be a list, with a dash before each item"
        if isinstance(value, str):
            problem += f", not {value[:60]!r}"
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)[1:]
    return f"{key if key.isprintable() else repr(key)}: {problem}" if key else problem


def get_section_model(annotation: object) -> type[BaseModel] | None:
    """Return the section model in `annotation`, looking inside lists, mappings and optionals."""
    if get_origin(annotation) is None and isinstance(annotation, type):
        return annotation if issubclass(annotation, BaseModel) else None
    return next(filter(None, map(get_section_model, get_args(annotation))), None)


def _find_section_model(
    model: type[BaseModel] | None, location: Location
) -> type[BaseModel] | None:
    if len(location) == 2 and location[0] == "detectors" and location[1] in DETECTORS:
        return get_detector(str(location[1])).OPTIONS
    if model is None or not location:
        return model
    field = model.model_fields.get(str(location[0]))
    if field is None:
        return None
    has_index = len(location) > 1 and isinstance(location[1], int)
    skipped_parts = 2 if has_index or get_origin(field.annotation) in (list, dict) else 1
    return _find_section_model(get_section_model(field.annotation), location[skipped_parts:])


def _describe_unknown_key(section: type[BaseModel] | None, key: str) -> str:
    fields = section.model_fields if section else {}
    if ":" in key:
        return "unknown key; a colon needs a space after it"
    if key.isdigit():
        return "unknown key; write numbers with a decimal point and no commas"
    for name, field in fields.items():
        if (child := get_section_model(field.annotation)) and key in child.model_fields:
            return f"unknown key here; does it belong under {name}?"
    if nearest := get_close_matches(key.lower(), fields, n=1):
        return f"unknown key; did you mean {nearest[0]}?"
    return f"unknown key; this section takes {', '.join(fields) or 'none'}"
