"""The sections on operators' actions and on planned windows."""

from itertools import groupby

import msgspec

from midwatch.daemon.handover.document import Section
from midwatch.daemon.handover.records import Records
from midwatch.daemon.handover.tables import build_section, format_minute
from midwatch.daemon.runtime.status import AuditRecord
from midwatch.engine.actions import Shelve

_VERBS = {
    "acknowledge": "acknowledged",
    "unshelve": "unshelved",
    "unmark": "removed the mark",
    "unpin": "unpinned the model",
    "acknowledge_advisory": "acknowledged an advisory",
    "accept_advisory": "accepted an advisory",
}


def describe_action(record: AuditRecord) -> str:
    """Return a phrase that follows the operator's name."""
    details = record.details
    match record.action:
        case "shelve" if details.episode_id:
            return f"shelved until {format_minute(details.until or 0)}"
        case "shelve":
            return "planned a window"
        case "unshelve" if not details.episode_id:
            return "removed a window"
        case "mark":
            return f"marked {details.verdict}" + (f' "{details.name}"' if details.name else "")
        case "pin":
            return f"pinned model {details.model_id}"
    return _VERBS.get(record.action, record.action)


def build_action_section(records: Records) -> Section:
    """The records of a request on many episodes share their time, and become one row."""
    rows, advisory_channels = [], {item.advisory_id: item.channel for item in records.advisories}
    actions = (record for record in records.actions if records.start <= record.at <= records.end)
    for _, group in groupby(actions, lambda record: (record.at, record.who, record.action)):
        first, *others = group
        details = first.details
        subject = details.summary or ", ".join(details.channels or ())
        subject = advisory_channels.get(details.advisory_id or "", subject)
        more = f"\nand {len(others):,} more in the same request" if others else ""
        sources = ", ".join(sorted({record.source for record in (first, *others)}))
        action = describe_action(first) + (f": {subject}" if subject else "") + more
        rows.append([format_minute(first.at), sources, first.who, action, first.why])
    headers = ["Time", "Source", "Who", "Action", "Why"]
    return build_section("Actions", headers, rows, "No operator acted.")


def build_window_section(records: Records) -> Section:
    """List the windows that overlap the interval, and those that were planned for after it."""
    windows: dict[tuple[str, str], Shelve] = {}
    removals: dict[tuple[str, str], AuditRecord] = {}
    for record in records.actions:
        details = record.details
        if details.shelf_id and not details.episode_id and record.at <= records.end:
            if record.action == "unshelve":
                removals[record.source, details.shelf_id] = record
            else:
                fields = {"who": record.who, "why": record.why, "at": record.at}
                shelf = msgspec.convert(msgspec.to_builtins(details) | fields, Shelve)
                windows[record.source, details.shelf_id] = shelf
    for status in records.statuses:  # The audit log may have been pruned.
        for shelf in status.shelves:
            if shelf.episode_id is None and shelf.at <= records.end:
                windows[status.name, shelf.shelf_id] = shelf
    rows = []
    for key, shelf in sorted(windows.items(), key=lambda item: item[1].start):
        removal = removals.get(key)
        until = min(shelf.until, removal.at) if removal else shelf.until
        if until < records.start:
            continue
        state = "Upcoming" if shelf.start > records.end else "In force"
        if removal:
            state = f"Removed by {removal.who} at {format_minute(removal.at)}"
        elif until <= records.end:
            state = "Ended"
        channels = "all" if shelf.channels == ("*",) else ", ".join(shelf.channels)
        times = [format_minute(shelf.start), format_minute(shelf.until)]
        rows.append([*times, key[0], channels, state, shelf.who, shelf.why])
    headers = ["From", "Until", "Source", "Channels", "State", "Who", "Why"]
    note = "Episodes inside a window are recorded, but notify nobody."
    return build_section("Planned windows", headers, rows, "There were none.", note)
