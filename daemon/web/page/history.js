// Searches of past episodes and of the audit log. Results stay as loaded until the next search.

import { getJson } from "./api.js";
import {
  getFilters,
  hasFilters,
  renderExportButton,
  renderFilters,
  renderPager,
} from "./controls.js";
import { createElement, renderMuted, renderTable } from "./dom.js";
import { renderStateTags } from "./episode_state.js";
import { formatCount, formatElapsed, formatIdentifier, formatUtc, renderBadge } from "./format.js";
import { renderResource, useResource } from "./resources.js";
import { parseOffset, renderLink } from "./route.js";

const PAGE_SIZE = 100;

export const renderTime = (time) => createElement("time", {}, formatUtc(time));

// The episode that a record refers to, by its channel and summary if they are known.
export const renderEpisodeReference = ({ episode_id: id, channel, summary }) => [
  renderLink({ episode: id }, summary ? (channel ?? "whole source") : `episode ${id}`),
  summary && createElement("div", { class: "muted small" }, summary),
];

export function renderAuditTable(entries, { hasSubject = true } = {}) {
  const renderSubject = (entry) => [
    entry.source,
    " · ",
    entry.advisory_id
      ? renderLink({ view: "advisories", advisory: entry.advisory_id }, "advisory")
      : entry.episode_id
        ? renderEpisodeReference(entry)
        : (entry.model_id ?? entry.channels?.join(", ") ?? entry.summary ?? entry.shelf_id),
  ];
  const rows = entries.map((entry) => [
    renderTime(entry.at),
    [entry.who, !entry.identified_by && renderMuted(" (as typed)")],
    [
      formatIdentifier(entry.action),
      entry.verdict,
      entry.name,
      entry.until && `until ${formatUtc(entry.until)}`,
    ]
      .filter(Boolean)
      .join(" "),
    ...(hasSubject ? [renderSubject(entry)] : []),
    entry.why,
  ]);
  return renderTable(
    ["When, UTC", "Who", "Did", ...(hasSubject ? ["To"] : []), "Why"],
    rows,
    "No action matches.",
  );
}

function renderEpisodeTable(episodes) {
  const rows = episodes.map((episode) => [
    renderTime(episode.detected_at),
    renderBadge(episode.severity),
    [episode.source, episode.subsystem].filter(Boolean).join(" · "),
    renderEpisodeReference(episode),
    formatElapsed(episode.start, episode.end),
    renderStateTags(episode),
  ]);
  return renderTable(
    ["Detected, UTC", "Severity", "Source", "Channel", "Lasted", "State"],
    rows,
    "No episode matches.",
  );
}

// `load(query)` returns {count, items}.
function renderSearchView(context, { path, noun, hasStatus, load, renderItems, retention }) {
  const { route } = context;
  const query = { ...getFilters(route), offset: parseOffset(route.offset) };
  const resource = useResource(path, query, () => load(query));
  const renderResults = ({ count, items }) => [
    createElement(
      "div",
      { class: "line spread" },
      createElement("h2", {}, formatCount(count, hasFilters(route) ? `matching ${noun}` : noun)),
      renderPager(route, count, PAGE_SIZE, `${noun}s`),
      createElement(
        "p",
        { class: "buttons" },
        renderMuted(`As of ${formatUtc(resource.loadedAt).slice(11)} UTC`),
        createElement("button", { "data-reload": "" }, "Refresh"),
        renderExportButton(`${path}.csv`, route),
      ),
    ),
    renderItems(items),
    renderPager(route, count, PAGE_SIZE, `${noun}s`),
    createElement("p", { class: "muted small" }, retention),
  ];
  return createElement(
    "div",
    { id: `search:${path}`, class: "search" },
    renderFilters(context, { hasStatus, hasTimes: true }),
    createElement("section", {}, renderResource(resource, `the ${noun}s`, renderResults)),
  );
}

export const renderHistoryView = (context) =>
  renderSearchView(context, {
    path: "episodes",
    noun: "episode",
    hasStatus: true,
    renderItems: renderEpisodeTable,
    retention: "The daemon keeps the newest 100,000 episode messages.",
    async load(query) {
      const response = await getJson("episodes", {
        ...query,
        include_active: true,
        limit: 0,
        recent: PAGE_SIZE,
      });
      return { count: response.recent_count, items: response.recent };
    },
  });

export const renderLogView = (context) =>
  renderSearchView(context, {
    path: "audit",
    noun: "action",
    renderItems: renderAuditTable,
    retention: "The daemon keeps the newest 100,000 actions.",
    async load(query) {
      const { count, actions } = await getJson("audit", { ...query, limit: PAGE_SIZE });
      return { count, items: actions };
    },
  });
