// The order of active episodes, and their groups.

import { isUnanswered } from "./episode_state.js";
import { SEVERITIES } from "./format.js";

const getSubsystem = (episode) => episode.subsystem ?? "none";
const FILTERS_BY_GROUPING = {
  incident: (episode) => ({ incident: episode.incident_id }),
  source: ({ source }) => ({ source }),
  subsystem: (episode) => ({ source: episode.source, subsystem: getSubsystem(episode) }),
};

// Lower is more urgent: unanswered, then acknowledged and in alarm, then the rest.
function getUrgency(episode) {
  const tier = isUnanswered(episode) ? 0 : episode.shelved ? 3 : episode.in_alarm ? 1 : 2;
  return 2 * (tier * SEVERITIES.length + SEVERITIES.indexOf(episode.severity)) + !episode.in_alarm;
}

export function countBy(items, getKey) {
  const counts = new Map();
  for (const key of items.map(getKey)) counts.set(key, (counts.get(key) ?? 0) + 1);
  return counts;
}

function describeGroup(key, episodes, grouping) {
  const first = episodes.reduce((earliest, episode) =>
    episode.time < earliest.time ? episode : earliest,
  );
  const titles = {
    incident: `${first.source} incident`,
    source: first.source,
    subsystem: `${first.source} · ${first.subsystem ?? "no subsystem"}`,
  };
  return {
    key,
    episodes,
    first,
    title: titles[grouping],
    filters: FILTERS_BY_GROUPING[grouping](first),
    tiedCount: episodes.filter(({ time }) => time === first.time).length - 1,
    unanswered: episodes.filter(isUnanswered),
    answered: episodes.filter((episode) => !isUnanswered(episode)),
    inAlarmCount: episodes.filter((episode) => episode.in_alarm).length,
    severityCounts: countBy(episodes, (episode) => episode.severity),
    subsystemCounts: countBy(episodes, getSubsystem),
  };
}

let cached = {};

// Returns `ranked`, the most urgent and then the newest first, and `groups`, each ranked as its
// first episode. `groups` is null if `groupBy` is "none".
export function groupEpisodes(episodes, groupBy) {
  if (cached.episodes === episodes && cached.groupBy === groupBy) return cached;
  const ranked = episodes
    .map((episode) => ({
      ...episode,
      time: Date.parse(episode.detected_at),
      urgency: getUrgency(episode),
    }))
    .sort((left, right) => left.urgency - right.urgency || right.time - left.time);
  const grouping = Object.hasOwn(FILTERS_BY_GROUPING, groupBy) ? groupBy : "incident";
  const getKey = (episode) => JSON.stringify(Object.values(FILTERS_BY_GROUPING[grouping](episode)));
  const groups =
    groupBy === "none"
      ? null
      : [...Map.groupBy(ranked, getKey)].map(([key, members]) =>
          describeGroup(key, members, grouping),
        );
  return (cached = { episodes, groupBy, ranked, groups });
}
