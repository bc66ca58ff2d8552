"""The arithmetic expressions of derived channels.

An expression is parsed once, and each channel reference is replaced with a variable. `simpleeval`
then evaluates it on whole arrays, with only the operators and functions listed here.
"""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

lazy import numpy as np
lazy from simpleeval import SimpleEval

MAX_EXPRESSION_LENGTH = 2000
_MAX_DEPTH = 150  # Keeps parsing and evaluation below Python's recursion limit.
_QUOTED_NAME = re.compile(r"`([^`]+)`")
# The NumPy function for each operator, and for each function with its argument count.
_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "mod",
    ast.Pow: "power",
    ast.USub: "negative",
    ast.UAdd: "positive",
}
_FUNCTIONS: dict[str, tuple[str, int]] = {
    **{
        name: (name, 1)
        for name in ("abs", "sqrt", "exp", "log", "log10", "floor", "ceil", "degrees", "radians")
    },
    **{name: (name, 1) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
    "atan2": ("atan2", 2),
    "hypot": ("hypot", 2),
    "min": ("minimum", 2),
    "max": ("maximum", 2),
}


@dataclass(frozen=True)
class Expression:
    text: str
    inputs: tuple[str, ...]  # Channel names. Input `i` is the variable `v<i>` in `tree`.
    tree: ast.expr

    @property
    def form(self) -> str:
        """Equal for expressions that differ only in the names of their inputs."""
        return ast.dump(self.tree)

    def evaluate_arrays(self, values: Mapping[str, Any]) -> Any:
        """Evaluate element by element. `values` has an array for each name in `inputs`."""
        evaluator = SimpleEval(
            operators={node: getattr(np, name) for node, name in _OPERATORS.items()},
            functions={name: getattr(np, target) for name, (target, _) in _FUNCTIONS.items()},
            names={f"v{index}": values[name] for index, name in enumerate(self.inputs)},
        )
        with np.errstate(all="ignore"):
            return evaluator.eval(self.text, previously_parsed=self.tree)


@lru_cache(maxsize=4096)
def parse_expression(text: str) -> Expression:
    """Raise ValueError, quoting the offending part, unless `text` is arithmetic over channels."""
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise ValueError(f"the expression is longer than {MAX_EXPRESSION_LENGTH} characters")
    source = " ".join(_QUOTED_NAME.sub(lambda match: repr(match[1]), text).splitlines()).strip()
    try:
        tree = ast.parse(source, mode="eval").body
    except SyntaxError, ValueError, RecursionError, MemoryError:
        raise ValueError(
            f"{text[:60]!r} is not an arithmetic expression; "
            "put a channel name with spaces or punctuation in backticks"
        ) from None
    inputs: dict[str, int] = {}
    tree = _convert_node(tree, source, inputs, 0)
    if not inputs:
        raise ValueError(f"{text[:60]!r} names no channel")
    return Expression(text, tuple(inputs), tree)


def _convert_node(node: ast.expr, source: str, inputs: dict[str, int], depth: int) -> ast.expr:
    """Return a validated copy of `node`, and add the channels that it names to `inputs`."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"the expression has more than {_MAX_DEPTH} nested operations")

    def convert_child(child: ast.expr) -> ast.expr:
        return _convert_node(child, source, inputs, depth + 1)

    if _is_channel_reference(node):
        # The source text, because the parser applies Unicode normalization to identifiers.
        name = (
            node.value if isinstance(node, ast.Constant) else ast.get_source_segment(source, node)
        )
        return ast.Name(f"v{inputs.setdefault(str(name), len(inputs))}")
    match node:
        case ast.Constant(int() | float() as number):
            # A float, so that a power overflows to infinity instead of growing without bound.
            return ast.Constant(float(str(number + 0)))
        case ast.UnaryOp(operator, operand) if type(operator) in _OPERATORS:
            return ast.UnaryOp(operator, convert_child(operand))
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            return ast.BinOp(convert_child(left), operator, convert_child(right))
        case ast.Call(ast.Name(function), arguments, []) if function in _FUNCTIONS:
            if len(arguments) != (count := _FUNCTIONS[function][1]):
                raise ValueError(f"{function} takes {count} argument(s), not {len(arguments)}")
            return ast.Call(ast.Name(function), list(map(convert_child, arguments)), [])
    raise ValueError(
        f"{(ast.get_source_segment(source, node) or '')[:60]!r} is not allowed; use numbers, "
        f"channels, + - * / // % ** and the functions {', '.join(_FUNCTIONS)}"
    )


def _is_channel_reference(node: ast.expr) -> bool:
    """Return True for `name`, `a.b`, `name[2]` and a quoted name."""
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str)
    while isinstance(node, ast.Attribute) or (
        isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)
    ):
        node = node.value
    return isinstance(node, ast.Name)
