// Marks of episodes as real or not, and the label file that is made from them.

const STORAGE_PREFIX = "midwatch-mark:";
// A spreadsheet evaluates a cell, or converts it to a number, date or boolean, unless it starts
// with a letter and is no month or boolean. A leading apostrophe prevents that; `--labels` ignores it.
const CONVERTIBLE_TEXT = /^\P{L}|^(true|false)$|^(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\s,./-]*\d/iu;

// An episode that is the same in two rows, or in two reports, has one mark.
const getMarkKey = ({ source, detected_at, end, channels }) => JSON.stringify([source, detected_at, end, channels]);
const marks = new Map();
let isStorageAvailable = true;

// A browser can deny storage to a local file. Marks then last until the page is closed.
function useStorage(action) {
  try {
    action(localStorage);
  } catch {
    isStorageAvailable = false;
  }
}

function loadMarks() {
  useStorage((storage) => {
    for (const key of data.rows.flatMap((row) => row.episodes.map(getMarkKey))) {
      const mark = storage.getItem(STORAGE_PREFIX + key);
      if (mark) marks.set(key, mark);
    }
  });
}

// Sets `mark`, or clears it if the episode already has it.
function toggleMark(episode, mark) {
  const key = getMarkKey(episode);
  if (marks.get(key) === mark) marks.delete(key);
  else marks.set(key, mark);
  useStorage((storage) => (marks.has(key) ? storage.setItem(STORAGE_PREFIX + key, mark) : storage.removeItem(STORAGE_PREFIX + key)));
}

function formatMarkStatus(row) {
  const kinds = row.episodes.map((episode) => getKind({ episode }));
  const [real, notReal, unmarked] = ["real", "not_real", "unmarked"].map((kind) => kinds.filter((other) => other === kind).length);
  return [
    `${real} real, ${notReal} not real, ${unmarked} not marked.`,
    unmarked ? "With the saved file as --labels, an episode that is not marked real counts as false." : "",
    isStorageAvailable ? "" : "This browser does not store marks: save them before closing the page.",
  ].join(" ");
}

function formatLabelFile() {
  const episodes = new Map(data.rows.flatMap((row) => row.episodes.map((episode) => [getMarkKey(episode), episode])));
  const findMarked = (mark) =>
    [...episodes].filter(([key]) => marks.get(key) === mark).map(([, episode]) => (
      { episode, source: episode.source, interval: [Date.parse(episode.start), getAlarmInterval(episode)[1]] }
    ));
  const quoteText = (text) => `"${CONVERTIBLE_TEXT.test(text) ? "'" : ""}${text.replaceAll('"', '""')}"`;
  const formatRows = ({ episode }, id, category) => {
    const end = Date.parse(episode.end) >= Date.parse(episode.detected_at) ? episode.end : episode.detected_at;
    return (episode.channels.length ? episode.channels : [""]).map((channel) =>
      [quoteText(episode.source), id, episode.start, end, quoteText(channel), category, quoteText(episode.summary)].join(","),
    );
  };
  const rows = [
    "source,id,start,end,channel,category,remarks",
    // Real episodes that overlap are one event, or else one fault would be caught several times.
    ...groupOverlapping(findMarked("real")).flatMap((group, index) => group.flatMap((item) => formatRows(item, `event-${index + 1}`, "Anomaly"))),
    ...findMarked("not_real").flatMap((item, index) => formatRows(item, `false-${index + 1}`, "False alarm")),
  ];
  return `\ufeff${rows.join("\r\n")}\r\n`; // Without the byte order mark, Excel does not assume UTF-8.
}

function saveLabels() {
  const href = URL.createObjectURL(new Blob([formatLabelFile()], { type: "text/csv" }));
  createElement("a", { href, download: "marked-labels.csv" }).click();
}
