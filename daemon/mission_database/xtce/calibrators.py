"""Compiles XTCE's calibrators to functions, and its math operations to expressions."""

import math
import operator
from bisect import bisect_right
from collections.abc import Callable
from itertools import pairwise

from midwatch.daemon.mission_database.model import OPERATORS, Calibrator, Lookup, Reference
from midwatch.daemon.mission_database.xtce.references import ReferenceReader
from midwatch.daemon.mission_database.xtce.xml_tree import Element, UnsupportedError
from midwatch.engine.settings.expressions import MAX_EXPRESSION_LENGTH

_MAX_OPERATION_STEPS = 200


def _wrap_bitwise(function: Callable[[int, int], int]) -> Callable[[float, float], float]:
    return lambda left, right: function(int(left), int(right))


# By operator: its operand count, its function, and its form in a derived channel if it has one.
_OPERATIONS: dict[str, tuple[int, Callable[..., float], str | None]] = {
    "+": (2, operator.add, "({0} + {1})"),
    "-": (2, operator.sub, "({0} - {1})"),
    "*": (2, operator.mul, "({0} * {1})"),
    "/": (2, operator.truediv, "({0} / {1})"),
    "%": (2, math.fmod, None),
    "div": (2, operator.floordiv, "({0} // {1})"),
    "^": (2, math.pow, "({0} ** {1})"),
    "y^x": (2, lambda exponent, base: math.pow(base, exponent), "({1} ** {0})"),
    "min": (2, min, "min({0}, {1})"),
    "max": (2, max, "max({0}, {1})"),
    "atan2": (2, lambda x, y: math.atan2(y, x), "atan2({1}, {0})"),
    "<<": (2, lambda value, count: math.ldexp(int(value), int(count)), None),
    ">>": (2, _wrap_bitwise(operator.rshift), None),
    "&": (2, _wrap_bitwise(operator.and_), None),
    "|": (2, _wrap_bitwise(operator.or_), None),
    "xor": (2, _wrap_bitwise(operator.xor), None),
    "&&": (2, lambda left, right: bool(left and right), None),
    "||": (2, lambda left, right: bool(left or right), None),
    **{symbol: (2, function, None) for symbol, function in OPERATORS.items()},
    "ln": (1, math.log, "log({0})"),
    "log": (1, math.log10, "log10({0})"),
    "e^x": (1, math.exp, "exp({0})"),
    "1/x": (1, lambda value: 1 / value, "(1 / {0})"),
    "x!": (1, lambda value: math.gamma(value + 1), None),
    "abs": (1, abs, "abs({0})"),
    "int": (1, math.trunc, None),
    **{
        name: (1, getattr(math, name), f"{name}({{0}})")
        for name in ("sin", "cos", "tan", "asin", "acos", "atan")
    },
    **{
        name: (1, getattr(math, name), None)
        for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
    },
}
# By operator: how many items it pops, and which of them it pushes.
_STACK_OPERATIONS = {
    "swap": (2, (1, 0)),
    "drop": (1, ()),
    "dup": (1, (0, 0)),
    "over": (2, (0, 1, 0)),
}

type _Step = float | Reference | str | None  # A constant, an input, an operator or the raw value.


def read_calibrator(encoding: Element, references: ReferenceReader) -> Calibrator | None:
    """Return the calibrator of a data encoding. The first matching context wins."""
    element = encoding.find_child("DefaultCalibrator")
    default = _read_function(element, references) if element else None
    cases = [
        (
            references.read_criteria(case.require_child("ContextMatch")),
            _read_function(case.require_child("Calibrator"), references),
        )
        for case in encoding.find_all("ContextCalibratorList", "ContextCalibrator")
    ]

    def calibrate_in_context(raw: float, lookup: Lookup) -> float:
        calibrator = next(
            (function for test, function in cases if test.is_satisfied(lookup)), default
        )
        return calibrator(raw, lookup) if calibrator else raw

    return calibrate_in_context if cases else default


def _read_function(parent: Element, references: ReferenceReader) -> Calibrator:
    element = parent.require_child(
        "PolynomialCalibrator", "SplineCalibrator", "MathOperationCalibrator"
    )
    if element.tag == "SplineCalibrator":
        return _read_spline(element)
    if element.tag == "MathOperationCalibrator":
        steps = _read_steps(element, references)
        return lambda raw, lookup: _evaluate_steps(steps, raw, lookup)
    terms = [
        (float(term.get_number("coefficient")), float(term.get_number("exponent")))
        for term in element.find_all("Term")
    ]
    if not terms:
        raise UnsupportedError(element, "has no Term")

    if all(exponent in (0, 1) for _, exponent in terms):
        offset, slope = (
            sum(coefficient for coefficient, exponent in terms if exponent == power)
            for power in (0, 1)
        )
        return lambda raw, lookup: offset + slope * raw

    def evaluate_polynomial(raw: float, lookup: Lookup) -> float:
        total = 0.0
        for coefficient, exponent in terms:
            total += coefficient * math.pow(raw, exponent)
        return total

    return evaluate_polynomial


