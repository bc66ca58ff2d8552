// Any channels of one source, over any interval.

import { getJson } from "./api.js";
import { useChannelPage } from "./channels.js";
import { buildChannelStrip, buildEpisodeSpan, renderChart } from "./charts.js";
import {
  listOptions,
  renderInput,
  renderPager,
  renderSelect,
  renderTimeInputs,
} from "./controls.js";
import { createElement, renderMuted, renderNote, renderTable } from "./dom.js";
import { formatCount, formatReading, formatUtc, renderBadge } from "./format.js";
import { renderResource, useResource } from "./resources.js";
import { navigate, renderLink } from "./route.js";

export const MAX_PLOTTED_CHANNELS = 12;
const CHANNELS_PER_PAGE = 50;
const LISTED_EPISODES = 20;
const REFRESH_MS = 5000;
const DEFAULT_SPAN = "24h";
const SPAN_HOURS = { "1h": 1, "6h": 6, "24h": 24, "7d": 168, "30d": 720, all: null };

function renderChannelPicker(route) {
  const resource = useChannelPage(route, CHANNELS_PER_PAGE, { refreshMs: REFRESH_MS });
  const renderChannel = (channel) => {
    const isPlotted = route.plot.includes(channel.name);
    const plot = isPlotted
      ? route.plot.filter((name) => name !== channel.name)
      : [...route.plot, channel.name];
    return renderLink(
      { ...route, plot },
      [createElement("span", {}, channel.name), renderMuted(formatReading(channel))],
      {
        id: `channel:${channel.name}`,
        class: "choice",
        title: channel.description,
        "aria-current": isPlotted && "true",
      },
    );
  };
  return renderResource(resource, "the channels", (source) => [
    renderPager(route, source.channel_count, CHANNELS_PER_PAGE, "channels"),
    source.channels.length ? source.channels.map(renderChannel) : renderNote("No channel matches."),
  ]);
}

function renderTelemetry(route, telemetry) {
  const { start, end, channels, episodes, episode_count: episodeCount } = telemetry;
  const buildStrip = (channel) => ({
    ...buildChannelStrip(channel),
    height: Math.max(90, 330 / channels.length - 30),
    spans: episodes
      .filter((episode) => episode.channel === null || episode.channels.includes(channel.name))
      .map(buildEpisodeSpan),
  });
  const range = start < end ? [start, end] : [start - 1000, end + 1000];
  const [from, to] = range.map((time) => new Date(time).toISOString());
  const renderMove = (text, startShift, endShift) => {
    const [newFrom, newTo] = [startShift, endShift].map((shift, index) =>
      new Date(range[index] + shift * (range[1] - range[0])).toISOString(),
    );
    return renderLink({ ...route, from: newFrom, to: newTo }, text);
  };
  const rows = episodes
    .slice(0, LISTED_EPISODES)
    .map((episode) => [
      formatUtc(episode.start),
      renderBadge(episode.severity),
      renderLink({ episode: episode.episode_id }, episode.summary),
    ]);
  return [
    createElement(
      "p",
      { class: "line links" },
      renderMove("Earlier", -0.5, -0.5),
      renderMove("Later", 0.5, 0.5),
      renderMove("Wider", -1, 1),
      renderLink(
        { view: "similar", source: route.source, channel: route.plot[0], from, to },
        `Similar ${route.plot[0]}`,
      ),
      renderMuted(
        `${formatUtc(start)} to ${formatUtc(end)} UTC. Drag to zoom. Limits are today's.`,
      ),
    ),
    renderChart({ range, strips: channels.map(buildStrip) }, ["from", "to"]),
    createElement("h3", {}, "Episodes in this interval"),
    renderTable(["Began, UTC", "Severity", "Summary"], rows, "None on these channels."),
    episodeCount > rows.length &&
      createElement(
        "p",
        {},
        `The ${rows.length} most severe of ${formatCount(episodeCount, "episode")} are listed, and ${episodes.length} are drawn. `,
        renderLink({ view: "history", source: route.source, from, to }, "Search the history"),
      ),
  ];
}

function renderPlot({ route, status }) {
  const span = Object.hasOwn(SPAN_HOURS, route.span) ? route.span : DEFAULT_SPAN;
  const isFixed = Boolean(route.from || route.to);
  const query = { source: route.source, channel: route.plot, from: route.from, to: route.to };
  const latestTime = status.sources.find(({ name }) => name === route.source)?.time;
  const loadTelemetry = () => {
    const hasSpan = !isFixed && latestTime && SPAN_HOURS[span];
    const from = hasSpan
      ? new Date(Date.parse(latestTime) - SPAN_HOURS[span] * 3_600_000).toISOString()
      : query.from;
    return getJson("telemetry", { ...query, from });
  };
  const options = {
    refreshMs: route.to ? undefined : REFRESH_MS,
    revision: latestTime,
    subject: JSON.stringify([route.source, route.plot]),
  };
  const renderSpanLink = (name) =>
    renderLink({ ...route, span: name, from: null, to: null }, name === "all" ? "All" : name, {
      class: "choice",
      "aria-current": !isFixed && name === span && "true",
    });
  const renderRemoveLink = (name) =>
    renderLink({ ...route, plot: route.plot.filter((other) => other !== name) }, `${name} ✕`, {
      class: "tag",
      "aria-label": `Remove ${name}`,
    });
  return [
    createElement(
      "div",
      { id: "interval", class: "fields" },
      createElement("div", { class: "line" }, Object.keys(SPAN_HOURS).map(renderSpanLink)),
      renderTimeInputs(route),
    ),
    createElement(
      "p",
      { id: "plotted", class: "line" },
      createElement("b", {}, route.source),
      route.plot.map(renderRemoveLink),
    ),
    renderResource(
      useResource("telemetry", [query, span], loadTelemetry, options),
      "the telemetry",
      (telemetry) => renderTelemetry(route, telemetry),
    ),
  ];
}

export function renderPlotView(context) {
  const { route, status } = context;
  const names = status.sources.map(({ name }) => name);
  if (!route.source && names.length === 1)
    navigate({ ...route, source: names[0] }, { isReplacement: true });
  return createElement(
    "div",
    { id: "plot" },
    createElement(
      "section",
      { id: "picker", "aria-label": "Channels" },
      renderSelect(route, "source", "Source", listOptions(names, "Choose")),
      renderInput(route, "match", "Find a channel"),
      route.source && renderChannelPicker(route),
    ),
    createElement(
      "section",
      { id: "plots", "aria-label": "Plots" },
      route.source && route.plot.length
        ? renderPlot(context)
        : createElement(
            "p",
            { class: "empty" },
            `Choose a source, and up to ${MAX_PLOTTED_CHANNELS} channels.`,
          ),
    ),
  );
}
