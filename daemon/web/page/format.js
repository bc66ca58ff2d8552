// Formatting of numbers, times and severities.

import { createElement } from "./dom.js";

export const SEVERITIES = ["CRITICAL", "WARNING", "WATCH"];
const SEVERITY_ICONS = { CRITICAL: "■", WARNING: "▲", WATCH: "●" };
const DURATION_UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];

export const renderSeverityIcon = (severity) =>
  createElement("span", { "aria-hidden": "true" }, `${SEVERITY_ICONS[severity]} `);
export const renderBadge = (severity) =>
  createElement("span", { class: `badge ${severity}` }, renderSeverityIcon(severity), severity);
export const formatIdentifier = (name) => name.replaceAll("_", " ");
export const formatInteger = (quantity) => quantity.toLocaleString("en");
export const formatCount = (quantity, noun) =>
  `${formatInteger(quantity)} ${noun}${quantity === 1 ? "" : "s"}`;

export function formatNumber(value, digits = 7) {
  if (value === null) return "–";
  const magnitude = Math.abs(value);
  if (magnitude >= 1e12 || (magnitude > 0 && magnitude < 1e-5))
    return value.toExponential(digits - 1);
  return String(magnitude >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
}

export const formatReading = ({ value, text, unit }, digits) =>
  text ?? (value === null ? "–" : `${formatNumber(value, digits)} ${unit ?? ""}`.trim());

export const formatUtc = (time) =>
  time === null ? "–" : new Date(time).toISOString().slice(0, 19).replace("T", " ");

export const formatDate = (time) => formatUtc(time).slice(0, 10);

// Returns the symbol and the seconds of the largest unit that fits in `seconds`.
export const findDurationUnit = (seconds) =>
  DURATION_UNITS.find(([, length]) => seconds >= length) ?? DURATION_UNITS.at(-1);

export function formatDuration(seconds) {
  const [unit, size] = findDurationUnit(seconds);
  return `${Number((Math.max(0, seconds) / size).toFixed(size > 60 ? 1 : 0))} ${unit}`;
}

export const formatElapsed = (startTime, endTime) =>
  formatDuration((new Date(endTime) - new Date(startTime)) / 1000);

export const sumValues = (numbers) => numbers.reduce((total, value) => total + value, 0);
