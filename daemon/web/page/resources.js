// Data that the page loads on demand. Rendering requests what it needs, and runs again when a
// response arrives or a refresh is due. What a rendering did not request is discarded.

import { describeError } from "./api.js";
import { createElement, renderNote } from "./dom.js";

// A slow request is repeated less often, so that open pages cannot saturate the daemon.
const MIN_IDLE_RATIO = 3;
const MAX_IDLE_MS = 3000;
const RETRY_INTERVAL_MS = 3000;

const resources = new Map();
const requestedNames = new Set();
let notifyChange;

export function setChangeListener(listener) {
  notifyChange = listener;
}

// Returns {data, error}. Both are undefined until the first response, and after a failed refresh
// both are set. `load(previousData)` runs whenever `key` changes, and `data` is never that of
// another key, unless both have the same `subject`. With `refreshMs` it also runs periodically,
// but only if `revision` has changed, when one is given.
export function useResource(name, key, load, { refreshMs, revision, subject } = {}) {
  requestedNames.add(name);
  const previous = resources.get(name);
  let resource = previous;
  if (previous?.key !== JSON.stringify(key)) {
    const data = subject !== undefined && previous?.subject === subject ? previous.data : undefined;
    resource = { key: JSON.stringify(key), subject, data, isDue: true, isInvalid: true };
    resources.set(name, resource);
  }
  const isOutdated = resource.error || revision === undefined || revision !== resource.revision;
  if (!resource.isLoading && (resource.isInvalid || (resource.isDue && isOutdated))) {
    Object.assign(resource, { revision, isLoading: true, isInvalid: false, isDue: false });
    loadResource(resource, load, refreshMs);
  }
  return resource;
}

async function loadResource(resource, load, refreshMs) {
  const startedAt = performance.now();
  clearTimeout(resource.timer);
  try {
    const data = await load(resource.data);
    Object.assign(resource, { data, error: undefined, loadedAt: Date.now() });
  } catch (error) {
    resource.error = error;
    if (!resource.loadedAt || error.status === 401) resource.data = undefined;
  }
  resource.isLoading = false;
  const idleMs = Math.min(MIN_IDLE_RATIO * (performance.now() - startedAt), MAX_IDLE_MS);
  const isTransient = resource.error && !(resource.error.status < 500);
  const delayMs = refreshMs ?? (isTransient && RETRY_INTERVAL_MS);
  if (delayMs) {
    resource.timer = setTimeout(
      () => {
        resource.isDue = true;
        notifyChange();
      },
      Math.max(delayMs, idleMs),
    );
  }
  notifyChange();
}

export function discardUnrequestedResources() {
  for (const name of resources.keys()) {
    if (!requestedNames.has(name)) resources.delete(name);
  }
  requestedNames.clear();
}

export function reloadResources() {
  for (const resource of resources.values()) resource.isInvalid = true;
  notifyChange();
}

// Renders the data, and never an empty list in place of a failure.
export function renderResource({ data, error }, description, renderData) {
  const consequence = data ? " What follows may be out of date." : "";
  return [
    error &&
      createElement(
        "p",
        { class: "failure", role: "alert" },
        `▲ Could not load ${description}: ${describeError(error)}.${consequence}`,
      ),
    data ? renderData(data) : !error && renderNote(`Loading ${description}…`),
  ];
}
