"""Finds the containers at which the decoding of a space packet starts."""

from collections.abc import Iterator
from itertools import accumulate, islice, takewhile

from midwatch.daemon.mission_database.model import (
    ALWAYS,
    NEVER,
    AggregateType,
    Container,
    Entry,
    PacketDefinitions,
    Parameter,
    ParameterType,
    ScalarType,
)

_MAX_HEADER_FIELDS = 16
_MAX_HEADER_DEPTH = 4
_APID_BOUNDARIES = {5, 16}  # In bits from the start of the packet.
_NO_CONTAINERS = "the database defines no packets: it has no SequenceContainer without a base"


def find_root_containers(packets: PacketDefinitions, name: str | None) -> list[Container]:
    """Return the container `name`, or else infer the roots. Raises ValueError if ambiguous."""
    if name:
        candidates = [
            container
            for container in packets.containers
            if container.path.endswith(f"/{name.removeprefix('/')}")
        ]
    else:
        included = {entry.target for container in packets.containers for entry in container.entries}
        candidates = [
            container
            for container in packets.containers
            if not container.has_base and container not in included
        ] or [container for container in packets.containers if not container.has_base]
        with_header = list(filter(_has_primary_header, candidates))
        candidates = with_header or candidates
        extended = [container for container in candidates if container.children]
        if with_header and extended:
            return extended  # Their children's criteria tell them apart.
        candidates = extended or candidates
    if not candidates:
        raise ValueError(f"the database has no container {name!r}" if name else _NO_CONTAINERS)
    if len(candidates) > 1:
        paths = ", ".join(container.path for container in candidates[:8])
        raise ValueError(f"packets could start at any of {paths}; name one in `container`")
    return candidates


def _has_primary_header(container: Container) -> bool:
    sizes = islice(_iterate_sizes(container, _MAX_HEADER_DEPTH), _MAX_HEADER_FIELDS)
    return set(accumulate(sizes)) >= _APID_BOUNDARIES


def _iterate_sizes(item: Container | ParameterType | None, max_depth: int) -> Iterator[int]:
    if isinstance(item, ScalarType):
        size = item.encoding and item.encoding.size
        yield size if isinstance(size, int) else 0
    elif isinstance(item, AggregateType):
        for member in item.members.values():
            yield from _iterate_sizes(member, max_depth)
    elif isinstance(item, Container) and max_depth:
        for entry in item.entries[:_MAX_HEADER_FIELDS]:
            target = entry.target
            if isinstance(target, Parameter | Container):
                part = target.type if isinstance(target, Parameter) else target
                yield from _iterate_sizes(part, max_depth - 1)


def list_decoded_paths(roots: list[Container]) -> set[str]:
    """Return the paths of the containers and parameters that a packet can contain."""
    paths: set[str] = set()
    pending: list[Container | Parameter] = list(roots)
    while pending:
        if (item := pending.pop()).path not in paths:
            paths.add(item.path)
            if isinstance(item, Container):
                entries = list(takewhile(_has_known_size, item.entries))
                targets = [entry.target for entry in entries]
                pending += [part for part in targets if isinstance(part, Container | Parameter)]
                if len(entries) == len(item.entries):
                    pending += [child for child in item.children if child.criteria is not NEVER]
    return paths


def _has_known_size(entry: Entry) -> bool:
    if isinstance(entry.target, Parameter) and isinstance(entry.target.type, ScalarType):
        return entry.target.type.encoding is not None or entry.condition is not ALWAYS
    return entry.target is not None
