// Earlier intervals that resemble an episode, or an interval of a plotted channel.

import { getEpisodePath, getJson } from "./api.js";
import { renderChart } from "./charts.js";
import { createElement, renderMuted, renderNote, renderTable, renderTag } from "./dom.js";
import { findDurationUnit, formatCount, formatElapsed, formatUtc } from "./format.js";
import { renderTime } from "./history.js";
import { MAX_PLOTTED_CHANNELS } from "./plot.js";
import { renderResource, useResource } from "./resources.js";
import { renderLink } from "./route.js";

const MATCH_COUNT = 5;
const MIN_AXIS_UNITS = 3; // The x axis has the largest unit of which it spans this many.

// The interval with its context, and the channels that changed in it.
function buildPlotRoute({ source, channel, start, series, changed_channels: changes }) {
  const [from, to] = [series.offset[0], series.offset.at(-1)].map((seconds) =>
    new Date(Date.parse(start) + 1000 * seconds).toISOString(),
  );
  const plot = [channel, ...changes.map((change) => change.channel)];
  return { view: "plot", source, plot: plot.slice(0, MAX_PLOTTED_CHANNELS), from, to };
}

const renderEpisode = ({ episode_id: episode, summary, mark }) =>
  createElement(
    "div",
    {},
    renderLink({ episode }, summary),
    mark && [
      renderTag(`${mark.verdict} ${mark.name}`),
      renderMuted(` by ${mark.who}`, mark.why && `: ${mark.why}`),
    ],
  );

// The query has the index 0.
function renderIntervalRow(interval, index) {
  const { source, start, end, similarity, size_ratio: sizeRatio, episodes } = interval;
  const renderChange = ({ channel, summary, in_query: isInQuery }) =>
    createElement(
      "div",
      {},
      `${channel} ${summary}`,
      index > 0 && isInQuery && renderTag("also in the query"),
    );
  return [
    [
      index ? `${index}. ` : "Query: ",
      renderLink(buildPlotRoute(interval), [`${source} `, renderTime(start)]),
    ],
    formatElapsed(start, end),
    index ? similarity.toFixed(2) : "–",
    index && sizeRatio !== null ? `${sizeRatio.toFixed(2)}×` : "–",
    episodes.length ? episodes.map(renderEpisode) : renderMuted("No episode"),
    interval.changed_channels.map(renderChange),
  ];
}

function describeSearch({ matches, searched }) {
  if (!searched.length) return "There is no earlier history of this channel.";
  const first = Math.min(...searched.map(({ start }) => Date.parse(start)));
  const last = Math.max(...searched.map(({ end }) => Date.parse(end)));
  const sources = searched.length > 1 ? formatCount(searched.length, "source") : searched[0].source;
  const outcome = matches.length ? "" : "Nothing similar was found. ";
  return `${outcome}Searched ${sources}, from ${formatUtc(first)} to ${formatUtc(last)} UTC.`;
}

function renderIntervalChart(intervals) {
  const offsets = intervals.flatMap(({ series }) => series.offset);
  const range = [Math.min(...offsets), Math.max(...offsets)];
  const [symbol, unitSeconds] = findDurationUnit((range[1] - range[0]) / MIN_AXIS_UNITS);
  const toAxis = (seconds) => seconds / unitSeconds;
  const buildStrip = ({ source, start, end, unit, series }, index) => ({
    title: index ? `${index}. ${source}` : `Query: ${source}`,
    subtitle: [formatUtc(start), unit].filter(Boolean).join(" · "),
    height: 70,
    lines: [
      {
        x: series.offset.map(toAxis),
        y: series.value,
        color: index && 1,
        isStepped: series.categories.length > 0,
      },
    ],
    spans: [{ start: 0, end: toAxis((Date.parse(end) - Date.parse(start)) / 1000) }],
    categories: series.categories.map((text, code) => [code, text]),
  });
  return (
    range[0] < range[1] && [
      createElement("h3", {}, "Each interval, shaded, by the time from its start"),
      renderChart({
        range: range.map(toAxis),
        xAxis: { type: "linear", suffix: ` ${symbol}` },
        strips: intervals.map(buildStrip),
      }),
    ]
  );
}

function renderMatches(result) {
  const { query, matches, notes } = result;
  const intervals = [query, ...matches];
  return [
    createElement("h2", {}, `Similar to ${query.source} · ${query.channel}`),
    [describeSearch(result), ...notes].map((note) => renderNote(note)),
    renderTable(
      ["Interval, UTC", "Lasted", "Similarity", "Size", "Episodes", "Also changed"],
      intervals.map(renderIntervalRow),
    ),
    renderIntervalChart(intervals),
  ];
}

export function renderSimilarView({ route: { episode, source, channel, from, to } }) {
  const [path, query] = episode
    ? [`${getEpisodePath(episode)}/similar`, {}]
    : ["similar", { source, channel, from, to }];
  const resource = useResource("similar", [path, query], () =>
    getJson(path, { ...query, limit: MATCH_COUNT }),
  );
  return createElement(
    "section",
    { id: "similar" },
    renderResource(resource, "the similar events", renderMatches),
  );
}
