"""What `midwatch check` prints about the mission database."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from midwatch.daemon.mission_database.loader import MissionDatabase
from midwatch.daemon.mission_database.omissions import Omission
from midwatch.daemon.mission_database.roots import find_root_containers, list_decoded_paths
from midwatch.daemon.settings.schema import Settings

_MAX_LISTED_ITEMS = 5  # Of locations or channels, for an omission that affects no limit.


def summarize_database(settings: Settings, show_all: bool) -> Iterator[str]:
    database = settings.database.load_database()
    entries = [database.channels[name] for name in database.names]
    counts = {
        "channels": len(entries),
        "with limits": sum(entry.has_checks for entry in entries),
        "with contexts": sum(bool(entry.contexts) for entry in entries),
        "with units": sum(bool(entry.unit) for entry in entries),
        "enumerated": sum(bool(entry.enumeration) for entry in entries),
        "derived": sum(bool(entry.derived) for entry in entries),
        "subsystems": len({entry.subsystem for entry in entries} - {None}),
        "containers": len(database.packets.containers),
    }
    files = (*settings.database.xtce, *settings.database.csv)
    yield f"\nImported from {', '.join(path.name for path in files)}:"
    yield from (f"  {label:<15}{count:>7,}" for label, count in counts.items() if count)
    if len(entries) > settings.caps.channels:
        yield f"  If a source sends them all, raise caps.channels from {settings.caps.channels:,}."
    yield from _describe_packets(settings, database)
    for heading, affects_limits in (
        ("Limits that are NOT checked as the database specifies:", True),
        ("Not imported:", False),
    ):
        omissions = [item for item in database.omissions if item.affects_limits == affects_limits]
        if omissions:
            yield f"\n{heading}"
            max_count = None if show_all or affects_limits else _MAX_LISTED_ITEMS
            yield from _describe_omissions(omissions, len(files) > 1, max_count)
    if show_all:
        yield "\nChannels:"
        for name, entry in zip(database.names, entries, strict=True):
            keys = entry.model_dump_json(exclude_unset=True, exclude={"description"})
            yield f"  {name} {keys}"


def _describe_packets(settings: Settings, database: MissionDatabase) -> Iterator[str]:
    decoded_paths: set[str] = set()
    for subscription in settings.subscriptions:
        if subscription.format == "ccsds":
            roots = find_root_containers(database.packets, subscription.container)
            decoded_paths |= list_decoded_paths(roots)
            time = " + ".join(subscription.time.fields) or "the time of receipt"
            names = ", ".join(root.name for root in roots)
            yield f"  Packets on {subscription.filter} start at {names}. Their time is {time}."
    undecoded_names = [
        name
        for name in database.names
        if decoded_paths
        and (scalar := database.scalars.get(name))
        and database.channels[name].has_checks
        and not database.channels[name].derived
        and (
            scalar.parameter.path not in decoded_paths
            or not scalar.type.encoding
            or scalar.type.encoding.kind == "unsupported"
        )
    ]
    if undecoded_names:
        yield "\nThese channels have limits, but no packet is decoded to them:"
        yield f"  {', '.join(undecoded_names)}"


def _describe_omissions(
    omissions: list[Omission], has_several_files: bool, max_count: int | None
) -> Iterator[str]:
    locations_by_reason = defaultdict(list)
    for omission in omissions:
        location = f"{Path(omission.file).name} " * has_several_files + f"line {omission.line}"
        if omission.channels:
            location += f" ({_join_items(omission.channels, max_count)})"
        locations_by_reason[omission.reason].append(location)
    for reason, locations in locations_by_reason.items():
        yield f"  {reason}"
        yield f"    {_join_items(locations, max_count)}"


def _join_items(items: list[str], max_count: int | None) -> str:
    omitted_count = len(items) - len(items[:max_count])
    return ", ".join(items[:max_count]) + f" and {omitted_count:,} more (--all)" * bool(
        omitted_count
    )
