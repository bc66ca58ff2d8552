"""Migration of a source's staleness check."""

from midwatch.engine.storage.migrations.documents import (
    Document,
    rename_fields,
    rename_record_fields,
)


def upgrade_staleness(source: Document) -> None:
    staleness = rename_fields(source, presence="staleness")["staleness"]
    staleness.update(contact_pattern=None, applied_settings=None)
    rename_fields(
        staleness,
        soonest="earliest_deadline",
        talk="contact_time",
        heard_at="last_received",
        silence="silence_episode_id",
    )
    rename_record_fields(
        staleness,
        "latest",
        first="first_seen",
        heard="last_seen",
        longest="longest_gap",
        second_longest="second_longest_gap",
        allowance="timeout",
        due="deadline",
        back="resumed_at",
        gaps="gap_count",
        odd_gaps="long_gap_count",
    )
    for outage in staleness["outages"].values():
        rename_fields(outage, talk="contact_time", allowance="timeout")
