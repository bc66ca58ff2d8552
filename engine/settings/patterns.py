"""Name patterns: `fnmatch` globs in which an array index is literal.

`temp[1]` matches only itself, and `wheel[*]` matches every element of the array `wheel`. Any other
bracket expression, such as `[ab]` or `[1-4]`, is a character class.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

_INDEX = re.compile(r"\[(\d+|[\d*?]*[*?][\d*?]*)\]")
_WILDCARD = re.compile(r"[*?]|\[(?!\d+\])")
_LITERAL_PREFIX = re.compile(r"(?:[^*?\[]|\[\d+\])*")
_LITERAL_SUFFIX = re.compile(r"(?:[^*?\]]|\]\d+\[)*")  # Matches the reversed pattern.


def is_pattern(text: str) -> bool:
    """Return True if `text` can match a name other than itself."""
    return _WILDCARD.search(text) is not None


def matches_pattern(name: str, pattern: str) -> bool:
    return name == pattern or (
        is_pattern(pattern) and fnmatchcase(name, _INDEX.sub(r"[[]\1]", pattern))
    )


class PatternIndex:
    """Finds the keys that match a name, without testing every key.

    A pattern is indexed by its literal prefix or its literal suffix, whichever is longer.
    """

    def __init__(self, keys: Iterable[str]) -> None:
        self._positions = {key: position for position, key in enumerate(keys)}
        self._by_prefix: dict[str, list[str]] = defaultdict(list)
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        for key in filter(is_pattern, self._positions):
            prefix = _match_literal(_LITERAL_PREFIX, key)
            suffix = _match_literal(_LITERAL_SUFFIX, key[::-1])[::-1]
            # An unclosed character class could extend into the suffix.
            if len(suffix) > len(prefix) and "[" not in _INDEX.sub("", key):
                self._by_suffix[suffix].append(key)
            else:
                self._by_prefix[prefix].append(key)
        self._prefix_lengths = set(map(len, self._by_prefix))
        self._suffix_lengths = set(map(len, self._by_suffix))

    def find_matches(self, name: str) -> list[str]:
        """Return the patterns that match `name` in their order, then `name` if it is a key."""
        candidates = {
            *(key for size in self._prefix_lengths for key in self._by_prefix.get(name[:size], ())),
            *(
                key
                for size in self._suffix_lengths
                for key in self._by_suffix.get(name[-size:], ())
            ),
        }
        matches = [key for key in candidates if key != name and matches_pattern(name, key)]
        matches.sort(key=self._positions.__getitem__)
        return [*matches, name] if name in self._positions else matches


def _match_literal(expression: re.Pattern[str], text: str) -> str:
    match = expression.match(text)
    return match[0] if match else ""
