// How full the cache is, and why recent prompts missed it.

import { byId, element, redraw, share, table, titled } from "./draw.js";
import { clockTime, count, percent, size, sum } from "./format.js";

const CAUSES = {
  diverged: "The prompt changed",
  retokenized: "Same text, other tokens",
  evicted: "Evicted",
  no_snapshot: "No snapshot to resume from",
  slower_to_restore: "Faster to compute than to restore",
  unreadable: "Its file could not be read",
};

function missRow({ time, key, request, cache: { computed, miss } }) {
  const inMessage = miss.role ? `message ${miss.message} (${miss.role}), ` : "";
  const place = `${miss.tool ? `tool ${miss.tool}, ` : inMessage}token ${count(miss.token)}`;
  const quote = "sent" in miss ? [miss.before, element("ins", "", miss.sent)] : [];
  return [
    titled(clockTime(time), request),
    key || "–",
    CAUSES[miss.reason] ?? miss.reason,
    place,
    count(computed),
    element("span", "", ...quote),
  ];
}

export function showCache({ prompt_tokens: tokens, misses, load }) {
  const all = sum(Object.values(tokens));
  const hits = percent(all - tokens.computed, all);
  byId("hits").textContent = all
    ? `${hits} of ${count(all)} prompt tokens were cached since the server started.`
    : "";
  byId("cache").hidden = !all && !load;
  const models = load?.models ?? [];
  const fills = ({ name, tiers }) =>
    tiers.map(({ tier, bytes, limit }) => {
      const label = models.length > 1 ? `${name}: ${tier}` : tier;
      return share(label, bytes / limit, `${size(bytes)} of ${size(limit)}`);
    });
  byId("tiers").replaceChildren(...models.flatMap(fills));
  const header = ["Time", "Key", "Cause", "Where", "Computed", "What changed"];
  redraw("misses", misses, () => [table(header, misses.map(missRow))]);
  byId("missed").hidden = !misses.length;
}
