// One page of a source's channels, selected by the route's `match` and `offset`.

import { getJson } from "./api.js";
import { useResource } from "./resources.js";
import { parseOffset } from "./route.js";

// The resource's data is the source's status. `options` are those of `useResource`.
export function useChannelPage(route, pageSize, options) {
  const query = {
    source: route.source,
    match: route.match,
    offset: parseOffset(route.offset),
    channels: pageSize,
    lists: false,
  };
  const loadSource = async () => (await getJson("status", query)).sources[0];
  return useResource("channels", query, loadSource, options);
}
