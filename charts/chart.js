// Strip charts that share one x axis, drawn with plotly.js (the global `Plotly`).
//
// Times are Unix milliseconds, shown in UTC. All text is shown literally. This module has no
// imports, so that the evaluation report can inline it.
//
// A specification has:
//   range    [start, end] of the x axis
//   xAxis    optional: {type: "linear" | "log" | "asinh", scale, title, suffix, ticks: [[value, text]]}.
//            Without it the axis is time, and dragging zooms
//   strips   [{title, subtitle, height, lines, bands, spans, rules, markers, categories, yAxis}]
//   spans, rules   optional: drawn on every strip
// and its parts are:
//   line     {x, y, label, color, isStepped, isDashed, hasPoints, pointLabels}. On a time axis x
//            must be sorted. A y of null or NaN is a gap
//   band     {low, high, label, color}: a range of values; a null bound is open
//   span     {start, end, label, color, isRibbon}: a range of x; a ribbon is a bar along the top
//   rule     {x or y, label, color}: a vertical or horizontal line
//   marker   {x, y, label, color}: a ring
//   categories   [[value, text]]: the y axis of an enumeration
//   yAxis    {type: "linear" | "asinh", scale, min, max, ticks, dataRange}: `min` is always shown,
//            and nothing above `max` is. `dataRange` replaces the lines' own [low, high]
// A color is a key of a theme, an index into its series colors, or "#rrggbb". The legend lists
// each distinct label.

const CHART_THEMES = {
  dark: {
    background: "#090d14", grid: "#232c3a", text: "#a3b2c6", strong: "#ffffff", neutral: "#8796ab",
    CRITICAL: "#ff7468", WARNING: "#ffc247", WATCH: "#6fd7ea", expected: "#5fd39a",
    series: ["#7cc4ff", "#d3b4ff", "#5fd39a", "#ff9f5a", "#f58fc6", "#e3dc6b", "#8fe0d8", "#c9a27e"],
  },
  light: {
    background: "#f7f9fb", grid: "#dfe4ea", text: "#4a5565", strong: "#111824", neutral: "#6b7686",
    CRITICAL: "#d1352b", WARNING: "#b97a00", WATCH: "#0b8398", expected: "#0f8a55",
    series: ["#0b62a4", "#d55e00", "#009e73", "#b0529c", "#b8860b", "#56b4e9", "#6a3d9a", "#a6261e"],
  },
};
const CHART_PRINT_WIDTH = 660; // Pixels that fit A4 and Letter paper.
const CHART_MAX_LABEL_LENGTH = 24; // Of an axis label. The readout shows the whole text.
const CHART_MIN_POINT_SPACING = 5; // Pixels. Samples further apart than this are drawn as dots.
// A limit further from the data than this many data ranges would flatten the line, so the axis
// does not extend to it, and the caption gives its value.
const CHART_MAX_RULE_DISTANCE = 4;

