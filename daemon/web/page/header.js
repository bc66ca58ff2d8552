// The banner, tabs, windows and tiles: connection state, health and the counts of episodes.

import { createElement, renderFormButton, updateChildren } from "./dom.js";
import {
  SEVERITIES,
  formatCount,
  formatDuration,
  formatElapsed,
  formatInteger,
  formatUtc,
  renderSeverityIcon,
  sumValues,
} from "./format.js";
import { renderLink } from "./route.js";
import { describeWindow } from "./shelves.js";
import { countMonitored, countUnmonitored, describeProblem, isOverBudget } from "./sources.js";

const LAG_WARNING_SECONDS = 10;
const IDLE_NOTICE_SECONDS = 5;
const MAX_LIVE_IDLE_SECONDS = 60;
const MAX_LISTED_ITEMS = 2; // Of problems and of windows. A link leads to the rest.

const getElement = (id) => document.getElementById(id);

// A null `value` is unknown, which must not look like zero.
function renderTile(route, className, value, label, detail, isCurrent = false) {
  return renderLink(
    route,
    [
      createElement("b", {}, value === null ? "?" : formatInteger(value)),
      createElement(
        "span",
        {},
        createElement("strong", {}, label),
        createElement("small", {}, detail),
      ),
    ],
    {
      class: `tile ${value === null ? "notice" : value ? className : ""}`,
      "aria-current": isCurrent && "true",
    },
  );
}

function renderTiles({ route, status: { sources }, totals }, view) {
  const renderFilterTile = (filter, ...content) => {
    const isCurrent =
      view === "episodes" && Object.entries(filter).every(([key, value]) => route[key] === value);
    const kept = view === "episodes" ? { episode: route.episode, group: route.group } : {};
    return renderTile({ ...kept, ...(!isCurrent && filter) }, ...content, isCurrent);
  };
  const renderSeverityTile = (severity) =>
    renderFilterTile(
      { severity },
      severity,
      totals?.unanswered[severity] ?? null,
      [renderSeverityIcon(severity), severity],
      "unanswered",
    );
  const worstInAlarm = SEVERITIES.find((severity) => totals?.in_alarm[severity]);
  return [
    SEVERITIES.map(renderSeverityTile),
    renderFilterTile(
      { status: "in_alarm" },
      `outlined ${worstInAlarm}`,
      totals ? sumValues(Object.values(totals.in_alarm)) : null,
      "In alarm",
      worstInAlarm
        ? `${formatInteger(totals.in_alarm[worstInAlarm])} ${worstInAlarm}`
        : "answered or not",
    ),
    renderTile(
      { view: "sources" },
      "notice",
      sumValues(sources.map(countUnmonitored)),
      "Not watched",
      `${formatInteger(sumValues(sources.map(countMonitored)))} watched`,
    ),
    renderTile(
      { view: "sources" },
      "notice",
      sources.filter(isOverBudget).length,
      "Over budget",
      `of ${formatCount(sources.length, "source")}`,
    ),
  ];
}

function renderTruncatedList(texts, noun, route) {
  return [
    texts.slice(0, MAX_LISTED_ITEMS).map((text) => createElement("span", {}, text)),
    texts.length > MAX_LISTED_ITEMS && renderLink(route, `All ${formatCount(texts.length, noun)}`),
  ];
}

function describeBanner({ status, statusError }) {
  if (statusError?.status === 401)
    return ["unauthorized", "SIGNED OUT", "Nothing is shown without a token."];
  if (statusError) {
    const ageNotice = status
      ? `What you see is from ${formatUtc(status.now)} UTC and is not live.`
      : "";
    return [
      "disconnected",
      "NO CONTACT WITH THE DAEMON",
      `${ageNotice} ${statusError.status ? statusError.message : "Trying again."}`,
    ];
  }
  // Gaps in coverage can be many and lasting, so they must not displace another kind.
  const problems = (status?.problems ?? [])
    .toSorted((left, right) => (left.kind === "coverage") - (right.kind === "coverage"))
    .map(describeProblem);
  if (status?.behind >= LAG_WARNING_SECONDS)
    problems.unshift(`Behind the broker for ${formatDuration(status.behind)}`);
  const list = renderTruncatedList(
    problems.map((text) => `▲ ${text}`),
    "problem",
    { view: "sources" },
  );
  if (status && !status.healthy) return ["unhealthy", "THE DAEMON IS NOT MONITORING", list];
  return problems.length ? ["degraded", null, list] : ["live"];
}

