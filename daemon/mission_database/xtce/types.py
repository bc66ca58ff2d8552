"""Reads XTCE's parameter types."""

from collections.abc import Callable, Mapping
from typing import Any

from midwatch.daemon.mission_database.model import (
    AggregateType,
    ArrayType,
    ParameterType,
    ScalarType,
    StateRange,
)
from midwatch.daemon.mission_database.xtce.calibrators import read_calibrator
from midwatch.daemon.mission_database.xtce.encodings import (
    ENCODING_TAGS,
    complete_encoding,
    read_size,
)
from midwatch.daemon.mission_database.xtce.references import ReferenceReader, resolve_name
from midwatch.daemon.mission_database.xtce.xml_tree import Element, UnsupportedError

_SCALAR_KINDS: dict[str, Any] = {
    "IntegerParameterType": "number",
    "FloatParameterType": "number",
    "RelativeTimeParameterType": "number",
    "AbsoluteTimeParameterType": "time",
    "EnumeratedParameterType": "enumeration",
    "BooleanParameterType": "boolean",
    "StringParameterType": "text",
    "BinaryParameterType": "binary",
}
_MAX_TYPE_DEPTH = 16  # Of base types, and of aggregates and arrays. This also ends a cycle.
_MAX_LABEL_RANGE_WIDTH = 256  # A label with more codes matches only by name, outside packets.


class TypeReader:
    """Types and parameters refer to each other, so types are read in two passes."""

    def __init__(self, elements: Mapping[str, Element]) -> None:
        self._elements = elements
        self._types: dict[Element, ParameterType] = {}
        self._lineages: dict[ParameterType, list[Element]] = {}  # The element, then its bases.
        self.member_names: set[str] = set()

    def read_type(self, user: Element, attribute: str, depth: int = 0) -> ParameterType:
        """Return the type that `attribute` of `user` refers to, without its encoding."""
        element = resolve_name(self._elements, user, attribute)
        if element not in self._types:
            lineage = [element]
            while "baseType" in lineage[-1].attributes and len(lineage) <= _MAX_TYPE_DEPTH:
                lineage.append(resolve_name(self._elements, lineage[-1], "baseType"))
            if max(depth, len(lineage)) > _MAX_TYPE_DEPTH:
                raise UnsupportedError(element, f"is circular, or over {_MAX_TYPE_DEPTH} deep")
            self._types[element] = self._read_structure(lineage, depth)
            self._lineages[self._types[element]] = lineage
        return self._types[element]

    def find_child(self, parameter_type: ParameterType, *tags: str) -> Element | None:
        return _find_inherited(self._lineages[parameter_type], *tags)

    def get_lineage(self, parameter_type: ParameterType) -> list[Element]:
        return self._lineages[parameter_type]

    def list_unused_elements(self) -> list[Element]:
        used = {element for lineage in self._lineages.values() for element in lineage}
        return [element for element in self._elements.values() if element not in used]

    def _read_structure(self, lineage: list[Element], depth: int) -> ParameterType:
        element = lineage[0]
        if element.tag == "ArrayParameterType":
            return ArrayType(self.read_type(element, "arrayTypeRef", depth + 1), [])
        if element.tag == "AggregateParameterType":
            members = {
                member.get_text("name"): self.read_type(member, "typeRef", depth + 1)
                for member in element.find_all("MemberList", "Member")
            }
            self.member_names.update(members)
            return AggregateType(members)
        if element.tag not in _SCALAR_KINDS:
            raise UnsupportedError(element, "is not a parameter type")
        scalar = ScalarType(_SCALAR_KINDS[element.tag])
        if units := _find_inherited(lineage, "UnitSet"):
            scalar.unit = _format_units(units)
        if scalar.kind == "boolean":
            attributes = {
                key: text for base in lineage[::-1] for key, text in base.attributes.items()
            }
            zero, one = attributes.get("zeroStringValue"), attributes.get("oneStringValue")
            scalar.labels = {0: zero or "False", 1: one or "True"}
        elif scalar.kind == "enumeration" and (
            states := _find_inherited(lineage, "EnumerationList")
        ):
            for state in states.find_all("Enumeration"):
                first, label = state.get_integer("value"), state.get_text("label")
                last = state.get_integer("maxValue", str(first))
                if last - first < _MAX_LABEL_RANGE_WIDTH:
                    scalar.labels |= dict.fromkeys(range(first, last + 1), label)
                else:
                    scalar.label_ranges += (StateRange(first, last, label),)
        return scalar

    def read_encodings(
        self, references: ReferenceReader, report_error: Callable[[UnsupportedError, str], None]
    ) -> None:
        """The second pass. `report_error` also gets the consequence."""
        for parameter_type, lineage in self._lineages.items():
            try:
                if isinstance(parameter_type, ArrayType):
                    parameter_type.dimensions = references.read_dimensions(lineage[0])
                elif isinstance(parameter_type, ScalarType):
                    _read_encoding(parameter_type, lineage, references)
            except UnsupportedError as error:
                if encoding := _find_inherited(lineage, *ENCODING_TAGS, "DimensionList"):
                    encoding.mark_subtree_read()
                name = lineage[0].attributes["name"]
                report_error(error, f"values of type {name} are not decoded from packets")


def _find_inherited(lineage: list[Element], *tags: str) -> Element | None:
    """Return the child from the most derived type that has it. An empty UnitSet inherits."""
    result = None
    for element in lineage:
        if child := element.find_child(*tags):
            if result:
                child.mark_subtree_read()
            elif child.children or child.tag != "UnitSet":
                result = child
    return result


def _format_units(unit_set: Element) -> str:
    parts = []
    for unit in unit_set.find_all("Unit"):
        if unit.attributes.get("form", "calibrated") == "calibrated" and (text := unit.get_text()):
            power = unit.get_text("power", "1").removesuffix(".0")
            factor = unit.get_text("factor", "1").removesuffix(".0")
            text = text if factor == "1" else f"{factor}*{text}"
            parts.append(text if power == "1" else f"{text}^{power}")
    return " ".join(parts)


def _read_encoding(scalar: ScalarType, lineage: list[Element], references: ReferenceReader) -> None:
    element = _find_inherited(lineage, *ENCODING_TAGS, "Encoding")
    scale, offset = 1.0, 0.0
    if element and element.tag == "Encoding":  # Of a time type.
        scalar.unit = element.get_text("units", "seconds")
        scale, offset = element.get_number("scale", "1"), element.get_number("offset", "0")
        element = element.find_child(*ENCODING_TAGS)
    if element is None:
        return
    scalar.encoding = read_size(element, references)
    scalar.calibrator = read_calibrator(element, references)
    if (scale, offset) != (1, 0):
        inner = scalar.calibrator or (lambda raw, lookup: raw)
        scalar.calibrator = lambda raw, lookup: inner(raw, lookup) * scale + offset
    complete_encoding(element, scalar.encoding)
    if scalar.kind == "text" and scalar.encoding.kind == "binary":
        scalar.encoding.kind = "text"
