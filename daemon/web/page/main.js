// Renders the page from the route and the loaded resources, and handles the operator's input.

import { renderAdvisoriesView } from "./advisories.js";
import { describeError, downloadFile, getJson, signIn, signOut } from "./api.js";
import { updateChart } from "./charts.js";
import { updateChildren } from "./dom.js";
import { renderEpisodesView } from "./episodes.js";
import { openForm, showNotice } from "./forms.js";
import { renderHeader } from "./header.js";
import { renderHistoryView, renderLogView } from "./history.js";
import { renderPlotView } from "./plot.js";
import {
  discardUnrequestedResources,
  reloadResources,
  setChangeListener,
  useResource,
} from "./resources.js";
import { buildHref, navigate, parseRoute } from "./route.js";
import { describeCheckedEpisodes, toggleCheckbox } from "./selection.js";
import { renderShelvesView } from "./shelves.js";
import { renderSimilarView } from "./similar.js";
import { renderSourcesView } from "./sources.js";

const POLL_INTERVAL_MS = 1000;
const TYPING_DELAY_MS = 300;
const VIEWS = {
  episodes: { label: "Episodes", renderView: renderEpisodesView },
  sources: { label: "Sources", renderView: renderSourcesView },
  shelves: { label: "Shelves", renderView: renderShelvesView },
  log: { label: "Log", renderView: renderLogView },
  history: { label: "History", renderView: renderHistoryView },
  plot: { label: "Plot", renderView: renderPlotView },
  advisories: { label: "Advisories", renderView: renderAdvisoriesView },
  similar: { renderView: renderSimilarView },
};

const main = document.getElementById("view");
let context = {};
let typingTimer;

async function loadTotals(previous) {
  const totals = await getJson("active", { rows: false, version: previous?.version }, false);
  return totals.unanswered ? totals : previous;
}

function renderPage() {
  const route = parseRoute();
  if (route.token) return consumeToken(route);
  const options = { refreshMs: POLL_INTERVAL_MS };
  const status = useResource(
    "status",
    null,
    () => getJson("status", { lists: false }, false),
    options,
  );
  const totals = useResource("totals", null, loadTotals, options);
  context = {
    route,
    status: status.data,
    statusError: status.error,
    statusLoadedAt: status.loadedAt,
    totals: totals.error && !status.error ? undefined : totals.data,
    canAct: status.data?.user.role !== "viewer",
  };
  const view = Object.hasOwn(VIEWS, route.view) ? route.view : "episodes";
  renderHeader(
    context,
    Object.entries(VIEWS).flatMap(([name, { label }]) => (label ? [[name, label]] : [])),
    view,
  );
  updateChildren(main, status.data && VIEWS[view].renderView(context));
  discardUnrequestedResources();
  updateChart();
}

async function consumeToken({ token, ...route }) {
  history.replaceState(null, "", buildHref(route));
  await signIn(token).catch(() => {}); // The page then simply offers "Sign in".
  reloadResources();
}

function moveSelection(offset) {
  const rows = [...document.querySelectorAll("a.episode")];
  const current = rows.includes(document.activeElement)
    ? document.activeElement
    : rows.find((row) => row.ariaCurrent);
  const next = rows[rows.indexOf(current) + offset];
  next?.focus();
  next?.click();
}

// A new filter clears the checked episodes, so that no action covers one that it hides.
function storeField({ dataset, value }) {
  clearTimeout(typingTimer);
  const route = parseRoute();
  if ((route[dataset.route] ?? "") === value) return;
  const checked = dataset.route === "group" ? route.checked : null;
  navigate({ ...route, [dataset.route]: value, offset: null, checked }, { isReplacement: true });
}

document.addEventListener("click", (event) => {
  const target = event.target.closest("a, button");
  if (!target || event.ctrlKey || event.metaKey || event.shiftKey) return;
  const { dataset } = target;
  if (target.id === "sign-out") {
    signOut();
    reloadResources();
  } else if ("keepsChecked" in dataset) {
    event.preventDefault();
    navigate({ ...parseRoute(target.hash), checked: context.route.checked });
    renderPage(); // At once, so that the next key cannot act on the previous episode.
  } else if ("reload" in dataset) {
    reloadResources();
  } else if (dataset.download) {
    downloadFile(dataset.download).catch((error) =>
      showNotice("Nothing was exported", describeError(error)),
    );
  } else if (dataset.form) {
    const { subject, heading } =
      "checked" in dataset
        ? describeCheckedEpisodes()
        : { subject: JSON.parse(dataset.subject), heading: dataset.heading };
    openForm(dataset.form, subject, {
      status: context.status,
      heading,
      onSubmitted: reloadResources,
    });
  }
});

document.addEventListener("keydown", (event) => {
  const isTyping = event.target.closest("dialog, select, input:not([type=checkbox])");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const offset = {
    j: 1,
    k: -1,
    ...(event.target.closest("#list") && { ArrowDown: 1, ArrowUp: -1 }),
  }[event.key];
  const control =
    [...main.querySelectorAll("[aria-keyshortcuts]")].find(
      (button) => button.ariaKeyShortcuts === event.key,
    ) ??
    (event.key === "x" ? document.getElementById(`check:${context.route.episode}`) : null) ??
    document.getElementById("tabs").children[Number(event.key) - 1];
  if (!offset && !control) return;
  event.preventDefault();
  if (offset) moveSelection(offset);
  else control.click();
});

main.addEventListener("input", ({ target }) => {
  clearTimeout(typingTimer);
  if (target.type === "search") typingTimer = setTimeout(storeField, TYPING_DELAY_MS, target);
});
main.addEventListener("change", ({ target }) => {
  if (target.type === "checkbox") toggleCheckbox(target);
  else storeField(target);
  renderPage();
});

addEventListener("hashchange", renderPage);
// Browsers throttle timers in hidden tabs.
document.addEventListener("visibilitychange", () => document.hidden || reloadResources());
setChangeListener(renderPage);
renderPage();
