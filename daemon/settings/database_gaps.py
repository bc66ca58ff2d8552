"""Tells whether the mission database's limits cover the channels that were received."""

from midwatch.daemon.settings.schema import Settings

_MAX_LISTED_NAMES = 10


def describe_database_gaps(settings: Settings, names: set[str]) -> str | None:
    """Describe the database's limits that are not checked on the channels `names`."""
    database = settings.database.load_database()
    if names and names.isdisjoint(database.channels):
        return "the mission database has none of the channels received so far"
    affected: dict[str, None] = {}
    for omission in database.omissions:
        if omission.affects_limits and not omission.channels:
            affected[f"line {omission.line}"] = None
        for name in omission.channels if omission.affects_limits else ():
            aliases = database.scalars[name].list_names() if name in database.scalars else [name]
            # An entry in `channels` shows that the user has decided what the channel needs.
            if names.intersection(aliases) - settings.channels.keys():
                affected[repr(name)] = None
    if not affected:
        return None
    listed = ", ".join(list(affected)[:_MAX_LISTED_NAMES])
    return f"limits in the mission database are not fully imported; run `midwatch check`: {listed}"
