// Advisories: slow changes for the daily review.

import { getJson } from "./api.js";
import { renderChart } from "./charts.js";
import {
  createElement,
  renderFormButton,
  renderMuted,
  renderNote,
  renderTag,
  renderWarning,
} from "./dom.js";
import { formatDate, formatIdentifier } from "./format.js";
import { MAX_PLOTTED_CHANNELS } from "./plot.js";
import { renderResource, useResource } from "./resources.js";
import { navigate, renderLink } from "./route.js";

const REFRESH_MS = 10_000;
const RECENT_COUNT = 50;
const STATISTIC_NAMES = {
  level: "daily mean",
  amplitude: "daily standard deviation",
  noise: "daily noise",
  duty_cycle: "daily duty cycle",
  counter_rate: "daily increase",
};
const DAY_MS = 86_400_000;

export const getAdvisoryPath = (id) => `advisories/${encodeURIComponent(id)}`;

const renderTags = (advisory) => [
  advisory.close_reason && renderTag(formatIdentifier(advisory.close_reason)),
  advisory.acknowledged && renderTag("✓ acknowledged"),
];

function renderAdvisoryRow(advisory, route) {
  const { advisory_id: id, source, channel, kind, limit_reached_at: limitReachedAt } = advisory;
  return renderLink(
    { view: "advisories", recent: route.recent, advisory: id },
    [
      createElement(
        "span",
        { class: "line" },
        createElement("b", {}, channel),
        renderMuted(formatIdentifier(kind)),
      ),
      createElement(
        "span",
        { class: "line small" },
        source,
        renderMuted(
          formatDate(advisory.detected_at),
          advisory.close_reason && ` to ${formatDate(advisory.updated_at)}`,
        ),
        limitReachedAt &&
          !advisory.close_reason &&
          renderWarning(`limit by about ${formatDate(limitReachedAt)}`),
        renderTags(advisory),
      ),
    ],
    { id: `advisory:${id}`, class: "episode", "aria-current": id === route.advisory && "true" },
  );
}

// The samples over the chart's days, with the channels that they were compared with.
function buildPlotRoute(advisory, days) {
  const related = advisory.reference === "relation" ? advisory.compared_with : [];
  const channels = new Set([advisory.channel, ...related, ...advisory.channels]);
  return {
    view: "plot",
    source: advisory.source,
    plot: [...channels].slice(0, MAX_PLOTTED_CHANNELS),
    from: new Date((days[0] ?? Date.parse(advisory.start)) - DAY_MS).toISOString(),
    to: new Date((days.at(-1) ?? Date.parse(advisory.updated_at)) + DAY_MS).toISOString(),
  };
}

function renderAdvisory({ advisory, series }, canAct) {
  const x = series.time.map(Date.parse);
  const subject = { advisory: advisory.advisory_id, notification: advisory.notification };
  const attributes = { "data-heading": advisory.summary };
  const strip = {
    title: `${advisory.channel}: ${STATISTIC_NAMES[advisory.kind]}`,
    subtitle: advisory.unit,
    height: 300,
    yAxis: { dataRange: series.value_range },
    lines: [
      { x, y: series.value, label: "measured" },
      { x, y: series.expected, label: "expected", color: "expected", isDashed: true },
    ],
    rules: [
      { x: Date.parse(advisory.detected_at), label: "detected", color: "strong" },
      ...(advisory.limit === null ? [] : [{ y: advisory.limit, label: "limit", color: "WARNING" }]),
    ],
  };
  return [
    createElement(
      "div",
      { class: "line" },
      createElement("h2", {}, `${advisory.source} · ${advisory.channel}`),
      renderTags(advisory),
    ),
    createElement("p", { class: "summary" }, advisory.summary),
    renderNote(
      `Began about ${formatDate(advisory.start)} · detected ${formatDate(advisory.detected_at)}`,
      ` · ${advisory.close_reason ? "closed" : "values of"} ${formatDate(advisory.updated_at)}`,
      ` · ${advisory.advisory_id}`,
    ),
    createElement(
      "p",
      { class: "buttons" },
      canAct &&
        advisory.state !== "closed" && [
          !advisory.acknowledged &&
            renderFormButton("acknowledgeAdvisory", "Acknowledge", subject, attributes),
          renderFormButton("acceptAdvisory", "Accept as normal", subject, attributes),
        ],
      renderLink(buildPlotRoute(advisory, x), "Plot the samples"),
    ),
    x.length > 1 && renderChart({ range: [x[0], x.at(-1)], strips: [strip] }),
  ];
}

export function renderAdvisoriesView({ route, canAct }) {
  const options = { refreshMs: REFRESH_MS };
  const recentCount = parseInt(route.recent) || RECENT_COUNT;
  const list = useResource(
    "advisories",
    recentCount,
    () => getJson("advisories", { recent: recentCount }),
    options,
  );
  const renderRows = (advisories) =>
    advisories.length
      ? advisories.map((advisory) => renderAdvisoryRow(advisory, route))
      : renderNote("None.");
  const renderLists = ({ open, recent }) => {
    if (!route.advisory && open.length)
      navigate({ ...route, advisory: open[0].advisory_id }, { isReplacement: true });
    return [
      createElement("h3", {}, `Open (${open.length})`),
      renderRows(open),
      createElement("h3", {}, "Closed"),
      renderRows(recent),
      recent.length === recentCount &&
        renderLink({ ...route, recent: 2 * recentCount }, "List older ones"),
    ];
  };
  const detail =
    route.advisory &&
    useResource(
      "advisory",
      route.advisory,
      () => getJson(getAdvisoryPath(route.advisory)),
      options,
    );
  return createElement(
    "div",
    { id: "advisories" },
    createElement(
      "section",
      { id: "picker", "aria-label": "Advisories" },
      renderResource(list, "the advisories", renderLists),
    ),
    createElement(
      "section",
      { id: `detail:${route.advisory}`, "aria-label": "Selected advisory" },
      detail
        ? renderResource(detail, "the advisory", (data) => renderAdvisory(data, canAct))
        : createElement(
            "p",
            { class: "empty" },
            "Advisories are slow changes, for the daily review.",
          ),
    ),
  );
}
