// One episode: its explanation, its actions, its charts and its record.

import { getEpisodePath, getJson } from "./api.js";
import { buildChannelStrip, buildEpisodeSpan, buildScoreStrip, renderChart } from "./charts.js";
import { createElement, renderFormButton, renderTable } from "./dom.js";
import { renderStateTags } from "./episode_state.js";
import { formatElapsed, formatNumber, formatReading, formatUtc, renderBadge } from "./format.js";
import { renderAuditTable } from "./history.js";
import { MAX_PLOTTED_CHANNELS } from "./plot.js";
import { renderResource, useResource } from "./resources.js";
import { renderLink, renderLocalLink } from "./route.js";

const RULE_BASED_DETECTORS = ["stated-limits", "staleness", "silence"];
const REFRESH_MS = 5000;
const MAX_ZOOM = 4;

// Returns enough significant digits to tell the reading and its bounds apart.
function chooseDigits({ value, expected_low: low, expected_high: high }) {
  const numbers = [...new Set([value, low, high])];
  const areDistinct = (digits) =>
    new Set(numbers.map((number) => formatNumber(number, digits))).size === numbers.length;
  return [4, 6, 9, 12].find(areDistinct) ?? 17;
}

function formatExpectedRange({ expected_low: low, expected_high: high, unit }, digits) {
  if (low === null && high === null) return null;
  const [lowText, highText] = [formatNumber(low, digits), formatNumber(high, digits)];
  const bounded = low === high ? lowText : `${lowText} to ${highText}`;
  return `${low === null ? `at most ${highText}` : high === null ? `at least ${lowText}` : bounded} ${unit ?? ""}`;
}

function renderProperties(episode) {
  const properties = {
    Seen:
      (episode.value !== null || episode.text !== null) &&
      formatReading(episode, chooseDigits(episode)),
    Expected: formatExpectedRange(episode, chooseDigits(episode)),
    Began: formatUtc(episode.start),
    [episode.state === "closed" ? "Lasted" : "So far"]: formatElapsed(episode.start, episode.end),
    "Score / threshold":
      episode.score !== null &&
      `${formatNumber(episode.score, 3)} / ${formatNumber(episode.threshold, 3)}`,
    Detector: episode.detector,
    Subsystem: episode.subsystem,
  };
  const renderProperty = ([name, value]) =>
    value &&
    createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, value));
  return createElement("dl", {}, Object.entries(properties).map(renderProperty));
}

function renderButtons(episode, responses) {
  const subject = { episode: episode.episode_id };
  const displayed = { ...subject, notification: episode.notification };
  const mark = responses.find(({ action }) => action === "mark");
  const canMark = !RULE_BASED_DETECTORS.includes(episode.detector) && !mark;
  const isActive =
    episode.state !== "closed" || (!episode.acknowledged && episode.close_reason === "new_level");
  const renderButton = (name, label, fields, key, className) =>
    renderFormButton(name, label, fields, {
      class: className,
      "aria-keyshortcuts": key,
      "data-heading": `${episode.severity} on ${episode.source}: ${episode.summary}`,
    });
  return [
    !episode.acknowledged &&
      renderButton("acknowledge", "Acknowledge", displayed, "a", isActive && "primary"),
    isActive && !episode.shelved && renderButton("shelve", "Shelve", displayed, "s"),
    responses.some(({ action }) => action === "shelve") &&
      renderButton("unshelve", "Unshelve", subject),
    canMark && [
      renderButton("nominal", "Mark nominal", subject, "n"),
      renderButton("anomaly", "Mark anomaly", subject, "m"),
    ],
    mark && renderButton("unmark", `Undo “${mark.verdict}” mark`, subject),
  ];
}

function buildChartSpecification(episode, { start, end, channels, scores }) {
  const [leading, ...others] = channels.map(buildChannelStrip);
  if (leading && !leading.categories.length) {
    const { expected_low: low, expected_high: high } = episode;
    const hasBand = (low ?? high) !== null;
    leading.bands = hasBand
      ? [{ low, high, label: "expected at the trigger", color: "expected" }]
      : [];
    leading.markers =
      episode.value === null
        ? []
        : [{ x: Date.parse(episode.value_at), y: episode.value, label: "quoted reading" }];
  }
  return {
    range: [start, end],
    spans: [buildEpisodeSpan(episode)],
    rules: [{ x: Date.parse(episode.detected_at), label: "detected", color: "strong" }],
    strips: [
      leading && { ...leading, height: 150 },
      ...scores.map(buildScoreStrip),
      ...others,
    ].filter(Boolean),
  };
}

