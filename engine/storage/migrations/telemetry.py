"""Migration of a source's channels, clock and grids."""

from midwatch.engine.storage.migrations.documents import (
    Document,
    rename_fields,
    rename_record_fields,
)

_NEVER = -2_209_075_200 * 10**9


def upgrade_telemetry(source: Document) -> None:
    source["correction"] = source["clock"]["reset_detection"] = None
    source["capped_history_end"] = _NEVER
    rename_fields(source, seen="deduplication")
    upgrade_columns(source["channels"]["columns"])
    clock = rename_fields(
        source["clock"], dial="clock_record", held="quarantined", rounds="gap_sampler"
    )
    rename_record_fields(
        clock,
        "clock_record",
        talk="contact_time",
        stamps="timestamp_count",
        typical="typical_gap",
        trusted="confirmed_timestamp",
        held_stamps="quarantined_timestamp_count",
        held_last="last_quarantined_timestamp",
        held_count="quarantined_sample_count",
        old_stamps="old_timestamp_count",
        old_last="last_old_timestamp",
        dump="dump_state",
        dump_count="dump_sample_count",
        dump_time="dump_clock_time",
        dump_began="dump_first_received",
        dump_heard="dump_last_received",
        gaps="recent_gaps",
    )


def upgrade_columns(columns: list[Document]) -> None:
    for column in columns:
        rename_fields(column, words="categories")


def upgrade_grid(grid: Document) -> None:
    rename_fields(grid, head="grid_record", early="pending")
    rename_record_fields(
        grid,
        "grid_record",
        cell="open_cell",
        count="sample_count",
        usual_count="typical_sample_count",
        filled="last_nonempty_cell",
        pace="cell_interval",
        newest="newest_timestamp",
    )
    rename_record_fields(
        grid,
        "columns",
        last="last_value",
        before="previous_cell_value",
        extreme="extreme_value",
        raw="counter_value",
        pace="interval",
        typical="typical_gap",
        gaps="gap_count",
        short_gaps="short_gap_count",
        long_gaps="long_gap_count",
        repeats="has_repeated",
        unbroken="continuous",
    )
