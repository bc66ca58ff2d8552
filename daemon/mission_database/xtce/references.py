"""Resolves XTCE's name references, and reads the conditions and values that contain them."""

import math
import posixpath
from collections.abc import Mapping
from dataclasses import replace

from midwatch.daemon.mission_database.model import (
    OPERATORS,
    Comparison,
    Condition,
    Dimension,
    IntegerValue,
    Junction,
    Lookup,
    RawValue,
    Reference,
    ScalarType,
)
from midwatch.daemon.mission_database.xtce.xml_tree import Element, UnsupportedError, parse_number

_JUNCTIONS = ("ComparisonList", "BooleanExpression", "ANDedConditions", "ORedConditions")
_CONDITIONS = ("Comparison", "Condition", *_JUNCTIONS)


def resolve_name[Item](items: Mapping[str, Item], element: Element, attribute: str) -> Item:
    """Look up a reference. As in Yamcs, a relative one is also tried in each enclosing system."""
    name, system = element.get_text(attribute), element.system
    if (item := items.get(f"{system}/{name}")) is not None:
        return item
    directory, separator, last = name.rpartition("/")
    while True:
        for candidate in (name, directory + separator + last.replace(".", "/")):
            path = posixpath.normpath(posixpath.join(system or "/", candidate))
            if (item := items.get(path)) is not None:
                return item
        if not system:
            raise UnsupportedError(element, f"{attribute} {name[:200]!r} is not defined")
        system = system.rpartition("/")[0]


def parse_operand(text: str, scalar: ScalarType, is_calibrated: bool) -> RawValue | None:
    """Return the label or number that `text` denotes for a value of type `scalar`, or None."""
    if scalar.kind == "text":
        return text
    if scalar.kind == "binary" and is_calibrated:
        return parse_number(f"0x{text.removeprefix('0x')}")
    labels = [*scalar.labels.values(), *(states.label for states in scalar.label_ranges)]
    number = parse_number({"true": "1", "false": "0"}.get(text.lower(), text))
    if text in labels and (is_calibrated or number is None):
        return text
    if number is None:
        return next((label for label in labels if label.casefold() == text.casefold()), None)
    return scalar.labels[number != 0] if scalar.kind == "boolean" and is_calibrated else number


def find_code(scalar: ScalarType, operand: RawValue) -> RawValue:
    """Return the code of a label, or any other `operand` unchanged."""
    return next((code for code, label in scalar.labels.items() if label == operand), operand)


class ReferenceReader:
    def __init__(self, scalars: Mapping[str, Reference], member_names: set[str]) -> None:
        self._scalars, self._member_names = scalars, member_names
        self.input_paths: set[str] = set()  # Every path that was referred to.

    def read_reference(self, element: Element) -> Reference:
        reference = resolve_name(self._scalars, element, "parameterRef")
        if element.get_integer("instance", "0"):
            raise UnsupportedError(element, "only instance 0, the latest value, is supported")
        self.input_paths.add(reference.path)
        if element.get_boolean("useCalibratedValue", True):
            return reference
        return replace(reference, is_calibrated=False)

    def read_criteria(self, parent: Element) -> Condition:
        """Read the children of a MatchCriteriaType. None at all is always true."""
        terms = []
        for child in parent.find_all("*"):
            if child.tag not in _CONDITIONS:
                raise UnsupportedError(child, "is not supported as a condition")
            is_junction = child.tag in _JUNCTIONS
            terms.append((self.read_criteria if is_junction else self._read_comparison)(child))
        return Junction(parent.tag != "ORedConditions", tuple(terms))

    def _read_comparison(self, element: Element) -> Comparison:
        if element.tag == "Comparison":
            references = [self.read_reference(element)]
            operator, text = element.get_text("comparisonOperator", "=="), element.get_text("value")
        else:
            references = list(map(self.read_reference, element.find_all("ParameterInstanceRef")))
            operator = element.require_child("ComparisonOperator").get_text()
            text = element.require_child("Value").get_text() if len(references) == 1 else ""
        if operator not in OPERATORS or not references:
            raise UnsupportedError(element, f"expected a parameter and {' '.join(OPERATORS)}")
        left = references[0]
        if len(references) > 1:
            return Comparison(left, operator, references[1])
        if (operand := parse_operand(text, left.type, left.is_calibrated)) is None:
            raise UnsupportedError(element, f"{text[:40]!r} is not a value of {left.path}")
        is_label_test = isinstance(operand, str) and operator in ("==", "!=")
        if left.type.kind in ("enumeration", "boolean"):
            left = replace(left, is_calibrated=is_label_test)
            operand = operand if is_label_test else find_code(left.type, operand)
        return Comparison(left, operator, operand)

    def read_integer(self, parent: Element) -> int | IntegerValue:
        """Read an IntegerValueType."""
        if not parent.children:
            return parent.get_integer()
        element = parent.require_child("FixedValue", "DynamicValue", "DiscreteLookupList")
        if element.tag == "FixedValue":
            return element.get_integer()
        if element.tag == "DynamicValue":
            return self._read_dynamic_value(element)
        cases = [
            (self.read_criteria(case), case.get_integer("value"))
            for case in element.find_all("DiscreteLookup")
        ]
        return lambda lookup: next(
            (value for test, value in cases if test.is_satisfied(lookup)), None
        )

    def _read_dynamic_value(self, element: Element) -> IntegerValue:
        instance, adjustment = (
            element.require_child("ParameterInstanceRef"),
            element.find_child("LinearAdjustment"),
        )
        slope = adjustment.get_number("slope", "1") if adjustment else 1
        intercept = adjustment.get_number("intercept", "0") if adjustment else 0
        name, reference = instance.get_text("parameterRef"), None
        try:
            reference = self.read_reference(instance)
        except UnsupportedError:
            # Yamcs lets a member of an aggregate take its size from an earlier member.
            if name not in self._member_names:
                raise

        def get_integer(lookup: Lookup) -> int | None:
            value = reference.get_value(lookup) if reference else lookup(name)
            if value is None or isinstance(value, str) or not math.isfinite(value * slope):
                return None
            return int(value * slope + intercept)

        return get_integer

    def read_dimensions(self, parent: Element) -> list[Dimension]:
        dimensions = [
            Dimension(
                self.read_integer(dimension.require_child("StartingIndex")),
                self.read_integer(dimension.require_child("EndingIndex")),
            )
            for dimension in parent.find_all("DimensionList", "Dimension")
        ]
        sizes = map(self.read_integer, parent.find_all("DimensionList", "Size"))
        return dimensions + [Dimension(0, _subtract_one(size)) for size in sizes]


def _subtract_one(size: int | IntegerValue) -> int | IntegerValue:
    if isinstance(size, int):
        return size - 1
    return lambda lookup: None if (count := size(lookup)) is None else count - 1