function renderCharts(route, episode) {
  const id = episode.episode_id;
  const zoom = Math.max(-MAX_ZOOM, Math.min(MAX_ZOOM, parseInt(route.zoom) || 0));
  const query = { zoom, from: route.chart_from, to: route.chart_to };
  const resource = useResource(
    "chart",
    [id, query],
    () => getJson(`${getEpisodePath(id)}/chart`, query),
    { refreshMs: REFRESH_MS, subject: id },
  );
  const renderZoomLink = (increment, text) =>
    renderLocalLink({ ...route, zoom: zoom + increment, chart_from: null, chart_to: null }, text, {
      id: `zoom:${increment}`,
    });
  const renderData = (chart) => {
    const range = {
      from: new Date(chart.start).toISOString(),
      to: new Date(chart.end).toISOString(),
    };
    const renderPlotLink = (channels, text) =>
      renderLink({ view: "plot", source: episode.source, plot: channels, ...range }, text);
    const uncharted = episode.channels.slice(chart.channels.length);
    return [
      createElement(
        "p",
        { id: "chart-links", class: "line links" },
        renderZoomLink(-1, "Closer"),
        renderZoomLink(1, "Wider"),
        renderPlotLink(episode.channels.slice(0, MAX_PLOTTED_CHANNELS), "Plot with other channels"),
      ),
      renderChart(buildChartSpecification(episode, chart), ["chart_from", "chart_to"]),
      uncharted.length > 0 &&
        createElement(
          "p",
          { class: "line" },
          "Also affected:",
          uncharted.map((name) => renderPlotLink([episode.channel, name], name)),
        ),
    ];
  };
  return createElement(
    "div",
    { id: `charts:${id}` },
    renderResource(resource, "the chart", renderData),
  );
}

function renderMessages(messages) {
  const rows = messages
    .toReversed()
    .map((message) => [
      formatUtc(message.end),
      renderBadge(message.severity),
      [message.state, renderStateTags(message)],
      message.summary,
    ]);
  return renderTable(["Telemetry time", "Severity", "Message", "Summary"], rows);
}

export function renderDetail({ route, totals, canAct }) {
  // The revision is that of the episode list, and also advances with time for "So far".
  const revision = `${totals?.version} ${Math.floor(Date.now() / REFRESH_MS)}`;
  const resource = useResource(
    "episode",
    route.episode,
    () => getJson(getEpisodePath(route.episode)),
    { refreshMs: 200, revision },
  );
  return renderResource(resource, "the episode", ({ episode, messages, actions, responses }) => [
    createElement(
      "div",
      { class: "line" },
      renderBadge(episode.severity),
      createElement("h2", {}, episode.source, episode.channel && ` · ${episode.channel}`),
      renderStateTags(episode),
    ),
    createElement("p", { class: "summary" }, episode.summary),
    renderProperties(episode),
    createElement(
      "div",
      { id: "actions", class: "line spread" },
      createElement("p", { class: "buttons" }, canAct && renderButtons(episode, responses)),
      createElement(
        "p",
        { class: "line links" },
        episode.channel &&
          renderLink({ view: "similar", episode: episode.episode_id }, "Similar events"),
        renderLink({ view: "history", incident: episode.incident_id }, "This incident"),
        episode.channel &&
          renderLink(
            { view: "history", source: episode.source, channel: episode.channel },
            "This channel's history",
          ),
      ),
    ),
    renderCharts(route, episode),
    actions.length > 0 &&
      createElement(
        "div",
        { id: "episode-actions" },
        createElement("h3", {}, "Actions"),
        renderAuditTable(actions, { hasSubject: false }),
      ),
    messages.length > 1 &&
      createElement(
        "div",
        { id: "messages" },
        createElement("h3", {}, "Messages"),
        renderMessages(messages),
      ),
    createElement(
      "p",
      { class: "muted small" },
      `Episode ${episode.episode_id}`,
      episode.model && ` · model ${episode.model}`,
    ),
  ]);
}
