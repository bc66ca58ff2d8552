// Planned windows, shelved episodes and marks.

import { getJson } from "./api.js";
import { renderPager } from "./controls.js";
import { createElement, renderFormButton, renderNote, renderTable, renderTag } from "./dom.js";
import { renderEpisodeReference, renderTime } from "./history.js";
import { renderResource, useResource } from "./resources.js";
import { parseOffset } from "./route.js";

const PAGE_SIZE = 100;
const REFRESH_MS = 3000;

export const describeWindow = ({ channels }) =>
  channels.includes("*") ? "every channel" : channels.join(", ");

function renderList(route, path, offsetKey, headers, renderRow, emptyText) {
  const query = { limit: PAGE_SIZE, offset: parseOffset(route[offsetKey]) };
  const resource = useResource(path, query, () => getJson(path, query), { refreshMs: REFRESH_MS });
  const renderPage = ({ count, [path]: entries }) => [
    renderPager(route, count, PAGE_SIZE, path, offsetKey),
    renderTable(headers, entries.map(renderRow), count ? "" : emptyText),
  ];
  return createElement(
    "div",
    { id: `list:${path}` },
    renderResource(resource, `the ${path}`, renderPage),
  );
}

export function renderShelvesView({ route, status, canAct }) {
  const renderShelf = (shelf) => [
    shelf.source,
    shelf.episode_id ? renderEpisodeReference(shelf) : describeWindow(shelf),
    [renderTime(shelf.start), new Date(shelf.start) > new Date(status.now) && renderTag("planned")],
    renderTime(shelf.until),
    shelf.who,
    shelf.why,
    canAct &&
      renderFormButton(
        "removeShelf",
        "Remove",
        { shelf: shelf.shelf_id },
        { "data-heading": `${shelf.source}: ${shelf.summary ?? describeWindow(shelf)}` },
      ),
  ];
  const renderMark = (mark) => [
    mark.source,
    renderEpisodeReference(mark),
    [mark.verdict, mark.name && ` “${mark.name}”`],
    mark.who,
    mark.why,
    canAct &&
      renderFormButton(
        "unmark",
        "Undo",
        { episode: mark.episode_id },
        { "data-heading": `${mark.source}: ${mark.summary ?? mark.episode_id}` },
      ),
  ];
  return createElement(
    "section",
    { id: "shelves" },
    createElement(
      "div",
      { class: "line spread" },
      createElement("h2", {}, "Shelves"),
      canAct && renderFormButton("planWindow", "Plan a window", {}, { class: "primary" }),
    ),
    renderNote(
      "A shelved episode is still recorded and listed, but notifies nobody. Every shelf expires.",
    ),
    renderList(
      route,
      "shelves",
      "offset",
      ["Source", "Covers", "From, UTC", "Until, UTC", "Who", "Why", ""],
      renderShelf,
      "Nothing is shelved.",
    ),
    createElement("h2", {}, "Marks"),
    renderList(
      route,
      "marks",
      "marks_offset",
      ["Source", "Episode", "Verdict", "Who", "Why", ""],
      renderMark,
      "Nothing is marked.",
    ),
  );
}
