// Fields and pagers. A field with `data-route` stores its value under that key of the route.

import { encodeParameters } from "./api.js";
import { createElement } from "./dom.js";
import { SEVERITIES, formatInteger } from "./format.js";
import { parseOffset, renderLink, renderLocalLink } from "./route.js";

const FILTER_KEYS = [
  "source",
  "subsystem",
  "channel",
  "severity",
  "status",
  "text",
  "from",
  "to",
  "incident",
];
const STATUSES = {
  unanswered: "Unanswered",
  in_alarm: "In alarm",
  normal: "Back to normal",
  acknowledged: "Acknowledged",
  shelved: "Shelved",
};

export const getFilters = (route) =>
  Object.fromEntries(FILTER_KEYS.filter((key) => route[key]).map((key) => [key, route[key]]));
export const hasFilters = (route) => FILTER_KEYS.some((key) => route[key]);

const renderLabel = (key, text, control) =>
  createElement("label", { id: `label:${key}`, class: `field-${key}` }, text, control);

export const renderInput = (route, key, label, attributes = {}) =>
  renderLabel(
    key,
    label,
    createElement("input", {
      "data-route": key,
      type: "search",
      value: route[key],
      autocomplete: "off",
      ...attributes,
    }),
  );

// `options` is a list of [value, text].
export function renderSelect(route, key, label, options) {
  const isListed = !route[key] || options.some(([value]) => value === route[key]);
  const renderOption = ([value, text]) =>
    createElement("option", { value, selected: value === route[key] && "" }, text);
  const allOptions = isListed ? options : [...options, [route[key], route[key]]];
  return renderLabel(
    key,
    label,
    createElement(
      "select",
      { "data-route": key, "aria-label": label },
      allOptions.map(renderOption),
    ),
  );
}

export const listOptions = (names, emptyText = "All") => [
  ["", emptyText],
  ...names.map((name) => [name, name]),
];

export const renderTimeInputs = (route) =>
  [
    ["from", "From, UTC"],
    ["to", "To, UTC"],
  ].map(([key, label]) =>
    renderInput(route, key, label, { type: "text", placeholder: "2030-03-17 18:00" }),
  );

export function renderFilters(
  { route, status, totals },
  { hasStatus, hasTimes },
  ...extraControls
) {
  const subsystems = (totals?.subsystems ?? []).map((name) =>
    createElement("option", { value: name }),
  );
  const unfiltered = {
    ...route,
    offset: null,
    ...Object.fromEntries(FILTER_KEYS.map((key) => [key, null])),
  };
  return createElement(
    "div",
    { id: "filters", class: "fields", role: "search" },
    renderInput(route, "text", "Text"),
    renderSelect(route, "source", "Source", listOptions(status.sources.map(({ name }) => name))),
    renderInput(route, "subsystem", "Subsystem", { list: "subsystems" }),
    createElement("datalist", { id: "subsystems" }, subsystems),
    renderInput(route, "channel", "Channel", { placeholder: "bus_*" }),
    renderSelect(route, "severity", "Severity", listOptions(SEVERITIES)),
    hasStatus && renderSelect(route, "status", "State", [["", "All"], ...Object.entries(STATUSES)]),
    hasTimes && renderTimeInputs(route),
    route.incident && renderInput(route, "incident", "Incident"),
    extraControls,
    renderLink({ ...unfiltered, checked: null }, "Clear filters", {
      id: "clear",
      class: !hasFilters(route) && "invisible",
    }),
  );
}

export const renderExportButton = (path, route) =>
  createElement(
    "button",
    { "data-download": `${path}?${encodeParameters(getFilters(route))}` },
    "Export CSV",
  );

// States which part of a list is shown, and links to the other parts.
export function renderPager(route, count, pageSize, noun, key = "offset") {
  const offset = parseOffset(route[key]);
  if (!offset && count <= pageSize) return null;
  const lastOffset = Math.max(0, Math.ceil(count / pageSize) - 1) * pageSize;
  const renderStep = (text, target) =>
    target === offset
      ? createElement("span", { class: "muted" }, text)
      : renderLocalLink({ ...route, [key]: target || null }, text);
  const range =
    offset < count
      ? [offset + 1, Math.min(count, offset + pageSize)].map(formatInteger).join(" to ")
      : "None";
  return createElement(
    "nav",
    { class: "pager line", "aria-label": `Pages of ${noun}` },
    createElement("b", {}, `${range} of ${formatInteger(count)} ${noun}`),
    renderStep("First", 0),
    renderStep("Previous", Math.min(lastOffset, Math.max(0, offset - pageSize))),
    renderStep("Next", Math.min(lastOffset, offset + pageSize)),
    renderStep("Last", lastOffset),
  );
}
