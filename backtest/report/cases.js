// The cases of one row: its episodes, and the labelled events.

const KINDS = {
  missed: "Missed anomaly",
  caught: "Caught anomaly",
  unalarmed_rare_event: "Rare event, no alarm",
  false: "False alarm",
  anomaly: "Episode on an anomaly",
  rare_event: "Episode on a rare event",
  gap: "Episode in a gap",
  overlapping: "Overlapping episode",
  unmarked: "Not marked",
  real: "Real",
  not_real: "Not real",
};

const compareCases = (left, right) => left.interval[0] - right.interval[0];

// Returns the cases in groups that have one source and overlap.
function groupOverlapping(cases) {
  const groups = [];
  for (const sourceCases of Map.groupBy(cases.toSorted(compareCases), (item) => item.source).values()) {
    let groupEnd = -Infinity;
    for (const item of sourceCases) {
      if (item.interval[0] > groupEnd) groups.push([]);
      groups.at(-1).push(item);
      groupEnd = Math.max(groupEnd, item.interval[1]);
    }
  }
  return groups;
}

function buildEpisodeCases(row) {
  const cases = row.episodes.map((episode) => ({
    episode,
    source: episode.source,
    channels: episode.channels,
    kind: episode.verdict,
    interval: getAlarmInterval(episode),
    text: `${episode.severity}: ${episode.summary}`,
  }));
  // The tables count overlapping episodes as one alarm, and the list must give the same number.
  for (const alarm of groupOverlapping(cases)) {
    const falseCases = alarm.filter((item) => item.kind === "false");
    for (const item of falseCases.slice(falseCases.length === alarm.length ? 1 : 0)) item.kind = "overlapping";
  }
  return cases;
}

function buildEventCase(event, row) {
  const isAlarmed = event.delay_seconds[row.name] !== null;
  if (event.category === "gap" || (event.category === "rare_event" && isAlarmed)) return [];
  const detections = Object.entries(event.delay_seconds)
    .filter(([, delay]) => delay !== null)
    .map(([name, delay]) => `${name} after ${formatDuration(delay)}`);
  return {
    event,
    source: event.source,
    channels: event.ranked_channels,
    kind: event.category === "rare_event" ? "unalarmed_rare_event" : isAlarmed ? "caught" : "missed",
    interval: [Date.parse(event.spans[0][0]), Date.parse(event.spans.at(-1)[1])],
    text: `Event ${event.id}. ${detections.length ? `Caught by ${detections.join("; ")}` : "No detector alarmed"}.`,
  };
}

function buildCases(row) {
  return [...data.events.flatMap((event) => buildEventCase(event, row)), ...buildEpisodeCases(row)].sort(compareCases);
}

const getKind = (item) => item.kind ?? marks.get(getMarkKey(item.episode)) ?? "unmarked";
// The channels that the episode or the label names. Those of an event may be none.
const getNamedChannels = ({ event, channels }) => (event && !event.channels.includes(channels[0]) ? event.channels : channels);

function formatCaseTitle(item) {
  const [start, end] = item.interval;
  const duration = end > start ? `, for ${formatDuration((end - start) / 1000)}` : "";
  const kind = item.kind ? KINDS[item.kind] : `Episode (${KINDS[getKind(item)].toLowerCase()})`;
  return `${kind}: ${item.source}, ${formatTime(start)}${duration}`;
}

function formatChannelStatus({ episode, event, channels }, shownCount) {
  const shown = `Showing ${shownCount} of ${formatCount(channels.length, "channel")}`;
  if (event && !event.channels.includes(channels[0])) return `The label names no channel of the archive. ${shown}, the most changed first.`;
  if (channels.length < 2) return "";
  return episode ? `${shown} of the episode, the leading one first.` : `${shown} of the label, the most changed first.`;
}

function getInitialRange({ source, interval: [start, end] }) {
  const margin = Math.max(end - start, sourcesByName.get(source).margin, 1000);
  return [start - margin, end + margin];
}

function findChannels(sourceName, names) {
  const source = sourcesByName.get(sourceName);
  source.channelsByName ??= new Map(source.channels.map((channel) => [channel.name, channel]));
  return names.flatMap((name) => source.channelsByName.get(name) ?? []);
}

function buildCaseRules({ episode, interval }) {
  return episode ? [{ x: interval[0], label: "detected", color: "strong" }] : [];
}
