// Converts packed series to the strips of the chart component, for one time range.

const MAX_DRAWN_POINTS = 3000; // For one line. Beyond this, each time bucket keeps its extremes.
const MAX_SCORE_FACTOR = 4; // Of the threshold. A higher score is drawn at this, to keep that visible.
const MAX_AXIS_LABEL_LENGTH = 16; // Longer state names may be shortened, so the caption lists them.

// Sets `series.columns`: the time, sample index and segment of each point, and then its values.
async function unpackSeries(series) {
  if (series.columns) return;
  const { count, packed } = series;
  const bytes = await new Response(
    new Blob([decodeBase64(packed)]).stream().pipeThrough(new DecompressionStream("deflate")),
  ).arrayBuffer();
  const table = new Float64Array(bytes);
  const columns = Array.from({ length: 5 }, (_, index) => table.subarray(index * count, (index + 1) * count));
  for (const deltas of columns.slice(0, 3)) {
    for (let index = 1; index < count; index++) deltas[index] += deltas[index - 1];
  }
  series.columns = columns;
}

// Uint8Array.fromBase64 is too recent for the browsers of the people that a report is sent to.
function decodeBase64(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return bytes;
}

// Returns the times to draw, the values of each column with a null at each gap, and a remark.
function selectPoints({ columns: [time, sampleIndex, segment, ...valueColumns] }, [start, end]) {
  let [first, stop] = [findFirstIndexAfter(time, start - 1), findFirstIndexAfter(time, end)];
  // A neighbour outside the range lets the line reach the edge, unless a gap separates them.
  if (first > 0 && segment[first - 1] === segment[first]) first--;
  if (stop > 0 && segment[stop - 1] === segment[stop]) stop++;
  let indices = Array.from({ length: stop - first }, (_, offset) => first + offset);
  if (indices.length > MAX_DRAWN_POINTS) {
    const [value] = valueColumns;
    const bucketDuration = (2 * (end - start)) / MAX_DRAWN_POINTS;
    const buckets = Map.groupBy(indices, (index) => Math.floor((time[index] - start) / bucketDuration));
    indices = [...buckets.values()].flatMap((bucket) => {
      const low = bucket.reduce((best, index) => (value[index] < value[best] ? index : best));
      const high = bucket.reduce((best, index) => (value[index] > value[best] ? index : best));
      return low === high ? [low] : [Math.min(low, high), Math.max(low, high)];
    });
  }
  const sampleCount = stop > first ? sampleIndex[stop - 1] - sampleIndex[first] + 1 : 0;
  const isComplete = sampleCount <= indices.length;
  const rows = indices.flatMap((index, rank) =>
    rank && segment[index] !== segment[indices[rank - 1]] ? [{ index: indices[rank - 1], isGap: true }, { index }] : [{ index }],
  );
  return {
    x: rows.map(({ index }) => time[index]),
    values: valueColumns.map((column) => rows.map(({ index, isGap }) => (isGap ? null : column[index]))),
    remark: isComplete ? "" : `the extremes of ${formatCount(sampleCount, "sample")}`,
  };
}

function buildChannelStrip(channel, range, height) {
  const { x, values, remark } = selectPoints(channel, range);
  const strip = { title: channel.name, height, lines: [{ x, y: values[0], color: 0 }] };
  const remarks = [channel.unit, remark];
  if (channel.categories.length) {
    const codes = [...new Set(values[0])].filter((code) => code !== null).sort((left, right) => left - right);
    const names = codes.map((code) => channel.categories[code]);
    strip.categories = [...names.entries()];
    Object.assign(strip.lines[0], { isStepped: true, y: values[0].map((code) => (code === null ? null : codes.indexOf(code))) });
    if (names.some((name) => name.length > MAX_AXIS_LABEL_LENGTH)) remarks.push(`from the top: ${names.toReversed().join("; ")}`);
  }
  return { ...strip, subtitle: remarks.filter(Boolean).join(" · ") };
}

function buildScoreStrip(curve, range, height) {
  const { x, values: [score, threshold] } = selectPoints(curve, range);
  const max = MAX_SCORE_FACTOR * Math.max(0, ...threshold) || Infinity;
  const cappedScore = score.map((value) => (value === null ? null : Math.min(value, max)));
  return {
    title: `${curve.detector} score`,
    subtitle: score.some((value) => value > max) ? `capped at ${MAX_SCORE_FACTOR} times the threshold` : "",
    height,
    yAxis: { min: 0 },
    lines: [
      { x, y: cappedScore, pointLabels: score.map((value) => value?.toPrecision(4)), label: "score", color: "neutral" },
      { x, y: threshold, label: "threshold", color: "CRITICAL", isStepped: true, isDashed: true },
    ],
  };
}

function buildSpans(source, row) {
  const isFromSource = (item) => item.source === source.name;
  const events = data.events.filter(isFromSource).flatMap((event) => event.spans.map((span) => span.map(Date.parse)));
  const episodes = row.episodes.filter(isFromSource).map(getAlarmInterval);
  return [
    ...events.map(([start, end]) => ({ start, end, label: "event", color: "WARNING" })),
    ...episodes.map(([start, end]) => ({ start, end, label: "episode", color: "CRITICAL", isRibbon: true })),
  ];
}
