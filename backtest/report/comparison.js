// The charts that compare the rows: the threshold sweep, and cumulative F0.5.

const COMPARISON_HEIGHT = 240;
// Beyond this fraction of the time in alarm, alarms merge and their count misleads.
const MAX_PLOTTED_FRACTION_IN_ALARM = 0.25;

function getRowStyle(row) {
  const isBaseline = row.name === data.baseline;
  const color = data.rows.filter((other) => other.name !== data.baseline).indexOf(row);
  return { label: row.name, color: isBaseline ? "neutral" : color };
}

function formatSweepPoint(row, point) {
  const outcome = data.labelled
    ? `${point.caught} caught, ${point.false} false, F0.5 ${point.f05.toFixed(2)}`
    : `${formatCount(point.episodes, "alarm")}, ${point.episodes_per_month.toFixed(2)} a month`;
  return `${row.name} ×${point.scale}, ${point.isReplayed ? "replayed" : "estimated"}: ${outcome}`;
}

function drawSweep() {
  const getX = (point) => (data.labelled ? point.false_per_month : point.scale);
  const getY = (point) => (data.labelled ? point.caught : point.episodes_per_month);
  const [lines, markers] = [[], []];
  for (const row of data.rows) {
    const style = getRowStyle(row);
    const estimates = row.sweep.map((point) => ({ ...point, isReplayed: point.scale === 1 }));
    estimates.splice(0, estimates.findLastIndex((point) => point.scale < 1 && point.share_in_alarm > MAX_PLOTTED_FRACTION_IN_ALARM) + 1);
    const replays = [{ scale: 1, ...row.figures }, ...row.replayed_thresholds].map((point) => ({ ...point, isReplayed: true }));
    // Each replay is also a line of one point, which gives it a hover text.
    for (const points of [estimates, ...replays.map((point) => [point])]) {
      const pointLabels = points.map((point) => formatSweepPoint(row, point));
      lines.push({ ...style, x: points.map(getX), y: points.map(getY), pointLabels });
    }
    markers.push(...replays.map((point) => ({ x: getX(point), y: getY(point), color: style.color })));
  }
  const toTicks = (values, prefix) => values.map((value) => [value, `${prefix}${value}`]);
  const xAxis = data.labelled
    ? { type: "asinh", scale: 0.1, title: "False alarms a month", ticks: toTicks([0, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000], "") }
    : { type: "log", title: "Threshold factor", ticks: toTicks([0.5, 1, 2, 4, 8, 16], "×") };
  const range = data.labelled ? [0, Math.max(1, ...lines.flatMap((line) => line.x))] : [1 / 3, 16];
  const title = data.labelled ? "Anomalies caught" : "Alarms a month";
  new StripChart(getElement("sweep")).render({ range, xAxis, strips: [{ title, height: COMPARISON_HEIGHT, lines, markers, yAxis: { min: 0 } }] });
}

function drawCumulative() {
  const x = data.rows[0].cumulative.map((point) => Date.parse(point.time));
  const lines = data.rows.map((row) => ({ ...getRowStyle(row), x, y: row.cumulative.map((point) => point.f05), hasPoints: false }));
  const strip = { title: "F0.5", height: COMPARISON_HEIGHT, lines, yAxis: { min: 0 } };
  new StripChart(getElement("cumulative")).render({ range: [x[0], Math.max(x.at(-1), x[0] + 1000)], strips: [strip] });
}
