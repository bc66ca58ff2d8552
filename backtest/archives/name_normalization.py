"""Normalizes names and column headers for comparison."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

BRACKETED = re.compile(r"[(\[]([^()\[\]]*)[)\]]\s*$")


def clean_text(text: str) -> str:
    """Strip whitespace, NUL padding and byte-order marks, join lines, and normalize to NFC."""
    text = text.strip().strip("\0\ufeff").strip()
    if "\n" in text:
        text = " ".join(filter(None, map(str.strip, text.split("\n"))))
    return unicodedata.normalize("NFC", text)


def fold_name(name: str) -> str:
    """Return a key that ignores case, character width and a trailing period."""
    return unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".")


def normalize_header(header: str) -> str:
    """Keep the letters and digits before any brackets: `starttime` for `Start time (UTC)`."""
    return re.sub(r"[\W_]", "", BRACKETED.sub("", fold_name(header)))


def find_similar_names(names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each pair of distinct names that have the same `fold_name` key."""
    seen: dict[str, str] = {}
    for name in names:
        if (first := seen.setdefault(fold_name(name), name)) != name:
            yield first, name
