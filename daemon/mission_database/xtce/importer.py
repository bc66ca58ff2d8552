"""Assembles channel settings and packet definitions from one or more XTCE documents."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import product
from typing import Any

from midwatch.daemon.mission_database.model import (
    MAX_MONITORED_ARRAY_LENGTH,
    AggregateType,
    ArrayType,
    PacketDefinitions,
    Parameter,
    ParameterType,
    Reference,
    ScalarType,
)
from midwatch.daemon.mission_database.omissions import OmissionLog
from midwatch.daemon.mission_database.xtce.alarms import AlarmReader
from midwatch.daemon.mission_database.xtce.calibrators import read_expression
from midwatch.daemon.mission_database.xtce.containers import read_containers
from midwatch.daemon.mission_database.xtce.references import (
    ReferenceReader,
    find_code,
    parse_operand,
    resolve_name,
)
from midwatch.daemon.mission_database.xtce.types import TypeReader
from midwatch.daemon.mission_database.xtce.xml_tree import Element, UnsupportedError
from midwatch.engine.errors import InputError
from midwatch.engine.settings.channel_schema import ChannelSettings
from midwatch.engine.settings.expressions import parse_expression

MAX_CHANNELS = 200_000  # Counting each member and element.
_MAX_DESCRIPTION_LENGTH = 200
_CONTEXT_LIST_TAGS = ("ContextAlarmList", "BinaryContextAlarmList")
_OMISSION_NOTES = {
    "ValidRange": "not applied; alarm limits are checked on every value",
    "CommandMetaData": "commands are not imported",
    "CustomAlgorithm": "custom algorithms are not run",
    "include": "XInclude is not followed; list each file under database.xtce",
}


class XtceImporter:
    """The constructor does the work. The results are `channels`, `scalars` and `packets`."""

    def __init__(self, roots: Sequence[Element], omissions: OmissionLog) -> None:
        self._omissions = omissions
        self.channels: dict[str, ChannelSettings] = {}  # Under every name of each channel.
        systems = [system for root in roots for system in _iterate_systems(root)]
        self._sections = [
            section for system in systems for section in system.find_all("TelemetryMetaData")
        ]
        # The only root system is the spacecraft, not one of its subsystems.
        self._spacecraft_system = roots[0].system if len(roots) == 1 else None
        self._types = TypeReader(self._index_elements("ParameterTypeSet", "*"))
        self._elements = self._index_elements("ParameterSet", "Parameter")
        self._parameters = self._read_parameters()
        self.scalars: dict[str, Reference] = {}
        self._references = ReferenceReader(self.scalars, self._types.member_names)
        self._add_scalars()
        self._types.read_encodings(self._references, self._report_decoding_error)
        containers = read_containers(
            self._index_elements("ContainerSet", "SequenceContainer"),
            self._parameters,
            self._references,
            self._report_decoding_error,
        )
        input_paths = set(self._references.input_paths)
        self.packets = PacketDefinitions(
            containers,
            input_paths,
            {
                path: value
                for path in input_paths
                if (value := self._read_initial_value(self.scalars[path])) is not None
            },
        )
        self._add_channels()
        self._add_derived_channels()
        for element in self._types.list_unused_elements():
            element.mark_subtree_read()
            self._report_omission(element, "a type that no imported parameter has")
        for root in roots:
            self._report_unread_children(root)

    def _index_elements(self, *path: str) -> dict[str, Element]:
        elements: dict[str, Element] = {}
        for section in self._sections:
            for element in section.find_all(*path):
                if not (name := element.attributes.get("name", "").strip()):
                    element.is_read = False
                elif (
                    first := elements.setdefault(f"{element.system}/{name}", element)
                ) is not element:
                    raise InputError(
                        f"{element.file}, line {element.line}: {name[:200]!r} is already defined "
                        f"in {first.file}, line {first.line}"
                    )
        return elements

    def _read_parameters(self) -> dict[str, Parameter]:
        parameters = {}
        for path, element in self._elements.items():
            try:
                parameters[path] = Parameter(
                    path, self._types.read_type(element, "parameterTypeRef")
                )
            except UnsupportedError as error:
                element.mark_subtree_read()
                reason = f"{error.reason}; the parameter and any limits are not imported"
                self._report_omission(error.element, reason, element.get_text("name"), True)
        suffix_counts = Counter(
            suffix for path in self._elements for suffix in _list_suffixes(path)
        )
        for path, parameter in parameters.items():
            suffixes = _list_suffixes(path)
            parameter.name = next((name for name in suffixes if suffix_counts[name] == 1), path[1:])
        return parameters

    def _add_scalars(self) -> None:
        for parameter in self._parameters.values():
            for suffix, scalar in self._iterate_scalars(parameter, parameter.type, ""):
                self.scalars[parameter.path + suffix] = Reference(parameter, suffix, scalar)
                if len(self.scalars) > MAX_CHANNELS:
                    element = self._elements[parameter.path]
                    raise InputError(
                        f"{element.file}, line {element.line}: more than {MAX_CHANNELS:,} "
                        "parameters, counting members and elements"
                    )

    def _iterate_scalars(
        self, parameter: Parameter, parameter_type: ParameterType, suffix: str
    ) -> Iterator[tuple[str, ScalarType]]:
        if isinstance(parameter_type, ScalarType):
            yield suffix, parameter_type
        elif isinstance(parameter_type, AggregateType):
            for name, member in parameter_type.members.items():
                yield from self._iterate_scalars(parameter, member, f"{suffix}/{name}")
        else:
            for indices in product(*self._list_index_ranges(parameter, parameter_type)):
                subscript = "".join(f"[{index}]" for index in indices)
                yield from self._iterate_scalars(
                    parameter, parameter_type.element, suffix + subscript
                )

    def _list_index_ranges(self, parameter: Parameter, array: ArrayType) -> list[range]:
        """Return the indices that get settings. A variable length is only known in a packet."""
        element = self._types.get_lineage(array)[0]
        has_alarms = self._has_alarms(array)
        ranges = [
            _read_fixed_range(dimension)
            for dimension in element.find_all("DimensionList", "Dimension")
        ]
        if ranges and None not in ranges:
            fixed_ranges = [indices for indices in ranges if indices is not None]
            if has_alarms or math.prod(map(len, fixed_ranges)) <= MAX_MONITORED_ARRAY_LENGTH:
                return fixed_ranges
            reason = f"an array of over {MAX_MONITORED_ARRAY_LENGTH} elements is not monitored"
            self._report_omission(element, reason, parameter.name)
        if not has_alarms:
            return [range(0)]
        declared_count = element.attributes.get("numberOfDimensions", "1")
        dimension_count = len(ranges) or {"2": 2, "3": 3}.get(declared_count, 1)
        length = round(MAX_MONITORED_ARRAY_LENGTH ** (1 / dimension_count))
        reason = f"the type has no fixed length, so its alarms apply only to indices below {length}"
        self._report_omission(element, reason, parameter.name, True)
        return [range(length)] * dimension_count

    def _has_alarms(self, parameter_type: ParameterType) -> bool:
        if isinstance(parameter_type, ArrayType):
            return self._has_alarms(parameter_type.element)
        if isinstance(parameter_type, AggregateType):
            return any(map(self._has_alarms, set(parameter_type.members.values())))
        lineage = self._types.get_lineage(parameter_type)
        return any("Alarm" in child.tag for element in lineage for child in element.children)

    def _read_initial_value(self, scalar: Reference) -> Any:
        elements = [self._elements[scalar.parameter.path]] if not scalar.suffix else []
        for element in elements + self._types.get_lineage(scalar.type):
            if (text := element.attributes.get("initialValue")) and not scalar.type.calibrator:
                value = parse_operand(text, scalar.type, is_calibrated=True)
                if isinstance(value, int) and not -(2**63) <= value < 2**64:
                    return None  # No field has it, and a snapshot could not store it.
                return None if value is None else find_code(scalar.type, value)
        return None

    def _add_channels(self) -> None:
        for scalar in self.scalars.values():
            element, types = self._elements[scalar.parameter.path], self._types
            names = scalar.list_names()
            properties = element.find_child("ParameterProperties")
            keys = self._read_attributes(scalar, element, properties)

            def report_error(error: UnsupportedError, name: str = names[0]) -> None:
                error.element.mark_subtree_read()
                self._report_omission(error.element, error.reason, name, True)

            alarms = AlarmReader(scalar, self._references, report_error).read_alarms(
                types.find_child(scalar.type, "DefaultAlarm"),
                types.find_child(scalar.type, *_CONTEXT_LIST_TAGS),
                properties and properties.find_child("ValidityCondition"),
            )
            for index, name in enumerate(names):
                if index == 0 or alarms.contexts:
                    entry = ChannelSettings.model_validate(keys | alarms.build_keys(index))
                self.channels[name] = entry

    def _read_attributes(
        self, scalar: Reference, element: Element, properties: Element | None
    ) -> dict[str, Any]:
        subsystem = element.system.rpartition("/")[2]
        system_name = properties and properties.find_child("SystemName")
        if element.system == self._spacecraft_system:
            subsystem = system_name.get_text() if system_name else ""
        descriptions = []
        for described in (element, self._types.get_lineage(scalar.type)[0]):
            long_description = described.find_child("LongDescription")
            descriptions.append(described.attributes.get("shortDescription"))
            descriptions.append(long_description.text if long_description else None)
        description = " ".join(next(filter(None, descriptions), "").split())
        keys = {
            "unit": scalar.type.unit,
            "subsystem": subsystem,
            "description": description[:_MAX_DESCRIPTION_LENGTH],
            "kind": "state" if scalar.type.is_categorical else None,
            "enumeration": scalar.type.labels,
        }
        return {key: value for key, value in keys.items() if value}

    def _add_derived_channels(self) -> None:
        graph: dict[str, tuple[str, ...]] = {}
        for section in self._sections:
            for algorithm in section.find_all("AlgorithmSet", "MathAlgorithm"):
                try:
                    operation = algorithm.require_child("MathOperation")
                    output = resolve_name(self.scalars, operation, "outputParameterRef")
                    name = output.list_names()[0]
                    expression = read_expression(operation, self._references)
                    inputs = parse_expression(expression).inputs
                    TopologicalSorter(graph | {name: inputs}).prepare()
                except UnsupportedError as error:
                    self._report_omission(error.element, error.reason)
                except CycleError:
                    self._report_omission(algorithm, "MathAlgorithm: depends on its own output")
                except ValueError as error:
                    self._report_omission(algorithm, f"MathAlgorithm: {error}")
                else:
                    graph[name] = inputs
                    update = {"derived": expression}
                    self.channels[name] = self.channels[name].model_copy(update=update)
                algorithm.mark_subtree_read()

    def _report_decoding_error(self, error: UnsupportedError, consequence: str) -> None:
        error.element.mark_subtree_read()
        self._report_omission(error.element, f"{error.reason}; {consequence}")

    def _report_omission(
        self, element: Element, reason: str, channel: str = "", affects_limits: bool = False
    ) -> None:
        self._omissions.add_omission(
            element.file, element.line, reason, channel, affects_limits=affects_limits
        )

    def _report_unread_children(self, parent: Element) -> None:
        for element in parent.children:
            if element.is_read:
                if element.children:
                    self._report_unread_children(element)
            elif element.children or element.attributes or element.text:
                affects_limits = element.tag != "CommandMetaData" and any(
                    "Alarm" in part.tag or part.tag == "include"
                    for part in element.iterate_subtree()
                )
                note = _OMISSION_NOTES.get(element.tag, "not used")
                self._report_omission(element, f"{element.tag}: {note}", "", affects_limits)


def _iterate_systems(system: Element) -> Iterator[Element]:
    yield system
    for child in system.find_all("SpaceSystem"):
        yield from _iterate_systems(child)


def _list_suffixes(path: str) -> list[str]:
    """Return `c`, `b/c` and `a/b/c` for `/a/b/c`."""
    parts = path.split("/")
    return ["/".join(parts[index:]) for index in range(len(parts) - 1, 0, -1)]


def _read_fixed_range(dimension: Element) -> range | None:
    try:
        first, last = (
            dimension.require_child(tag).require_child("FixedValue").get_integer()
            for tag in ("StartingIndex", "EndingIndex")
        )
    except UnsupportedError:
        return None
    return range(first, min(last, first + MAX_CHANNELS) + 1)
