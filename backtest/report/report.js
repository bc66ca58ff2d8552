// The case browser, and the start of the page.

const PAGE_SIZE = 200;
const INITIAL_CHANNEL_COUNT = 3;
const CHANNELS_PER_CLICK = 12;
const ZOOM_FACTOR = 3;
const [MIN_ZOOM_DURATION, MAX_ZOOM_DURATION] = [1000, 500 * 365 * 864e5];
// `shown` is the selected case, with the row, channels and curves of its plots.
// `matching` has the cases of every kind that the other filters select.
const view = { matching: [], cases: [], totalCount: 0, listedCount: 0, shown: null, overview: null, requestId: 0 };
const caseChart = new StripChart(getElement("case-plots"), { onRangeChange: drawCase });
const thresholdChart = new StripChart(getElement("thresholds"), { onRangeChange: drawThresholds });

const getSelectedRow = () => data.rows[getElement("row").value];

function listCases() {
  const source = data.sources[getElement("source").value];
  const query = getElement("search").value.toLowerCase();
  const cases = buildCases(getSelectedRow());
  const matching = cases.filter(
    (item) => (!source || item.source === source.name) && getNamedChannels(item).join("\n").toLowerCase().includes(query),
  );
  const kind = updateKindOptions(matching);
  Object.assign(view, { matching, cases: matching.filter((item) => !kind || getKind(item) === kind), totalCount: cases.length, listedCount: 0 });
  getElement("cases").replaceChildren(view.cases.length ? "" : createElement("p", {}, "Nothing to show."));
  listNextPage();
  showCase(view.cases[0]).then(() => preparePrint(view.cases));
}

// Offers the kinds that `cases` have, and the selected one. Returns that, or "" for all.
function updateKindOptions(cases) {
  const casesByKind = Map.groupBy(cases, getKind);
  const selected = getElement("kind").value;
  const kinds = Object.keys(KINDS).filter((kind) => casesByKind.has(kind) || kind === selected);
  getElement("kind").replaceChildren(
    new Option(`All (${cases.length})`, ""),
    ...kinds.map((kind) => new Option(`${KINDS[kind]} (${casesByKind.get(kind)?.length ?? 0})`, kind)),
  );
  return (getElement("kind").value = selected);
}

function listNextPage() {
  for (const item of view.cases.slice(view.listedCount, (view.listedCount += PAGE_SIZE))) {
    item.button = createElement(
      "button",
      { type: "button", onclick: () => showCase(item) },
      createElement("b", { className: getKind(item) }, KINDS[getKind(item)]),
      formatTime(item.interval[0]),
      createElement("span", {}, [item.source, getNamedChannels(item).join(", ")].filter(Boolean).join(": ")),
    );
    getElement("cases").append(item.button);
  }
  getElement("more").hidden = view.listedCount >= view.cases.length;
  getElement("more").textContent = `Show more (${view.listedCount} of ${view.cases.length} listed)`;
}

async function showCase(item, names = item?.channels.slice(0, INITIAL_CHANNEL_COUNT), range = null) {
  const requestId = ++view.requestId;
  const row = getSelectedRow();
  const source = sourcesByName.get(item?.source ?? data.sources[Number(getElement("source").value)].name);
  const curves = row.curves[source.index];
  const channels = item ? findChannels(source.name, names) : [];
  await Promise.all([...curves, ...channels].map(unpackSeries));
  if (requestId !== view.requestId) return; // Another case was selected during the decompression.

  const spans = buildSpans(source, row);
  view.shown = item && { item, names, channels, curves, spans };
  getElement("case").hidden = !item;
  if (!data.labelled) updateMarks();
  if (item) {
    getElement("cases").querySelector("[aria-current]")?.removeAttribute("aria-current");
    item.button.setAttribute("aria-current", "true");
    getElement("case-title").textContent = formatCaseTitle(item);
    getElement("case-text").textContent = item.text;
    updateChannelControls(source);
    drawCase(range);
  }
  if (view.overview?.curves === curves) return;
  view.overview = { source, curves, spans };
  getElement("threshold-title").textContent = `${row.name} on ${source.name}${curves.length ? "" : ": no scores"}`;
  drawThresholds(null);
}