export class StripChart {
  #container;
  #options;
  #specification = null;
  #range = null;
  #figures = [];
  #legend = createChartElement("p", "chart-legend");
  #clock = createChartElement("span", "chart-readout");
  #frame = null;
  #listeners = new AbortController();
  #observer = new ResizeObserver(() => {
    if (!this.#frame?.isPrinting && this.#container.clientWidth !== this.#frame?.width) this.#draw();
  });

  // `options`: `theme` ("light" or "dark"), and `onRangeChange([start, end] or null)`, which is
  // called after the user has zoomed, or with null after a double click has reset the zoom.
  constructor(container, options = {}) {
    this.#container = container;
    this.#options = options;
    container.classList.add("chart");
    container.replaceChildren(this.#legend);
    const { signal } = this.#listeners;
    container.addEventListener("pointermove", (event) => this.#showCursor(event.clientX), { signal });
    container.addEventListener("pointerleave", () => this.#showCursor(NaN), { signal });
    addEventListener("beforeprint", () => this.#draw(true), { signal });
    addEventListener("afterprint", () => this.#draw(), { signal });
    this.#observer.observe(container);
  }

  get range() {
    return this.#range;
  }

  render(specification) {
    this.#specification = specification;
    this.setRange(specification.range);
  }

  setRange(range) {
    this.#range = range;
    this.#container.dataset.range = range.join(" ");
    this.#draw();
  }

  destroy() {
    this.#listeners.abort();
    this.#observer.disconnect();
    this.#setFigureCount(0);
    this.#container.replaceChildren();
  }

  #setFigureCount(count) {
    for (const { element, canvas } of this.#figures.splice(count)) {
      Plotly.purge(canvas);
      element.remove();
    }
    while (this.#figures.length < count) {
      const figure = {
        element: createChartElement("figure"),
        caption: createChartElement("figcaption"),
        readout: createChartElement("output", "chart-readout"),
        canvas: createChartElement("div", "chart-canvas"),
        cursor: createChartElement("div", "chart-cursor"),
      };
      figure.canvas.role = "img";
      figure.element.append(figure.caption, figure.canvas, figure.cursor);
      this.#container.append(figure.element);
      this.#figures.push(figure);
    }
  }

  #draw(isPrinting = false) {
    const width = isPrinting ? CHART_PRINT_WIDTH : this.#container.clientWidth;
    if (!this.#specification || !width) return;
    const { strips, xAxis, spans = [], rules = [] } = this.#specification;
    const fontSize = isPrinting ? 11 : 0.8 * parseFloat(getComputedStyle(this.#container).fontSize);
    const labelLengths = strips.flatMap(({ categories }) => (categories ?? []).map(([, text]) => text.length));
    const labelLength = Math.min(CHART_MAX_LABEL_LENGTH, Math.max(8, ...labelLengths));
    const left = Math.min(0.4 * width, (0.68 * labelLength + 1) * fontSize);
    const frame = {
      isPrinting, width, fontSize, xAxis,
      range: this.#range,
      theme: CHART_THEMES[isPrinting ? "light" : (this.#options.theme ?? "light")],
      margin: { l: left, r: fontSize, t: 4, b: fontSize * (xAxis && !xAxis.title ? 2 : 3.2) },
    };
    this.#frame = frame;
    this.#setFigureCount(strips.length);
    const keys = new Map();
    for (const [index, strip] of strips.entries()) {
      const complete = {
        bands: [], markers: [], ...strip,
        lines: strip.lines.map((line, lineIndex) => ({ color: lineIndex, ...line })),
        spans: [...spans, ...(strip.spans ?? [])],
        rules: [...rules, ...(strip.rules ?? [])],
      };
      this.#drawStrip(this.#figures[index], complete, frame);
      for (const kind of ["lines", "bands", "spans", "rules", "markers"]) {
        for (const part of complete[kind].filter(({ label }) => label && !keys.has(label))) {
          keys.set(part.label, createLegendKey(kind, part, frame.theme));
        }
      }
    }
    this.#legend.replaceChildren(...keys.values(), this.#clock);
    this.#showCursor(NaN);
  }

  #drawStrip(figure, strip, frame) {
    const { traces, layout, notes } = buildPlotlyFigure(strip, frame);
    const subtitle = [strip.subtitle, ...notes].filter(Boolean).join(" · ");
    figure.strip = strip;
    figure.caption.replaceChildren(
      createChartElement("b", "", strip.title), createChartElement("span", "", subtitle), figure.readout,
    );
    figure.canvas.ariaLabel = strip.title;
    figure.cursor.style.height = `${layout.height}px`;
    Plotly.react(figure.canvas, traces, layout, { displayModeBar: false, doubleClick: false, showTips: false, showAxisDragHandles: false });
    if (figure.isListening) return;
    figure.isListening = true;
    figure.canvas.on("plotly_relayout", (change) => {
      const bounds = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
      if (bounds[0] !== undefined) this.#zoomTo(bounds.map(parsePlotlyTime));
    });
    figure.canvas.on("plotly_doubleclick", () => this.#zoomTo(null));
  }

  #zoomTo(range) {
    if (range) range[1] = Math.max(range[1], range[0] + 10);
    this.setRange(range ?? this.#specification.range);
    this.#options.onRangeChange?.(range);
  }

  #showCursor(clientX) {
    if (!this.#frame || this.#frame.xAxis) return;
    const { width, margin, range: [start, end] } = this.#frame;
    const offset = clientX - this.#container.getBoundingClientRect().left;
    const time = start + ((offset - margin.l) / (width - margin.l - margin.r)) * (end - start);
    const isInside = start <= time && time <= end;
    this.#container.style.setProperty("--chart-cursor", isInside ? `${offset}px` : "-100vw");
    this.#clock.textContent = isInside ? `${formatPlotlyTime(time).slice(0, 19)} UTC` : "Times in UTC";
    const tolerance = (CHART_MIN_POINT_SPACING * (end - start)) / width;
    for (const { readout, strip } of this.#figures) {
      const texts = isInside ? strip.lines.map((line) => formatValueAt(line, time, tolerance, strip.categories)) : [];
      readout.textContent = texts.filter(Boolean).join(" / ");
    }
  }
}

function createChartElement(tag, className = "", textContent = "") {
  return Object.assign(document.createElement(tag), { className, textContent });
}

function resolveColor(color, theme) {
  return typeof color === "number" ? theme.series[color % theme.series.length] : (theme[color ?? "neutral"] ?? color);
}

function createLegendKey(kind, part, theme) {
  const color = resolveColor(part.color, theme);
  const swatch = createChartElement("i");
  const styles = {
    lines: { borderTop: `3px ${part.isDashed ? "dashed" : "solid"} ${color}` },
    bands: { height: "0.8em", background: `${color}30`, border: `1px solid ${color}` },
    spans: part.isRibbon ? { height: "0.4em", background: color } : { height: "0.8em", background: `${color}55` },
    rules: "x" in part ? { width: 0, height: "0.9em", borderLeft: `2px dotted ${color}` } : { borderTop: `2px dashed ${color}` },
    markers: { width: "0.8em", height: "0.8em", border: `2px solid ${color}`, borderRadius: "50%" },
  };
  Object.assign(swatch.style, styles[kind]);
  const key = createChartElement("span", "chart-key", part.label);
  key.prepend(swatch);
  return key;
}

// plotly.js reads a number on a date axis in the browser's time zone, and text as it is written.
function formatPlotlyTime(time) {
  return new Date(time).toISOString().slice(0, -1).replace("T", " ");
}

function parsePlotlyTime(text) {
  const [date, time = "00:00"] = text.split(" ");
  return Date.parse(`${date}T${time.length === 2 ? `${time}:00` : time}Z`);
}

// plotly.js interprets some HTML tags and entities in labels.
function escapePlotlyText(text) {
  return String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function formatChartNumber(value) {
  return String(Number.isInteger(value) ? value : Number(value.toPrecision(7)));
}

function findFirstIndexAfter(sortedValues, value) {
  let [low, high] = [0, sortedValues.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    [low, high] = sortedValues[middle] <= value ? [middle + 1, high] : [low, middle];
  }
  return low;
}

// Returns the text of the last sample at `time`, or null in a gap or beyond the data.
function formatValueAt({ x, y, pointLabels }, time, tolerance, categories) {
  let index = findFirstIndexAfter(x, time) - 1;
  if (!Number.isFinite(y[index]) || !Number.isFinite(y[index + 1])) {
    const candidates = [index, index - 1, index + 1];
    index = candidates.find((other) => Number.isFinite(y[other]) && Math.abs(x[other] - time) <= tolerance);
  }
  if (index === undefined) return null;
  return pointLabels?.[index] ?? categories?.find(([code]) => code === y[index])?.[1] ?? formatChartNumber(y[index]);
}

function buildAxisTransform(axis) {
  if (axis?.type === "asinh") return (value) => Math.asinh(value / (axis.scale ?? 1));
  return axis?.type === "log" ? Math.log10 : (value) => value;
}

// A transformed axis is linear to plotly.js, so it needs explicit ticks: 0 and powers of ten.
function buildAxisTicks(axis, transform, maxLength = Infinity) {
  const isTransformed = axis?.type === "asinh" || axis?.type === "log";
  const powers = Array.from({ length: 16 }, (_, index) => (axis?.scale ?? 1e-6) * 10 ** index);
  const defaults = (axis?.type === "log" ? powers : [0, ...powers]).map((value) => [value, formatChartNumber(value)]);
  const ticks = axis?.ticks ?? (isTransformed ? defaults : null);
  if (!ticks) return { tickmode: "auto" };
  const shorten = (text) => (text.length > maxLength ? `${text.slice(0, maxLength / 2)}…${text.slice(1 - maxLength / 2)}` : text);
  return {
    tickmode: "array",
    tickvals: ticks.map(([value]) => transform(value)),
    ticktext: ticks.map(([, text]) => escapePlotlyText(shorten(String(text)))),
  };
}

// Keeps one more point on each side of the range, so that the line reaches the edges.
function clipLine(line, { xAxis, range }) {
  const first = xAxis ? 0 : Math.max(0, findFirstIndexAfter(line.x, range[0]) - 1);
  const end = xAxis ? line.x.length : findFirstIndexAfter(line.x, range[1]) + 1;
  const y = Array.from(line.y.slice(first, end), (value) => (Number.isFinite(value) ? value : null));
  return { ...line, x: Array.from(line.x.slice(first, end)), y, pointLabels: line.pointLabels?.slice(first, end) };
}

// Returns [low, high] of the values to show, or null if there is no sample.
function findValueRange(strip, lines) {
  let [low, high] = [Infinity, -Infinity];
  const include = (value) => {
    if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  };
  for (const line of lines) (strip.yAxis?.dataRange ?? line.y).forEach(include);
  if (low > high) return null;
  strip.bands.flatMap((band) => [band.low, band.high]).forEach(include);
  strip.markers.map((marker) => marker.y).forEach(include);
  const [middle, maxDistance] = [(low + high) / 2, (CHART_MAX_RULE_DISTANCE + 0.5) * (high - low || Infinity)];
  strip.rules.map((rule) => rule.y).filter((y) => Math.abs(y - middle) <= maxDistance).forEach(include);
  include(strip.yAxis?.min);
  return [low, Math.max(low, Math.min(high, strip.yAxis?.max ?? Infinity))];
}

function buildPlotlyFigure(strip, frame) {
  const { theme, range, xAxis, fontSize, margin, width } = frame;
  const toX = xAxis ? buildAxisTransform(xAxis) : formatPlotlyTime;
  const toY = buildAxisTransform(strip.yAxis);
  const isInRange = ({ x }) => range[0] <= x && x <= range[1];
  const lines = strip.lines.map((line) => clipLine(line, frame));
  const markers = strip.markers.filter(isInRange);
  const valueRange = findValueRange({ ...strip, markers }, lines);
  const [low, high] = (valueRange ?? [0, 1]).map(toY);
  const padding = strip.categories?.length ? Math.max(0.4, (high - low) * 0.08) : (high - low) * 0.08 || Math.abs(high) * 0.01 || 1;
  const yRange = [low - padding, high + padding];
  const isRuleVisible = (rule) => ("x" in rule ? isInRange(rule) : yRange[0] <= toY(rule.y) && toY(rule.y) <= yRange[1]);
  const notes = strip.rules
    .filter((rule) => "y" in rule && !isRuleVisible(rule))
    .map((rule) => `${rule.label ?? "line"} at ${formatChartNumber(rule.y)} is off the scale`);

  const traces = lines.flatMap((line) => buildLineTraces(line, frame, toX, toY));
  traces.push({
    mode: "markers", hoverinfo: "skip", cliponaxis: false,
    x: markers.map(({ x }) => toX(x)),
    y: markers.map(({ y }) => toY(y)),
    marker: { symbol: "circle-open", size: fontSize, line: { width: 2.5 }, color: markers.map(({ color }) => resolveColor(color ?? "strong", theme)) },
  });
  const fullWidth = { xref: "paper", x0: 0, x1: 1 };
  const fullHeight = { yref: "paper", y0: 0, y1: 1 };
  const shapes = [
    ...mergeSpans(strip.spans, frame).map(({ start, end, color, isRibbon }) => ({
      type: "rect", layer: "below", ...fullHeight, y0: isRibbon ? 0.95 : 0, x0: toX(start), x1: toX(end),
      fillcolor: resolveColor(color, theme), opacity: isRibbon ? 1 : 0.22, line: { width: 0 },
    })),
    ...strip.bands.map((band) => ({
      type: "rect", layer: "below", ...fullWidth,
      y0: Number.isFinite(band.low) ? toY(band.low) : yRange[0],
      y1: Number.isFinite(band.high) ? toY(band.high) : yRange[1],
      fillcolor: `${resolveColor(band.color, theme)}26`, line: { width: 1, color: resolveColor(band.color, theme) },
    })),
    ...strip.rules.filter(isRuleVisible).map((rule) => ({
      type: "line",
      ...("x" in rule ? { ...fullHeight, x0: toX(rule.x), x1: toX(rule.x) } : { ...fullWidth, y0: toY(rule.y), y1: toY(rule.y) }),
      line: { width: 1.5, dash: "x" in rule ? "dot" : "dash", color: resolveColor(rule.color, theme) },
    })),
  ];
  const axisStyle = { gridcolor: theme.grid, zeroline: false, automargin: false };
  const maxLabelLength = 2 * Math.round((margin.l / fontSize - 1) / 0.68 / 2);
  const yAxis = strip.categories?.length ? { ticks: strip.categories } : strip.yAxis;
  const plotHeight = Math.max(((strip.height ?? 140) * fontSize) / 12.8, Math.min(strip.categories?.length ?? 0, 24) * fontSize * 1.3);
  const layout = {
    width, margin, shapes,
    height: Math.round(plotHeight + margin.t + margin.b),
    showlegend: false,
    dragmode: xAxis ? false : "zoom",
    hovermode: xAxis ? "closest" : false,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: theme.background,
    font: { family: "system-ui, sans-serif", size: fontSize, color: theme.text },
    xaxis: {
      ...axisStyle, ...buildAxisTicks(xAxis, toX),
      type: xAxis ? "linear" : "date",
      range: xAxis ? padRange(range.map(toX)) : range.map(toX),
      nticks: Math.max(3, Math.floor((width - margin.l) / (7 * fontSize))),
      tickangle: 0,
      ticksuffix: escapePlotlyText(xAxis?.suffix ?? ""),
      title: { text: escapePlotlyText(xAxis?.title ?? "") },
    },
    yaxis: {
      ...axisStyle, ...buildAxisTicks(yAxis, toY, maxLabelLength),
      type: "linear", range: yRange, fixedrange: true, exponentformat: "e", minexponent: 6, ticklabelstandoff: 4,
      showticklabels: valueRange !== null,
    },
    annotations: valueRange ? [] : [{ text: "No samples in this interval", xref: "paper", yref: "paper", x: 0.5, y: 0.5, showarrow: false }],
  };
  return { traces, layout, notes };
}

function padRange([start, end]) {
  return [start - 0.02 * (end - start), end + 0.02 * (end - start)];
}

// Returns the line, and dots for the samples that no segment would show.
function buildLineTraces(line, { theme, width, xAxis }, toX, toY) {
  const color = resolveColor(line.color, theme);
  const x = line.x.map((value) => toX(value));
  const y = line.y.map((value) => (value === null ? null : toY(value)));
  const isSparse = line.hasPoints ?? (!line.isDashed && x.length < width / CHART_MIN_POINT_SPACING);
  const isEndpoint = (index) => (y[index - 1] ?? null) === null || (y[index + 1] ?? null) === null;
  const dotIndices = [...y.keys()].filter((index) => y[index] !== null && (isSparse || isEndpoint(index)));
  return [
    {
      x, y, mode: "lines",
      hoverinfo: xAxis && line.pointLabels ? "text" : "skip",
      hovertext: line.pointLabels?.map(escapePlotlyText),
      line: { color, width: 1.6, shape: line.isStepped ? "hv" : "linear", dash: line.isDashed ? "dash" : "solid" },
    },
    { x: dotIndices.map((index) => x[index]), y: dotIndices.map((index) => y[index]), mode: "markers", hoverinfo: "skip", marker: { color, size: 4 } },
  ];
}

// Clips spans to the range, widens each to two pixels, and joins those of one style that touch.
// That bounds the number of shapes by the width.
function mergeSpans(spans, { range, width }) {
  const minDuration = (2 * (range[1] - range[0])) / width;
  const visible = spans.filter(({ start, end }) => end >= range[0] && start <= range[1]);
  const merged = [];
  const lastByStyle = new Map();
  for (const span of visible.sort((left, right) => left.start - right.start)) {
    const start = Math.max(span.start, range[0]);
    const end = Math.max(Math.min(span.end, range[1]), start + minDuration);
    const style = `${span.color} ${span.isRibbon}`;
    const last = lastByStyle.get(style);
    if (last && start <= last.end) last.end = Math.max(last.end, end);
    else lastByStyle.set(style, merged[merged.push({ ...span, start, end }) - 1]);
  }
  return merged;
}
