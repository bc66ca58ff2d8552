"""Parameters, their types, and the containers that lay them out in packets."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

# Longer arrays are images, spectra or memory dumps, which would exhaust `caps.channels`.
MAX_MONITORED_ARRAY_LENGTH = 256

type RawValue = int | float | str
type Lookup = Callable[[str], RawValue | None]  # The raw value at a path, or None if unknown.
type Calibrator = Callable[[float, Lookup], float]
type IntegerValue = Callable[[Lookup], int | None]  # A size, count or offset. None if unknown.

OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


@dataclass(slots=True)
class Encoding:
    # An XTCE integer or float encoding, `text` or `binary`. `unsupported` only occupies its bits.
    kind: str
    size: int | IntegerValue | None  # In bits. None if the text itself determines it.
    is_little_endian: bool = False
    byte_order: tuple[int, ...] = ()  # Any other order: each byte's significance, as transmitted.
    reverses_bits: bool = False
    charset: str = "utf-8"
    terminator: bytes = b""
    size_tag_bits: int = 0  # Text starts with an integer of this size: its length in bytes.


class StateRange(NamedTuple):
    first: int
    last: int
    label: str


@dataclass(slots=True, eq=False)
class ScalarType:
    kind: Literal["number", "time", "enumeration", "boolean", "text", "binary"]
    unit: str = ""
    encoding: Encoding | None = None
    calibrator: Calibrator | None = None
    labels: dict[int, str] = field(default_factory=dict)
    label_ranges: tuple[StateRange, ...] = ()  # Those that are too wide for `labels`.

    @property
    def is_categorical(self) -> bool:
        return self.kind in ("enumeration", "boolean", "text")

    def convert_raw(self, raw: RawValue, lookup: Lookup) -> RawValue:
        """Return the engineering value: a number, or text for a categorical type."""
        if self.kind in ("text", "binary"):
            return str(raw) if self.kind == "text" else raw
        if isinstance(raw, str):
            try:
                raw = float(raw)
            except ValueError:
                return raw  # A label, or text such as OVERRANGE.
        if self.calibrator:
            try:
                raw = self.calibrator(raw, lookup)
            except ArithmeticError, ValueError:
                raw = math.nan
        if self.kind == "boolean":
            return self.labels[raw != 0]
        return self.find_label(raw) if self.kind == "enumeration" else raw

    def find_label(self, code: Any) -> str:
        return self.labels.get(code) or next(
            (label for first, last, label in self.label_ranges if first <= code <= last),
            str(code).removesuffix(".0"),
        )


class Dimension(NamedTuple):
    first: int | IntegerValue
    last: int | IntegerValue


@dataclass(slots=True, eq=False)
class ArrayType:
    element: ParameterType
    dimensions: list[Dimension]  # Empty if each container entry gives them.


@dataclass(slots=True, eq=False)
class AggregateType:
    members: dict[str, ParameterType]


type ParameterType = ScalarType | ArrayType | AggregateType


@dataclass(slots=True, eq=False)
class Parameter:
    path: str  # Such as `/Sat/EPS/volts`.
    type: ParameterType
    name: str = ""  # The shortest unique suffix of `path`.


@dataclass(slots=True, frozen=True)
class Reference:
    """A scalar value: a parameter, or one of its members or elements."""

    parameter: Parameter
    suffix: str  # Such as `/x` or `[2]`.
    type: ScalarType
    is_calibrated: bool = True

    @property
    def path(self) -> str:
        return self.parameter.path + self.suffix

    def list_names(self) -> list[str]:
        """Return the channel names under which the value may arrive, the short one first."""
        return [self.parameter.name + self.suffix, self.path[1:], self.path]

    def get_value(self, lookup: Lookup) -> RawValue | None:
        path = self.path
        if (raw := lookup(path)) is None or not self.is_calibrated:
            return raw
        # The value is hidden from its own calibrator, which would otherwise recurse forever.
        return self.type.convert_raw(raw, lambda other: None if other == path else lookup(other))


@dataclass(slots=True, frozen=True)
class Comparison:
    left: Reference
    operator: str
    right: Reference | RawValue

    def is_satisfied(self, lookup: Lookup) -> bool:
        """Return False if either side is unknown."""
        left = self.left.get_value(lookup)
        right = self.right.get_value(lookup) if isinstance(self.right, Reference) else self.right
        if left is None or right is None:
            return False
        if isinstance(left, str) != isinstance(right, str):
            return self.operator == "!="
        return OPERATORS[self.operator](left, right)

    def list_comparisons(self) -> list[Comparison]:
        return [self]


@dataclass(slots=True, frozen=True)
class Junction:
    is_conjunction: bool
    terms: tuple[Condition, ...]

    def is_satisfied(self, lookup: Lookup) -> bool:
        return (all if self.is_conjunction else any)(
            term.is_satisfied(lookup) for term in self.terms
        )

    def list_comparisons(self) -> list[Comparison]:
        return [comparison for term in self.terms for comparison in term.list_comparisons()]


type Condition = Comparison | Junction
ALWAYS, NEVER = Junction(True, ()), Junction(False, ())


@dataclass(slots=True)
class Entry:
    # Or a number of bits to skip, or None for an entry at which decoding has to stop.
    target: Parameter | Container | int | None
    condition: Condition = ALWAYS
    anchor: str = "previousEntry"  # XTCE's `referenceLocation`.
    offset: int | IntegerValue = 0
    repeat_count: int | IntegerValue = 1
    repeat_gap: int | IntegerValue = 0
    dimensions: list[Dimension] | None = None


@dataclass(slots=True, eq=False)
class Container:
    path: str
    is_abstract: bool
    entries: list[Entry] = field(default_factory=list)
    size: int | IntegerValue | None = None
    has_base: bool = False
    criteria: Condition = ALWAYS  # When the container extends its base.
    children: list[Container] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


@dataclass
class PacketDefinitions:
    containers: list[Container] = field(default_factory=list)
    # The paths on which layouts and calibrators depend, and the initial values of those.
    input_paths: set[str] = field(default_factory=set)
    initial_values: dict[str, RawValue] = field(default_factory=dict)
