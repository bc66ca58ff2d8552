// The active episodes, grouped, beside the details of the selected one.

import { getJson } from "./api.js";
import { getFilters, hasFilters, renderFilters, renderPager, renderSelect } from "./controls.js";
import { renderDetail } from "./detail.js";
import { createElement, renderMuted, renderNote } from "./dom.js";
import { isUnanswered, renderStateTags } from "./episode_state.js";
import {
  SEVERITIES,
  formatCount,
  formatIdentifier,
  formatInteger,
  formatUtc,
  renderBadge,
} from "./format.js";
import { groupEpisodes } from "./groups.js";
import { renderResource, useResource } from "./resources.js";
import { navigate, parseOffset, renderLink, renderLocalLink } from "./route.js";
import { createSelection } from "./selection.js";

const ROWS_PER_PAGE = 100;
const GROUPS_PER_PAGE = 20;
// The rows shown of a group. Few, so that it cannot push another group's alarm off the screen.
const PREVIEW_COUNTS = { unanswered: 3, answered: 1 };
const ONLY_GROUP_PREVIEW_COUNTS = { unanswered: 20, answered: 20 };
const RECENT_COUNT = 10;
const MAX_LISTED_SUBSYSTEMS = 6;
const GROUPINGS = [
  ["", "Incident"],
  ["source", "Source"],
  ["subsystem", "Subsystem"],
  ["none", "Nothing"],
];

async function loadActiveEpisodes(filters, previous) {
  const { version, columns, rows } = await getJson("active", {
    ...filters,
    version: previous?.version,
  });
  if (!rows) return previous;
  const episodes = rows.map((row) => {
    const episode = {};
    columns.forEach((column, index) => (episode[column] = row[index]));
    return episode;
  });
  return { version, episodes };
}

function renderEpisodeRow(episode, route, selection) {
  const id = episode.episode_id;
  const needsAnswer = selection && isUnanswered(episode);
  const classes = [
    "episode",
    episode.severity,
    needsAnswer && "unanswered",
    episode.in_alarm && "in-alarm",
  ];
  const subject = episode.channel ?? "whole source";
  return createElement(
    "div",
    { id: `row:${id}`, class: "row" },
    selection?.renderCheckbox(id, [episode], `Select ${episode.source} ${subject}`),
    renderLocalLink(
      { ...route, episode: id, zoom: null, chart_from: null, chart_to: null },
      [
        createElement(
          "span",
          { class: "line" },
          renderBadge(episode.severity),
          createElement("b", {}, subject),
          createElement(
            "time",
            { class: "muted small", title: formatUtc(episode.detected_at) },
            formatUtc(episode.detected_at).slice(5, 16),
          ),
        ),
        createElement(
          "span",
          { class: "line small" },
          [episode.source, episode.subsystem, formatIdentifier(episode.change)]
            .filter(Boolean)
            .join(" · "),
          needsAnswer && createElement("span", { class: "tag new" }, "needs an answer"),
          !selection && !episode.acknowledged && renderMuted("not acknowledged"),
          renderStateTags(episode),
          selection?.isOutdated(episode) &&
            createElement("span", { class: "caution" }, "notified again since you selected it"),
        ),
      ],
      {
        id: `episode:${id}`,
        class: classes.filter(Boolean).join(" "),
        "aria-current": id === route.episode && "true",
      },
    ),
  );
}