def _read_spline(element: Element) -> Calibrator:
    """As in Yamcs, the end segments always extend, so that a value off the scale still alarms."""
    default_order = element.get_text("order", "1")
    points = sorted(
        (
            (
                point.get_number("raw"),
                point.get_number("calibrated"),
                point.get_integer("order", default_order),
            )
            for point in element.find_all("SplinePoint")
        ),
        key=operator.itemgetter(0),
    )
    if len(points) < 2 or any(not 0 <= order < min(len(points), 4) for _, _, order in points):
        raise UnsupportedError(element, "expected an order from 0 to 3, and more points than that")
    slopes = [
        min(order, 1) * (next_value - value) / (next_raw - raw) if next_raw > raw else 0.0
        for (raw, value, order), (next_raw, next_value, _) in pairwise(points)
    ]
    slopes.append(slopes[-1])
    raw_values = [raw for raw, _, _ in points]

    def interpolate_spline(raw: float, lookup: Lookup) -> float:
        index = max(bisect_right(raw_values, raw) - 1, 0)
        if (order := points[index][2]) < 2 or not raw_values[0] < raw < raw_values[-1]:
            return points[index][1] + slopes[index] * (raw - raw_values[index])
        # The Lagrange polynomial through the points from the segment's start.
        nodes = points[min(index, len(points) - order - 1) :][: order + 1]
        return sum(
            value
            * math.prod((raw - other) / (node - other) for other, _, _ in nodes if other != node)
            for node, value, _ in nodes
        )

    return interpolate_spline


def _read_steps(element: Element, references: ReferenceReader) -> list[_Step]:
    """Read a postfix operation, and verify that it leaves one value on the stack."""
    steps: list[_Step] = []
    for child in element.find_all("*"):
        if child.tag == "ValueOperand":
            steps.append(float(child.get_number()))
        elif child.tag == "ThisParameterOperand":
            steps.append(None)
        elif child.tag == "ParameterInstanceRefOperand":
            steps.append(references.read_reference(child))
        elif child.tag == "Operator":
            if child.get_text() not in _OPERATIONS | _STACK_OPERATIONS:
                raise UnsupportedError(child, f"{child.get_text()[:20]!r} is not supported")
            steps.append(child.get_text())
        else:
            child.mark_subtree_read()
    if len(steps) > _MAX_OPERATION_STEPS:
        raise UnsupportedError(element, f"has more than {_MAX_OPERATION_STEPS} steps")
    try:
        _run_steps(steps, lambda operand: 0, lambda symbol, operands: 0)
    except ValueError:
        raise UnsupportedError(element, "its operands and operators do not balance") from None
    return steps


def _run_steps[Value](
    steps: list[_Step],
    load_operand: Callable[[float | Reference | None], Value],
    apply_operator: Callable[[str, list[Value]], Value],
) -> Value:
    stack: list[Value] = []
    for step in steps:
        if not isinstance(step, str):
            stack.append(load_operand(step))
            continue
        count = (_STACK_OPERATIONS.get(step) or _OPERATIONS[step])[0]
        if len(operands := stack[-count:]) < count:
            raise ValueError(f"{step} needs {count} operands")
        if step in _STACK_OPERATIONS:
            stack[-count:] = [operands[index] for index in _STACK_OPERATIONS[step][1]]
        else:
            stack[-count:] = [apply_operator(step, operands)]
    (result,) = stack
    return result


def _evaluate_steps(steps: list[_Step], raw: float, lookup: Lookup) -> float:
    def load_operand(operand: float | Reference | None) -> float:
        if isinstance(operand, Reference):
            return math.nan if (value := operand.get_value(lookup)) is None else float(value)
        return float(raw) if operand is None else operand

    return _run_steps(
        steps, load_operand, lambda symbol, operands: float(_OPERATIONS[symbol][1](*operands))
    )


def read_expression(element: Element, references: ReferenceReader) -> str:
    """Convert the MathOperation of an algorithm to the expression of a derived channel."""

    def format_operand(operand: float | Reference | None) -> str:
        if isinstance(operand, float):
            return f"({operand!r})"
        if not operand or operand.type.kind != "number" or not operand.is_calibrated:
            raise UnsupportedError(element, "an input is not a calibrated number")
        return f"`{operand.list_names()[0]}`"

    def format_operation(symbol: str, operands: list[str]) -> str:
        if not (template := _OPERATIONS[symbol][2]):
            raise UnsupportedError(element, f"derived channels have no operator {symbol}")
        # `dup` can double the length at each step. A truncated expression is refused as too long.
        return template.format(*operands)[: MAX_EXPRESSION_LENGTH + 1]

    return _run_steps(_read_steps(element, references), format_operand, format_operation)