function describeIntake({ now, connected, healthy, behind, problems, sources }) {
  const heardAt = Math.max(0, ...sources.map(({ heard_at }) => new Date(heard_at)));
  const idleSeconds = (new Date(now) - heardAt) / 1000;
  const age =
    heardAt && idleSeconds > IDLE_NOTICE_SECONDS
      ? ` · last sample ${formatElapsed(heardAt, now)} ago`
      : "";
  const [state] = [
    ["No telemetry", !connected || problems.some(({ kind }) => kind === "intake")],
    ["Not monitoring", !healthy],
    ["Catching up", behind >= LAG_WARNING_SECONDS],
    ["Waiting", idleSeconds > MAX_LIVE_IDLE_SECONDS],
    ["Live", true],
  ].find(([, applies]) => applies);
  return [`${state}${age}`, createElement("time", { class: "muted" }, `${formatUtc(now)} UTC`)];
}

function renderWindows({ now, sources }) {
  const texts = sources.flatMap(({ name, shelves }) =>
    shelves
      .filter(({ start }) => new Date(start) <= new Date(now))
      .map(
        (shelf) =>
          `Window on ${name} shelves ${describeWindow(shelf)} until ${formatUtc(shelf.until).slice(0, 16)} UTC (${[shelf.who, shelf.why].filter(Boolean).join(": ")})`,
      ),
  );
  return renderTruncatedList(texts, "active window", { view: "shelves" });
}

function renderSession({ status, statusError, statusLoadedAt }) {
  const user = status?.user;
  const clock =
    status &&
    (statusError
      ? `Silent for ${formatDuration((Date.now() - statusLoadedAt) / 1000)}`
      : describeIntake(status));
  return [
    createElement("span", { id: "clock" }, clock),
    status &&
      createElement(
        "button",
        { id: "report", "data-download": "report", title: "Download the last 12 hours" },
        "Shift report",
      ),
    user?.name &&
      createElement("b", { id: "user" }, user.name, user.role === "viewer" && " (viewer)"),
    user?.role
      ? user.identified_by !== "proxy" && createElement("button", { id: "sign-out" }, "Sign out")
      : renderFormButton("signIn", "Sign in"),
  ];
}

// `tabs` is a list of [view name, label].
export function renderHeader(context, tabs, view) {
  const { status, totals } = context;
  const [condition, headline, explanation] = describeBanner(context);
  document.body.dataset.condition = condition;
  updateChildren(getElement("banner"), headline && createElement("b", {}, headline), explanation);
  const unansweredCount = sumValues(Object.values(totals?.unanswered ?? {}));
  document.title = `${headline ? `${headline} · ` : unansweredCount ? `(${unansweredCount}) ` : ""}Midwatch`;
  const advisoryCount = sumValues(
    (status?.sources ?? []).map((source) => source.open_advisories - source.acknowledged_advisories),
  );
  const renderCount = (name) =>
    name === "advisories" &&
    advisoryCount > 0 && [
      " ",
      createElement("span", { class: "tag", title: "not acknowledged" }, advisoryCount),
    ];
  updateChildren(
    getElement("tabs"),
    tabs.map(([name, text]) =>
      renderLink({ view: name }, [text, renderCount(name)], {
        "aria-current": name === view && "page",
      }),
    ),
  );
  updateChildren(getElement("session"), renderSession(context));
  updateChildren(getElement("windows"), status && renderWindows(status));
  updateChildren(getElement("tiles"), status && renderTiles(context, view));
}
