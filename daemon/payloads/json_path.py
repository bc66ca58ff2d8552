"""JMESPath expressions, with a fast path for those that are only dotted keys."""

import re
from collections.abc import Callable

lazy import jmespath

from midwatch.daemon.payloads.rejects import PayloadError
from midwatch.daemon.settings.subscriptions import ROOT_PREFIX

_SIMPLE_PATH_PATTERN = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", re.ASCII)


def split_simple_path(path: str) -> list[str] | None:
    """Return the keys of a path such as `header.time`, or None for any other expression."""
    if path in ("@", "$"):
        return []
    return path.split(".") if _SIMPLE_PATH_PATTERN.fullmatch(path) else None


def compile_path(path: str) -> Callable[[object], object]:
    """Return a function that evaluates `path`, which the settings have already validated."""
    path = path.removeprefix(ROOT_PREFIX)
    if (keys := split_simple_path(path)) is None:
        return _compile_expression(path)

    def follow_keys(node: object) -> object:
        for key in keys:
            node = node.get(key) if type(node) is dict else None
        return node

    return follow_keys


def _compile_expression(path: str) -> Callable[[object], object]:
    expression = jmespath.compile(path)

    def evaluate_expression(document: object) -> object:
        try:
            return expression.search(document)
        except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
            detail = f"the path {path!r} cannot be applied to the payload ({type(error).__name__})"
            raise PayloadError("malformed", detail) from None

    return evaluate_expression
