// The report's data, and helpers for its other scripts. Names are inserted only as text.

const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const sourcesByName = new Map(data.sources.map((source, index) => [source.name, { ...source, index }]));

const formatTime = (time) => new Date(time).toISOString().slice(0, 19).replace("T", " ");
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function formatDuration(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const [size, unit] = units.find(([unitSeconds]) => seconds >= unitSeconds) ?? units.at(-1);
  return `${Number((seconds / size).toFixed(1))} ${unit}`;
}

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function getAlarmInterval(episode) {
  const detectedAt = Date.parse(episode.detected_at);
  return [detectedAt, Math.max(detectedAt, Date.parse(episode.end))];
}
