// The daemon's problems, and each source's coverage, false-alarm budget and models.

import { getJson } from "./api.js";
import { useChannelPage } from "./channels.js";
import { renderInput, renderPager } from "./controls.js";
import {
  createElement,
  renderFormButton,
  renderMuted,
  renderTable,
  renderTag,
  renderWarning,
} from "./dom.js";
import {
  formatElapsed,
  formatCount,
  formatDuration,
  formatNumber,
  formatReading,
  formatIdentifier,
  formatUtc,
  sumValues,
} from "./format.js";
import { renderTime } from "./history.js";
import { renderResource, useResource } from "./resources.js";
import { renderLink } from "./route.js";

const CHANNELS_PER_PAGE = 200;
const REFRESH_MS = 2000;
const PROBLEM_LABELS = {
  coverage: "Not monitored",
  delivery: "Alarm delivery",
  intake: "Telemetry intake",
  state: "Stored state",
  stuck: "Main loop",
  trainer: "Training",
};

const getProblemLabel = (kind) => PROBLEM_LABELS[kind] ?? kind[0].toUpperCase() + kind.slice(1);
export const describeProblem = ({ kind, text }) => `${getProblemLabel(kind)}: ${text}`;

// The number of a source's channels with this coverage that no limit checks either.
const countUnchecked = (source, coverage) =>
  source.coverage[coverage] - source.limit_checked[coverage];
const countLimitsOnly = (source) =>
  sumValues(["warming_up", "input", "excluded"].map((coverage) => source.limit_checked[coverage]));
export const countMonitored = (source) => source.coverage.watched + countLimitsOnly(source);

// Inputs and excluded channels are unmonitored by configuration, so they are not counted.
export const countUnmonitored = (source) =>
  countUnchecked(source, "warming_up") + source.coverage.stale + source.over_cap.length;

export const isOverBudget = (source) => source.episodes_this_month > source.budget;

function renderMonitored(source) {
  const limitsOnlyCount = countLimitsOnly(source);
  return [
    formatCount(countMonitored(source), "channel"),
    limitsOnlyCount > 0 &&
      createElement("div", {}, renderMuted(`${limitsOnlyCount} by limits only`)),
  ];
}

function renderUnmonitored(source) {
  const parts = Object.entries({
    stale: source.coverage.stale,
    ...Object.fromEntries(
      ["warming_up", "input", "excluded"].map((coverage) => [
        coverage,
        countUnchecked(source, coverage),
      ]),
    ),
  })
    .filter(([, channelCount]) => channelCount)
    .map(([reason, channelCount]) => `${channelCount} ${formatIdentifier(reason)}`);
  if (source.over_cap.length) parts.push("some over the cap");
  return countUnmonitored(source) ? renderWarning(parts.join(", ")) : parts.join(", ") || "–";
}

function describeWarmup({ warmup_left: seconds }) {
  if (seconds === null) return "not known yet";
  return seconds > 0 ? `about ${formatDuration(seconds)} of telemetry left` : "nearly done";
}

function renderBudget(source) {
  const usage = `${source.episodes_this_month} of ${formatNumber(source.budget)}`;
  const meter = createElement("meter", {
    value: source.episodes_this_month,
    max: source.budget,
    "aria-hidden": "true",
  });
  return [meter, isOverBudget(source) ? renderWarning(usage) : usage];
}

function renderModelStatus(source) {
  const age =
    source.model_data_end &&
    source.time &&
    `${formatElapsed(source.model_data_end, source.time)} old`;
  return [
    source.model ? `${age}${source.pinned ? ", pinned" : ""}` : "none yet",
    source.backlog > 0 &&
      createElement(
        "div",
        {},
        renderWarning(`${formatCount(source.backlog, "sample")} await scoring`),
      ),
    source.fit_problem && createElement("div", {}, renderWarning(source.fit_problem)),
  ];
}

function renderRejects() {
  const resource = useResource("rejects", null, () => getJson("rejects"), {
    refreshMs: REFRESH_MS,
  });
  const renderRow = (reject) => [
    renderTime(reject.at),
    reject.topic,
    [reject.reason, createElement("div", { class: "muted" }, reject.detail)],
    createElement("code", {}, reject.payload),
  ];
  return renderResource(resource, "the rejected messages", ({ rejects }) =>
    renderTable(["When, UTC", "Topic", "Reason", "Payload"], rejects.map(renderRow), "None."),
  );
}

