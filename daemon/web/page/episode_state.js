// An episode's condition and its operator's response, as the lists and the details show them.

import { createElement, renderTag } from "./dom.js";
import { formatIdentifier } from "./format.js";

export const isUnanswered = (episode) => !episode.acknowledged && !episode.shelved;

export function renderStateTags(episode) {
  const isNormal = !episode.in_alarm && [null, "new_level"].includes(episode.close_reason);
  return [
    episode.in_alarm &&
      createElement("span", { class: `tag alarm ${episode.severity}` }, "in alarm"),
    isNormal && createElement("span", { class: "tag normal" }, "back to normal"),
    episode.close_reason && renderTag(formatIdentifier(episode.close_reason)),
    episode.acknowledged && renderTag("✓ acknowledged"),
    episode.shelved && renderTag("shelved"),
    episode.occurrence_count > 1 && renderTag(`occurrence ${episode.occurrence_count}`),
    episode.playback && renderTag("playback"),
    episode.known_as && renderTag(`like “${episode.known_as}”`),
  ];
}