function updateChannelControls(source) {
  const { item, names } = view.shown;
  const hidden = item.channels.filter((name) => !names.includes(name));
  const next = hidden.slice(0, CHANNELS_PER_CLICK);
  const addChannels = (added) => showCase(item, [...names, ...added], caseChart.range);
  getElement("channel-status").textContent = formatChannelStatus(item, item.channels.length - hidden.length);
  Object.assign(getElement("more-channels"), {
    hidden: !next.length,
    textContent: `Show ${formatCount(next.length, "more channel")}`,
    onclick: () => addChannels(next),
  });
  const others = new Set([...hidden, ...source.channels.map((channel) => channel.name)]).difference(new Set(names));
  const select = getElement("add-channel");
  select.replaceChildren(new Option("Add a channel", ""));
  for (const name of others) select.add(new Option(name, name));
  Object.assign(select, { hidden: !others.size, onchange: () => addChannels([select.value]) });
}

function drawCase(zoomedRange) {
  const { item, channels, curves, spans } = view.shown;
  const range = zoomedRange ?? getInitialRange(item);
  const height = channels.length > 1 ? 90 : 170;
  const strips = [
    ...channels.map((channel) => buildChannelStrip(channel, range, height)),
    ...curves.map((curve) => buildScoreStrip(curve, range, height)),
  ];
  caseChart.render({ range, spans, rules: buildCaseRules(item), strips });
}

function drawThresholds(zoomedRange) {
  const { source, curves, spans } = view.overview;
  const range = zoomedRange ?? [Date.parse(source.start), Date.parse(source.end) + 1];
  thresholdChart.render({ range, spans, strips: curves.map((curve) => buildScoreStrip(curve, range, 150)) });
}

// Zooms around the start of the case if it is in view, since that is what a reviewer examines.
function zoomCase(factor) {
  const [start, end] = caseChart.range;
  const [caseStart] = view.shown.item.interval;
  const centre = factor < 1 && start < caseStart && caseStart < end ? caseStart : (start + end) / 2;
  const duration = Math.min(Math.max((end - start) * factor, MIN_ZOOM_DURATION), MAX_ZOOM_DURATION);
  drawCase([centre - duration / 2, centre + duration / 2]);
}

function updateMarks() {
  getElement("mark-status").textContent = formatMarkStatus(getSelectedRow());
  getElement("save-labels").disabled = !marks.size;
  const item = view.shown?.item;
  if (!item) return;
  const kind = getKind(item);
  for (const button of getElement("marks").children) button.ariaPressed = String(button.value === kind);
  Object.assign(item.button.firstChild, { className: kind, textContent: KINDS[kind] });
  getElement("case-title").textContent = formatCaseTitle(item);
}

function connectMarks() {
  loadMarks();
  getElement("save-labels").onclick = saveLabels;
  for (const button of getElement("marks").children) {
    button.onclick = () => {
      toggleMark(view.shown.item.episode, button.value);
      updateMarks();
      updateKindOptions(view.matching);
    };
  }
}

function startPage() {
  const ranks = data.rows.map((row) => row.figures.f05 ?? Number(row.name !== data.baseline));
  getElement("row").append(...data.rows.map((row, index) => new Option(row.name, index)));
  getElement("row").value = ranks.indexOf(Math.max(...ranks));
  getElement("source").append(new Option("All", ""), ...data.sources.map((source, index) => new Option(source.name, index)));
  for (const id of ["row", "kind", "source", "search"]) getElement(id).oninput = listCases;
  getElement("more").onclick = listNextPage;
  getElement("zoom-in").onclick = () => zoomCase(1 / ZOOM_FACTOR);
  getElement("zoom-out").onclick = () => zoomCase(ZOOM_FACTOR);
  getElement("zoom-reset").onclick = () => drawCase(null);
  const startPrint = () => drawPrintedCases(getSelectedRow(), view.cases, view.totalCount);
  addEventListener("beforeprint", startPrint);
  addEventListener("afterprint", removePrintedCases);
  // A preview of print styles sends no `beforeprint`.
  matchMedia("print").addEventListener("change", ({ matches }) => (matches ? startPrint() : removePrintedCases()));
  if (data.labelled) drawCumulative();
  else connectMarks();
  drawSweep();
  listCases();
}

startPage();
