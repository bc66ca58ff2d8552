// Connects the API's series to the shared chart component. A view has at most one chart.

import { StripChart } from "./charts/chart.js";
import { createElement } from "./dom.js";
import { formatCount } from "./format.js";
import { navigate, parseRoute } from "./route.js";

let library; // A promise. The library is large, so it loads only when a chart is first shown.
let requested = null;
let mounted = null;
let isPointerDown = false;

addEventListener(
  "pointerdown",
  ({ target }) => (isPointerDown = Boolean(target.closest("#chart"))),
);
for (const type of ["pointerup", "pointercancel"])
  addEventListener(type, () => (isPointerDown = false));

function loadLibrary() {
  return (library ??= new Promise((resolve, reject) => {
    const script = createElement("script", { src: "page/charts/plotly.js" });
    script.onload = resolve;
    script.onerror = () => reject(script.remove());
    document.head.append(script);
  }));
}

// Returns the element that `updateChart` draws in. Zooming stores the range in any `rangeKeys`.
export function renderChart(specification, rangeKeys) {
  requested = { specification, rangeKeys };
  return createElement("div", { id: "chart", "data-opaque": "" });
}

// Call after each rendering. It redraws only if the specification has changed.
export async function updateChart() {
  const [element, request] = [document.getElementById("chart"), requested];
  if (mounted && mounted.element !== element) {
    mounted.chart.destroy();
    mounted = null;
  }
  if (!element) return;
  try {
    await loadLibrary();
  } catch {
    library = undefined;
    element.replaceChildren(
      createElement("p", { class: "failure" }, "▲ Could not load the chart library."),
    );
    return;
  }
  if (request !== requested || !element.isConnected || isPointerDown) return;
  const onRangeChange = (range) => {
    if (!requested.rangeKeys) return;
    const bounds = requested.rangeKeys.map((key, index) => [
      key,
      range && new Date(range[index]).toISOString(),
    ]);
    navigate({ ...parseRoute(), ...Object.fromEntries(bounds) });
  };
  mounted ??= { element, chart: new StripChart(element, { theme: "dark", onRangeChange }) };
  const text = JSON.stringify(request.specification);
  if (text !== mounted.text) mounted.chart.render(request.specification);
  mounted.text = text;
}

export const buildEpisodeSpan = ({ start, end, severity }) => ({
  start: Date.parse(start),
  end: Date.parse(end),
  label: `${severity} episode`,
  color: severity,
});

export function buildChannelStrip({
  name,
  unit,
  description,
  time,
  value,
  words,
  limits,
  on_change,
  unusable_count,
}) {
  const buildRules = ({ low, high, severity, condition }) =>
    [low, high]
      .filter((bound) => bound !== null)
      .map((y) => ({
        y,
        color: severity,
        label: `${severity} limit${condition ? ` if ${condition}` : ""}`,
      }));
  const omission =
    unusable_count > 0 &&
    `${formatCount(unusable_count, "sample")} invalid or not finite, not drawn`;
  return {
    title: name,
    subtitle: [unit, description, omission].filter(Boolean).join(" · "),
    height: 90,
    lines: [{ x: time, y: value, isStepped: words.length > 0 || on_change }],
    categories: words,
    rules: limits.flatMap(buildRules),
  };
}

// A gross fault scores hundreds of times the threshold, which a linear axis would flatten.
export function buildScoreStrip({ detector, time, score, threshold }) {
  const lastThreshold = threshold.findLast(Number.isFinite) || 1;
  const decades = Math.floor(Math.log10(Math.max(lastThreshold, ...score) / lastThreshold));
  const powers = [0, 1, 2, 3].map((index) => index * Math.ceil(decades / 3));
  const ticks = powers.map((power) => [
    lastThreshold * 10 ** power,
    `${power > 4 ? `1e${power}` : 10 ** power}×`,
  ]);
  return {
    title: `${detector} score`,
    subtitle: decades > 0 ? "axis in multiples of its threshold" : "against its threshold",
    height: 90,
    lines: [
      { x: time, y: score, color: 1 },
      {
        x: time,
        y: threshold,
        label: "threshold",
        color: "WARNING",
        isStepped: true,
        isDashed: true,
      },
    ],
    yAxis: decades > 0 ? { type: "asinh", scale: lastThreshold / 4, ticks } : { min: 0 },
  };
}
