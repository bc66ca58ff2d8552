"""Topic patterns such as `sat/{source}/tm/{channel}`, and escaping of names in topics."""

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote, unquote

NO_SUBSYSTEM = "none"  # Stands for a null subsystem in topics, labels and bridge filters.
_PLACEHOLDER = re.compile(r"\{([^{}/]+)\}")
# Brokers disconnect a client whose topic contains a control character or Unicode non-character.
_NON_CHARACTERS = "".join(chr(plane << 16 | end) for plane in range(17) for end in (0xFFFE, 0xFFFF))
_FORBIDDEN = f"\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef{_NON_CHARACTERS}"
_UNSAFE = re.compile(f"[%/+#${_FORBIDDEN}]")


def find_placeholders(template: str) -> list[str]:
    return _PLACEHOLDER.findall(template)


def fill_template(template: str, values: Mapping[str, str]) -> str:
    """Substitute `values` for the placeholders. Raises KeyError if one has no value."""
    return _PLACEHOLDER.sub(lambda match: values[match[1]], template)


def escape_level(name: str, forbidden_characters: str = "") -> str:
    """Encode `name` as one topic level. The mapping is injective.

    `unescape_level` inverts it, unless a broker's ASCII `forbidden_characters` are encoded too.
    """
    level = _UNSAFE.sub(lambda match: quote(match[0], safe="", errors="surrogatepass"), name)
    for character in forbidden_characters:
        level = level.replace(character, f"%{ord(character):02X}")
    return level


def unescape_level(level: str) -> str:
    """Decode `level`. One that `escape_level` cannot produce (`load%`, `a%20b`) is unchanged."""
    if "%" not in level:
        return level
    name = unquote(level)
    return name if escape_level(name) == level else level


def validate_topic(topic: str) -> None:
    if not topic or len(topic) > 1000 or re.search(f"[{_FORBIDDEN}]", topic):
        raise ValueError("a topic has 1 to 1,000 characters, and no control characters")


class TopicMatch(NamedTuple):
    named: dict[str, str]  # The level matched by each placeholder.
    wildcards: list[str]  # The levels matched by + and #, in order.


class TopicPattern:
    """An MQTT filter with named levels. A final `{channel}` matches all remaining levels."""

    def __init__(self, pattern: str) -> None:
        validate_topic(pattern)
        levels = pattern.split("/")
        if levels[0] == "$share":
            raise ValueError("a shared subscription would split a source between instances")
        self.names = find_placeholders(pattern)
        if len(set(self.names)) < len(self.names):
            raise ValueError("a placeholder appears twice")
        filters: list[str] = []
        self._keys: list[str | None] = []  # The name of each wildcard, if it has one.
        expression = ""
        for index, level in enumerate(levels):
            separator, is_last = "/" if index else "", index == len(levels) - 1
            name = level[1:-1] if _PLACEHOLDER.fullmatch(level) else None
            if is_last and level in ("#", "{channel}"):
                filters.append("#")
                self._keys.append(name)
                expression += f"(?:{separator}(.*))?"
            elif name or level == "+":
                filters.append("+")
                self._keys.append(name)
                expression += f"{separator}([^/]*)"
            elif re.search("[+#{}]", level):
                raise ValueError("+, # and {name} each fill a whole level, and # comes last")
            else:
                filters.append(level)
                expression += separator + re.escape(level)
        self.filter = "/".join(filters)
        self._expression = re.compile(expression, re.DOTALL)

    def match_topic(self, topic: str) -> TopicMatch | None:
        """Return the captured levels, or None if `topic` does not match."""
        if not (match := self._expression.fullmatch(topic)):
            return None
        captures = list(zip(self._keys, match.groups(""), strict=True))
        return TopicMatch(
            named={key: text for key, text in captures if key},
            wildcards=[text for key, text in captures if not key],
        )
