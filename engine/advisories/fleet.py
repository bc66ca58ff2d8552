"""Compares the sources of one design, outside their engines, which share nothing.

The comparison for a day reads nothing after that day, and each source gets the result as an input.
It is therefore the same whenever it runs: live, once the sources have passed that day, and in
replay, after they have all finished.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable

import numpy as np

from midwatch.detectors.trends.fleet import INTERVAL_COUNT, MIN_FLEET_SIZE, SPANS, compare_sources
from midwatch.engine.advisories.divergences import Divergence, FleetResult
from midwatch.engine.advisories.tracker import FLEET_INTERVAL_DAYS, AdvisoryTracker

_MAX_LISTED_PEERS = 20


def find_ready_day(trackers: Collection[AdvisoryTracker]) -> int | None:
    """Return the earliest day that can be compared while telemetry is still arriving.

    A source that is behind is awaited for one interval, since it may be lost.
    """
    last_days = {tracker: tracker.last_day or 0 for tracker in trackers}
    for day in sorted({day for tracker in trackers for day in tracker.list_fleet_days()}):
        is_awaited = any(0 < day - last <= 2 * FLEET_INTERVAL_DAYS for last in last_days.values())
        if not is_awaited or any(
            last >= day + FLEET_INTERVAL_DAYS and day in tracker.list_fleet_days()
            for tracker, last in last_days.items()
        ):
            return day
    return None


def compare_fleet(trackers: Collection[AdvisoryTracker], day: int) -> dict[str, FleetResult]:
    """Return the result, by source, for every tracker that has a sample of `day`."""
    designs: dict[Hashable, list[AdvisoryTracker]] = defaultdict(list)
    for tracker in sorted(trackers, key=lambda tracker: tracker.source):
        if day in tracker.list_fleet_days():
            designs[tracker.get_design(day)].append(tracker)
    results: dict[str, FleetResult] = {}
    for members in designs.values():
        if len(members) < MIN_FLEET_SIZE:
            results |= {member.source: FleetResult(day, [], []) for member in members}
        else:
            results |= _compare_design(members, day)
    return results


def compare_finished_sources(trackers: Collection[AdvisoryTracker]) -> None:
    """Run and apply every pending comparison."""
    by_source = {tracker.source: tracker for tracker in trackers}
    for day in sorted({day for tracker in trackers for day in tracker.list_fleet_days()}):
        for source, result in compare_fleet(trackers, day).items():
            by_source[source].apply_fleet_result(result)


def _compare_design(members: list[AdvisoryTracker], day: int) -> dict[str, FleetResult]:
    samples = [member.get_fleet_sample(day) for member in members]
    key_indices: dict[Hashable, int] = {}
    indices = [
        np.array(
            [key_indices.setdefault(key, len(key_indices)) for key in member.list_keys(sample)]
        )
        for member, sample in zip(members, samples, strict=True)
    ]
    divergences: list[dict[int, Divergence]] = [{} for _ in members]
    for span in SPANS:
        days = day - span + np.arange(INTERVAL_COUNT + 1) * (span // INTERVAL_COUNT)
        values = np.full((len(members), len(key_indices), len(days)), np.nan)
        noise_floor = np.full(values.shape[:2], np.nan)
        for row, (member, sample) in enumerate(zip(members, samples, strict=True)):
            values[row, indices[row]] = member.table.read_smoothed(days, sample.series).T
            noise_floor[row, indices[row]] = sample.noise_floor
        comparison = compare_sources(values, noise_floor)
        for row, (member, sample) in enumerate(zip(members, samples, strict=True)):
            change, divergence, threshold, is_divergent = (
                array[row, indices[row]] for array in comparison
            )
            is_leader = np.isin(sample.series, member.list_fleet_leaders())
            for index in np.flatnonzero((is_divergent | is_leader) & ~np.isnan(threshold)).tolist():
                entry = Divergence(
                    series=int(sample.series[index]),
                    quantity=int(sample.quantity[index]),
                    span=span,
                    divergence=float(divergence[index]),
                    fleet_change=float(change[index] - divergence[index]),
                    score=float(abs(divergence[index]) / threshold[index]),
                    is_divergent=bool(is_divergent[index]),
                )
                if not np.isnan(entry.score):
                    previous = divergences[row].get(entry.series, entry)
                    divergences[row][entry.series] = max(previous, entry, key=_rank_divergence)
    return {
        member.source: FleetResult(
            day,
            [peer.source for peer in members if peer is not member][:_MAX_LISTED_PEERS],
            sorted(entries.values(), key=_rank_divergence, reverse=True),
        )
        for member, entries in zip(members, divergences, strict=True)
    }


def _rank_divergence(entry: Divergence) -> tuple[bool, float]:
    return entry.is_divergent, entry.score
