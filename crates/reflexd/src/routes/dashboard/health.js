// Each upstream's health, and the answers that its failures have cost.

import { byId, element, note, redraw } from "./draw.js";
import { clockTime, count, counted, sum } from "./format.js";

const STATES = {
  unused: { label: "Not called yet", color: "quiet" },
  healthy: { label: "Healthy", color: "green" },
  failing: { label: "Last call failed", color: "amber" },
  down: { label: "Down", color: "red" },
};

function lastError(name, { time, message }) {
  const when = element("span", "quiet", `Last error, ${clockTime(time)}: `);
  return element("p", "last-error", when, `${name} ${message}`);
}

function upstreamCard({ name, state, calls, failures, last_error: error }) {
  const { label, color } = STATES[state];
  const badge = element("span", `state ${color}`, label);
  const card = element("article", "", element("div", "row", element("h3", "", name), badge));
  if (calls) {
    card.append(note(`${count(failures)} of ${counted(calls, "call")} failed since the start.`));
  }
  if (error) card.append(lastError(name, error));
  return card;
}

export function showHealth({ upstreams }) {
  byId("health").hidden = !upstreams.length;
  redraw("upstreams", upstreams, () => upstreams.map(upstreamCard));

  const down = upstreams.filter(({ state }) => state === "down");
  const alarm = ({ name, last_error: error }) =>
    element("p", "", element("strong", "", `${name} is down.`), ` It last ${error.message}`);
  byId("outage").hidden = !down.length;
  redraw("outage", down, () => down.map(alarm));
}

export function showOwedAnswers({ cascade }) {
  for (const name of ["degraded", "lost"]) {
    const answers = sum(cascade.map((row) => row[name]));
    byId(name).textContent = count(answers);
    byId(name).classList.toggle("red", answers > 0);
  }
  byId("owed").hidden = !cascade.length;
}
