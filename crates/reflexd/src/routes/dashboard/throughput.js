// The chart of tokens a second.

import { byId, lines } from "./draw.js";
import { count, sum } from "./format.js";

const POINTS = 120;

const rates = {
  prefilled: Array(POINTS).fill(null),
  generated: Array(POINTS).fill(null),
};
let previous = null;

function loadNote({ load }) {
  if (!load) return "Of this key's requests, as they end";
  if (!load.models.length) return "No model is loaded.";
  const names = load.models.map(({ name }) => name).join(", ");
  return `${names}: ${load.running} running, ${load.waiting} waiting`;
}

/** An operator has each loaded model's counters, and a key only its own totals. */
const countersOf = (status) => status.load?.models ?? [status];

/** @param {string} field @param {object} before @param {object} status */
export function tokensSince(field, before, status) {
  const growth = (counters) => {
    const earlier = countersOf(before).find(({ name }) => name === counters.name)?.[field] ?? 0;
    // A counter starts at zero when its model is loaded again, or the server restarts.
    return counters[field] < earlier ? counters[field] : counters[field] - earlier;
  };
  return sum(countersOf(status).map(growth));
}

export function showThroughput(status) {
  const now = performance.now();
  for (const [name, values] of Object.entries(rates)) {
    const tokens = previous && tokensSince(`${name}_tokens`, previous.status, status);
    values.shift();
    values.push(previous && (1000 * tokens) / (now - previous.time));
  }
  previous = { status, time: now };
  const series = [
    { name: `prompts: ${count(rates.prefilled.at(-1))}`, color: "blue", values: rates.prefilled },
    { name: `replies: ${count(rates.generated.at(-1))}`, color: "green", values: rates.generated },
  ];
  byId("throughput").replaceChildren(
    lines(series, { format: count, ends: ["2 minutes ago", "now"] }),
  );
  byId("load").textContent = loadNote(status);
}
