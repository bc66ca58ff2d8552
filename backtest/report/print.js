// In print, every case of the list replaces the browser, each with a plot of its first channel.

const MAX_PRINTED_PLOTS = 100; // Drawing blocks the print dialog, at about 0.1 s a plot.
const PRINTED_PLOT_HEIGHT = 100;
let printedCharts = null;

const findPrintedChannel = (item) => findChannels(item.source, item.channels.slice(0, 1))[0];

// The `beforeprint` event cannot wait for decompression, so that is done in advance.
function preparePrint(cases) {
  return Promise.all([...new Set(cases.slice(0, MAX_PRINTED_PLOTS).map(findPrintedChannel))].filter(Boolean).map(unpackSeries));
}

function drawPrintedCases(row, cases, totalCount) {
  if (printedCharts) return;
  const plotRemark = cases.length > MAX_PRINTED_PLOTS ? ` The first ${MAX_PRINTED_PLOTS} have a plot: filter the list to print others.` : "";
  const selection = cases.length < totalCount ? `${cases.length} of ${totalCount}, as filtered on screen.` : `All ${totalCount}.`;
  const container = getElement("printed-cases");
  container.replaceChildren(
    createElement("h2", {}, `${data.labelled ? "Events and episodes" : "Episodes"} of ${row.name}`),
    createElement("p", { className: "note" }, selection + plotRemark),
  );
  printedCharts = cases.flatMap((item, index) => {
    const names = getNamedChannels(item);
    const article = createElement(
      "article", {},
      createElement("h3", { className: getKind(item) }, formatCaseTitle(item)),
      createElement("p", {}, item.text),
      createElement("p", { className: "note" }, names.length ? `Channels: ${names.join(", ")}` : item.event ? "The label names no channel. The plot shows the one that changed most." : ""),
    );
    container.append(article);
    const channel = index < MAX_PRINTED_PLOTS && findPrintedChannel(item);
    if (!channel?.columns) return [];
    const chart = new StripChart(article.appendChild(createElement("div", {})));
    const range = getInitialRange(item);
    const spans = buildSpans(sourcesByName.get(item.source), row);
    chart.render({ range, spans, rules: buildCaseRules(item), strips: [buildChannelStrip(channel, range, PRINTED_PLOT_HEIGHT)] });
    return chart;
  });
}

function removePrintedCases() {
  for (const chart of printedCharts ?? []) chart.destroy();
  printedCharts = null;
  getElement("printed-cases").replaceChildren();
}
