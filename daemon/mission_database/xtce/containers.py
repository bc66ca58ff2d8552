"""Reads XTCE's containers."""

from collections.abc import Callable, Mapping

from midwatch.daemon.mission_database.model import NEVER, Container, Entry, Parameter
from midwatch.daemon.mission_database.xtce.references import ReferenceReader, resolve_name
from midwatch.daemon.mission_database.xtce.xml_tree import Element, UnsupportedError


def read_containers(
    elements: Mapping[str, Element],
    parameters: Mapping[str, Parameter],
    references: ReferenceReader,
    report_error: Callable[[UnsupportedError, str], None],
) -> list[Container]:
    """Read the SequenceContainers in `elements`. `report_error` also gets the consequence."""
    containers = {
        path: Container(path, element.get_boolean("abstract", False))
        for path, element in elements.items()
    }
    for path, element in elements.items():
        container = containers[path]
        try:
            if base := element.find_child("BaseContainer"):
                container.has_base = True
                resolve_name(containers, base, "containerRef").children.append(container)
                if criteria := base.find_child("RestrictionCriteria"):
                    container.criteria = references.read_criteria(criteria)
            for size in element.find_all("BinaryEncoding", "SizeInBits"):
                container.size = references.read_integer(size)
        except UnsupportedError as error:
            container.criteria = NEVER
            (base or error.element).mark_subtree_read()
            report_error(error, f"{container.name} is not decoded")
        for child in element.find_all("EntryList", "*"):
            try:
                entry = _read_entry(child, containers, parameters, references)
                if isinstance(entry.target, int):
                    report_error(UnsupportedError(child, "is not supported"), "it is skipped")
            except UnsupportedError as error:
                entry = Entry(None)
                child.mark_subtree_read()
                report_error(error, f"{container.name} is decoded only up to there")
            container.entries.append(entry)
    return list(containers.values())


def _read_entry(
    element: Element,
    containers: Mapping[str, Container],
    parameters: Mapping[str, Parameter],
    references: ReferenceReader,
) -> Entry:
    if element.tag in ("ParameterRefEntry", "ArrayParameterRefEntry"):
        entry = Entry(resolve_name(parameters, element, "parameterRef"))
    elif element.tag == "ContainerRefEntry":
        entry = Entry(resolve_name(containers, element, "containerRef"))
    elif "sizeInBits" in element.attributes:
        entry = Entry(element.get_integer("sizeInBits"))
    else:
        raise UnsupportedError(element, "is not supported")
    if not element.children:
        return entry
    entry.dimensions = references.read_dimensions(element)
    if condition := element.find_child("IncludeCondition"):
        entry.condition = references.read_criteria(condition)
    if location := element.find_child("LocationInContainerInBits"):
        entry.anchor = location.get_text("referenceLocation", entry.anchor)
        entry.offset = references.read_integer(location)
        if entry.anchor not in ("previousEntry", "containerStart", "containerEnd"):
            raise UnsupportedError(location, f"{entry.anchor[:40]} is not supported")
    if repeat := element.find_child("RepeatEntry"):
        entry.repeat_count = references.read_integer(repeat.require_child("Count"))
        if gap := repeat.find_child("Offset"):
            entry.repeat_gap = references.read_integer(gap)
    return entry
