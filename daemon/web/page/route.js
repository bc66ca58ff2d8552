// The URL's fragment, which holds the view, its filters and its selection.

import { encodeParameters } from "./api.js";
import { createElement } from "./dom.js";

// Every value is a string, except `plot`, which is a list of channel names.
export function parseRoute(hash = location.hash) {
  const parameters = new URLSearchParams(hash.slice(1));
  return { ...Object.fromEntries(parameters), plot: parameters.getAll("plot") };
}

export const buildHref = (route) => `#${encodeParameters(route)}`;

export function navigate(route, { isReplacement = false } = {}) {
  if (isReplacement) location.replace(buildHref(route));
  else location.hash = buildHref(route);
}

export const renderLink = (route, content, attributes = {}) =>
  createElement("a", { href: buildHref(route), ...attributes }, content);

// A link that keeps the checked episodes. They can be thousands, so they are added on the click.
export const renderLocalLink = (route, content, attributes = {}) =>
  renderLink({ ...route, checked: null }, content, { "data-keeps-checked": "", ...attributes });

export const parseOffset = (text) => Math.max(0, parseInt(text) || 0);