export function renderSourcesView(context) {
  const { route, status } = context;
  if (route.source) return renderSourceView(context);
  const rows = status.sources.map((source) => [
    renderLink({ view: "sources", source: source.name }, source.name),
    [
      source.heard_at ? `${formatElapsed(source.heard_at, status.now)} ago` : "–",
      createElement("div", { class: "muted small" }, renderTime(source.time)),
    ],
    renderMonitored(source),
    renderUnmonitored(source),
    source.coverage.warming_up
      ? `${formatCount(source.coverage.warming_up, "channel")}: ${describeWarmup(source)}`
      : "–",
    renderBudget(source),
    renderModelStatus(source),
  ]);
  const headers = [
    "Source",
    "Heard",
    "Watched",
    "Not watched",
    "Warm-up",
    "Budget spent, 30 days",
    "Model",
  ];
  const problemRows = status.problems.map(({ kind, text, since }) => [
    renderTime(since),
    getProblemLabel(kind),
    text,
  ]);
  return createElement(
    "section",
    { id: "sources" },
    problemRows.length > 0 &&
      createElement(
        "div",
        { id: "problems" },
        createElement("h2", {}, "Problems"),
        renderTable(["Since, UTC", "Kind", "Problem"], problemRows),
      ),
    createElement("h2", {}, "Sources"),
    renderTable(headers, rows, "No telemetry has arrived yet."),
    createElement(
      "p",
      { class: "muted small" },
      "Every learned episode counts against the false-alarm budget until it is marked as an anomaly.",
    ),
    createElement("h2", {}, "Rejected messages"),
    createElement("p", { class: "muted small" }, "The newest 20 for each reason."),
    renderRejects(),
  );
}

function renderModelsTable(source, models, canAct) {
  const rows = models.map((record) => {
    const subject = { source: source.name, model: record.model_id };
    const isPinned = record.pinned;
    return [
      [record.model_id, record.current && renderTag(isPinned ? "in use, pinned" : "in use")],
      `${formatUtc(record.data_start).slice(0, 16)} to ${formatUtc(record.data_end).slice(0, 16)}`,
      record.detectors.join(", "),
      record.verdict,
      canAct &&
        renderFormButton(...(isPinned ? ["unpin", "Unpin"] : ["pin", "Pin"]), subject, {
          "data-heading": `${source.name}: ${record.model_id}`,
        }),
    ];
  });
  return renderTable(
    ["Model", "Learned from", "Detectors", "Verdict", ""],
    rows,
    "None has been fitted yet.",
  );
}

function renderChannelsTable(route, source) {
  const renderCoverage = (channel) => {
    const text =
      channel.coverage === "warming_up"
        ? `warming up: ${describeWarmup(channel)}`
        : channel.coverage;
    const isUnmonitored =
      channel.coverage === "stale" ||
      (channel.coverage === "warming_up" && !channel.watched_by.length);
    return isUnmonitored ? renderWarning(text) : text;
  };
  const rows = source.channels.map((channel) => [
    [
      renderLink({ view: "plot", source: source.name, plot: channel.name }, channel.name),
      channel.description && createElement("div", { class: "muted small" }, channel.description),
    ],
    channel.subsystem ?? "–",
    channel.watched_by.join(", ") || "–",
    renderCoverage(channel),
    formatReading(channel),
    renderTime(channel.time),
  ]);
  return [
    renderPager(route, source.channel_count, CHANNELS_PER_PAGE, "channels"),
    renderTable(
      ["Channel", "Subsystem", "Watched by", "Coverage", "Newest value", "At"],
      rows,
      "No channel matches.",
    ),
  ];
}

function renderSourceView({ route, canAct }) {
  const options = { refreshMs: REFRESH_MS, subject: route.source };
  const status = useChannelPage(route, CHANNELS_PER_PAGE, options);
  const models = useResource(
    "models",
    route.source,
    () => getJson("models", { source: route.source }),
    options,
  );
  const renderSource = (source) => [
    createElement(
      "p",
      {},
      "Budget spent in 30 days: ",
      renderBudget(source),
      source.step && ` · grid step ${formatDuration(source.step)}`,
      ` · next retraining ${formatUtc(source.next_fit)}`,
    ),
    source.fit_problem && createElement("p", {}, renderWarning(source.fit_problem)),
    source.over_cap.length > 0 &&
      createElement(
        "p",
        {},
        renderWarning(`Rejected by caps.channels: ${source.over_cap.join(", ")}`),
      ),
    createElement("h3", {}, "Detectors"),
    renderTable(
      ["Detector", "Score", "Threshold"],
      source.detectors.map(({ name, score, threshold }) => [
        name,
        formatNumber(score, 3),
        formatNumber(threshold, 3),
      ]),
      "None is scoring yet.",
    ),
    createElement("h3", {}, "Models"),
    renderResource(models, "the models", (response) =>
      renderModelsTable(source, response.models, canAct),
    ),
    createElement("h3", {}, "Channels, unwatched first"),
    renderInput(route, "match", "Find a channel"),
    renderChannelsTable(route, source),
  ];
  return createElement(
    "section",
    { id: "source" },
    createElement("h2", {}, route.source),
    renderResource(status, "the source", renderSource),
  );
}