function renderGroup(group, route, selection, previewCounts) {
  const { key, title, filters, episodes, unanswered, answered, first } = group;
  if (episodes.length === 1) return renderEpisodeRow(first, route, selection);
  const groupRoute = { ...route, ...filters, group: "none", offset: null, checked: null };
  const preview = [
    ...unanswered.slice(0, previewCounts.unanswered),
    ...answered.slice(0, previewCounts.answered),
  ];
  const subsystems = [...group.subsystemCounts].sort((left, right) => right[1] - left[1]);
  const hasSubsystems = route.group !== "subsystem" && subsystems.some(([name]) => name !== "none");
  const renderSubsystem = ([subsystem, count]) =>
    renderLink({ ...groupRoute, subsystem }, `${subsystem} ${formatInteger(count)}`);
  const renderSeverityCount = (severity) =>
    group.severityCounts.has(severity) &&
    createElement(
      "span",
      { class: `count ${severity}` },
      `${formatInteger(group.severityCounts.get(severity))} ${severity}`,
    );
  return createElement(
    "div",
    { id: `group:${key}`, class: "group", role: "group", "aria-label": title },
    createElement(
      "div",
      { id: `heading:${key}`, class: "row heading" },
      selection.renderCheckbox(`group:${key}`, episodes, `Select all of ${title}`),
      createElement(
        "div",
        {},
        createElement(
          "p",
          { class: "line" },
          createElement("b", {}, title),
          SEVERITIES.map(renderSeverityCount),
        ),
        createElement(
          "p",
          { class: "small" },
          `${formatInteger(unanswered.length)} unanswered · ${formatInteger(group.inAlarmCount)} in alarm`,
        ),
        createElement(
          "p",
          { class: "small muted" },
          `First to alarm: ${first.channel ?? "whole source"}`,
          group.tiedCount > 0 && ` (with ${formatCount(group.tiedCount, "other")})`,
          `, ${formatUtc(first.detected_at)}`,
        ),
        hasSubsystems &&
          createElement(
            "p",
            { class: "line small" },
            subsystems.slice(0, MAX_LISTED_SUBSYSTEMS).map(renderSubsystem),
            subsystems.length > MAX_LISTED_SUBSYSTEMS &&
              renderLink(
                { ...groupRoute, group: "subsystem" },
                `all ${subsystems.length} subsystems`,
              ),
          ),
      ),
    ),
    preview.map((episode) => renderEpisodeRow(episode, route, selection)),
    preview.length < episodes.length &&
      renderLink(
        groupRoute,
        `${formatInteger(episodes.length - preview.length)} more: list all ${formatInteger(episodes.length)}`,
        { id: `more:${key}`, class: "more" },
      ),
  );
}

function renderActiveList({ route, status, canAct }, episodes) {
  if (!episodes.length) {
    const emptyText = status.sources.length
      ? "No episode is active."
      : "No telemetry has arrived yet.";
    return renderNote(hasFilters(route) ? "No active episode matches the filters." : emptyText);
  }
  const selection = createSelection(route, episodes, canAct);
  const { ranked, groups } = groupEpisodes(episodes, route.group);
  if (!route.episode)
    navigate({ ...route, episode: ranked[0].episode_id }, { isReplacement: true });
  const [items, pageSize, noun] = groups
    ? [groups, GROUPS_PER_PAGE, "groups"]
    : [ranked, ROWS_PER_PAGE, "episodes"];
  const page = items.slice(parseOffset(route.offset)).slice(0, pageSize);
  const previewCounts = items.length > 1 ? PREVIEW_COUNTS : ONLY_GROUP_PREVIEW_COUNTS;
  return [
    selection.renderToolbar(renderPager(route, items.length, pageSize, noun)),
    page.map((item) =>
      groups
        ? renderGroup(item, route, selection, previewCounts)
        : renderEpisodeRow(item, route, selection),
    ),
  ];
}

export function renderEpisodesView(context) {
  const { route, totals } = context;
  const filters = getFilters(route);
  const revision = totals?.version;
  const active = useResource(
    "active",
    filters,
    (previous) => loadActiveEpisodes(filters, previous),
    { refreshMs: 200, revision },
  );
  const recent = useResource(
    "recent",
    filters,
    () => getJson("episodes", { ...filters, limit: 0, recent: RECENT_COUNT }),
    { refreshMs: 5000, revision },
  );
  const renderRecent = ({ recent: episodes, recent_count: count }) => {
    const activeIds = new Set(active.data?.episodes.map((episode) => episode.episode_id));
    return count
      ? [
          episodes
            .filter((episode) => !activeIds.has(episode.episode_id))
            .map((episode) => renderEpisodeRow(episode, route, null)),
          count > episodes.length &&
            renderLink(
              { view: "history", ...filters },
              `${formatInteger(count - episodes.length)} more in the history`,
              { class: "more" },
            ),
        ]
      : renderNote("None.");
  };
  return createElement(
    "div",
    { id: "episodes" },
    renderFilters(
      context,
      { hasStatus: true },
      renderSelect(route, "group", "Group by", GROUPINGS),
    ),
    createElement(
      "section",
      { id: "list", "aria-label": "Episodes" },
      createElement(
        "div",
        { id: "active" },
        renderResource(active, "the active episodes", ({ episodes }) =>
          renderActiveList(context, episodes),
        ),
      ),
      createElement(
        "div",
        { id: "recent" },
        createElement("h3", {}, "Closed"),
        renderResource(recent, "the closed episodes", renderRecent),
      ),
    ),
    createElement(
      "section",
      { id: "detail", "aria-label": "Selected episode" },
      route.episode
        ? renderDetail(context)
        : createElement("p", { class: "empty" }, "No episode is selected."),
    ),
  );
}
