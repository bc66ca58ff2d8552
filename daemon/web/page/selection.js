// The checked episodes. The route's `checked` has each id with the notification number that the
// operator saw when checking it, so that an action cannot cover a later one.

import { createElement, renderFormButton, renderMuted } from "./dom.js";
import { SEVERITIES, formatCount, formatInteger } from "./format.js";
import { countBy } from "./groups.js";
import { navigate, parseRoute, renderLink } from "./route.js";

// The episodes that each rendered checkbox stands for, by its id.
const episodesByCheckbox = new Map();
let checkedSnapshot = { notifications: new Map(), episodes: [] };

const parseChecked = (text) =>
  new Map(
    (text?.split("_") ?? [])
      .map((entry) => entry.split("."))
      .map(([id, notification]) => [id, Number(notification) || 0]),
  );

export function toggleCheckbox(checkbox) {
  const route = parseRoute();
  const notifications = parseChecked(route.checked);
  for (const { episode_id: id, notification } of episodesByCheckbox.get(checkbox.id)) {
    if (checkbox.checked) notifications.set(id, notification);
    else notifications.delete(id);
  }
  const checked = [...notifications].map((entry) => entry.join(".")).join("_");
  navigate({ ...route, checked }, { isReplacement: true });
}

// Returns the request fields for the checked episodes that are listed, and their description.
export function describeCheckedEpisodes() {
  const { notifications, episodes } = checkedSnapshot;
  const counts = countBy(episodes, (episode) => episode.severity);
  const severities = SEVERITIES.filter((severity) => counts.has(severity)).map(
    (severity) => `${formatInteger(counts.get(severity))} ${severity}`,
  );
  const sources = [...new Set(episodes.map((episode) => episode.source))];
  const ids = episodes.map((episode) => episode.episode_id);
  return {
    subject: {
      episodes: ids,
      notifications: Object.fromEntries(ids.map((id) => [id, notifications.get(id)])),
    },
    heading: `${formatCount(ids.length, "episode")} on ${sources.length > 3 ? formatCount(sources.length, "source") : sources.join(", ")}: ${severities.join(", ")}`,
  };
}

export function createSelection(route, episodes, canAct) {
  const notifications = parseChecked(route.checked);
  const isChecked = (episode) => notifications.has(episode.episode_id);
  const checked = episodes.filter(isChecked);
  checkedSnapshot = { notifications, episodes: checked };
  episodesByCheckbox.clear();

  function renderCheckbox(key, members, label) {
    episodesByCheckbox.set(`check:${key}`, members);
    return (
      canAct &&
      createElement("input", {
        id: `check:${key}`,
        type: "checkbox",
        "aria-label": label,
        checked: members.every(isChecked) && "",
      })
    );
  }

  function renderToolbar(pager) {
    const renderButton = (name, label, attributes) =>
      renderFormButton(
        name,
        label,
        {},
        { "data-checked": "", disabled: !checked.length && "", ...attributes },
      );
    const unlistedCount = notifications.size - checked.length;
    return createElement(
      "div",
      { id: "toolbar" },
      createElement(
        "div",
        { class: "line" },
        renderCheckbox("all", episodes, "Select every matching episode"),
        createElement("b", {}, `${formatInteger(episodes.length)} active`),
        notifications.size > 0 && [
          `${formatInteger(checked.length)} selected`,
          unlistedCount > 0 && renderMuted(`(${formatInteger(unlistedCount)} no longer listed)`),
          renderLink({ ...route, checked: null }, "Deselect"),
        ],
      ),
      canAct &&
        createElement(
          "div",
          { class: "buttons" },
          renderButton("acknowledgeChecked", "Acknowledge selected", {
            class: checked.length > 0 && "primary",
          }),
          renderButton("shelveChecked", "Shelve selected"),
          checked.some((episode) => episode.shelved) &&
            renderButton("unshelveChecked", "Unshelve selected"),
        ),
      pager,
    );
  }

  const isOutdated = (episode) =>
    isChecked(episode) && notifications.get(episode.episode_id) !== episode.notification;
  return { renderCheckbox, renderToolbar, isOutdated };
}
