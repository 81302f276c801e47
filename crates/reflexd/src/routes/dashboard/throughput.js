// The chart of tokens a second.

import { byId, lines } from "./draw.js";
import { count } from "./format.js";

const POINTS = 120;

const rates = {
  prefilled: Array(POINTS).fill(null),
  generated: Array(POINTS).fill(null),
};
let previous = null;

function loadNote({ load, operator, models: [model] }) {
  if (load) return `${model.name}: ${load.running} running, ${load.waiting} waiting`;
  if (operator) return `Of all requests, as they end. ${model.name} is not loaded.`;
  return "Of this key's requests, as they end";
}

export function showThroughput(status) {
  const now = performance.now();
  // The counts have another source while the model is not loaded, and the two cannot be compared.
  const hasSameSource = previous !== null && !previous.status.load === !status.load;
  for (const [name, values] of Object.entries(rates)) {
    const tokens = status[`${name}_tokens`] - previous?.status[`${name}_tokens`];
    values.shift();
    values.push(hasSameSource ? Math.max(0, (1000 * tokens) / (now - previous.time)) : null);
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
