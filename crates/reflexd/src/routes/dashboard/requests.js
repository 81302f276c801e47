// The list of recent requests.

import { byId, element, redraw, table, titled } from "./draw.js";
import { clockTime, count, duration, ifKnown, percent } from "./format.js";

const FIRST_ROWS = 8;
const CLIENT_LEFT = 499;

function answerer({ tier, model }, hasSeveralModels) {
  if (tier && tier !== "local") return tier;
  return (hasSeveralModels && model) || "local";
}

function outcome(request, hasSeveralModels) {
  const { status, degraded } = request;
  const name = answerer(request, hasSeveralModels);
  if (status === CLIENT_LEFT) return element("span", "amber", "Client left");
  if (status >= 400) return element("span", "red", `Failed (${status})`);
  if (degraded) return element("span", "amber", `${name}, degraded`);
  return name;
}

function promptSize({ prompt_tokens: tokens, cached_tokens: cached }) {
  return cached ? `${count(tokens)} (${percent(cached, tokens)} cached)` : ifKnown(tokens, count);
}

const COLUMNS = {
  Ended: (request) => titled(clockTime(request.ended_ms / 1000), request.id),
  "Answered by": outcome,
  Took: (request) => duration(request.seconds),
  "First token": (request) => ifKnown(request.first_token_seconds, duration),
  "Tokens in": promptSize,
  "Tokens out": (request) => ifKnown(request.output_tokens, count),
  Route: (request) => (request.route === "other" ? "An unknown path" : request.route),
  Key: (request) => request.key || "–",
};

export function showRequests({ requests, operator, key, models }) {
  const hasOtherKeys = operator && key !== "";
  const header = Object.keys(COLUMNS).filter((name) => name !== "Key" || hasOtherKeys);
  const row = (request) => header.map((name) => COLUMNS[name](request, models.length > 1));
  const first = requests.slice(0, FIRST_ROWS);
  const rest = requests.slice(FIRST_ROWS);
  byId("recent").hidden = !requests.length;
  byId("earlier").hidden = !rest.length;
  byId("earlier-count").textContent = count(rest.length);
  redraw("requests", first, () => [table(header, first.map(row))]);
  redraw("earlier-requests", rest, () => [table(header, rest.map(row))]);
}
