// What `reflexd advise` says of the viewer's own runs.

import { ask } from "./api.js";
import { byId, element, note } from "./draw.js";
import { counted, dollars } from "./format.js";

let hasLooked = false;

function findingCard({ summary, evidence, cure, tokens, usd, task, runs }) {
  const stake = counted(tokens, "token") + (usd ? ` and ${dollars(usd)}` : "");
  const places = [task && `the task ${task}`, runs.length && `runs such as ${runs.join(", ")}`];
  const seen = places.filter(Boolean).join(", ");
  return element(
    "article",
    "",
    element("div", "row spread", element("h3", "", summary), element("strong", "", stake)),
    element("p", "", cure),
    note(seen ? `${evidence} Seen in ${seen}.` : evidence),
  );
}

function adviceParts({ findings, runs }) {
  const scope = `the ledger and your latest ${counted(runs, "run")}`;
  if (!findings.length) return [note(`No waste was found in ${scope}.`)];
  return [note(`From ${scope}, with what is at stake.`), ...findings.map(findingCard)];
}

async function look() {
  byId("advise").disabled = true;
  const problem = (error) => [element("p", "error", error.message)];
  const parts = await ask("v1/advice").then(adviceParts, problem);
  byId("findings").replaceChildren(...parts);
  byId("advise").disabled = false;
}

/** The server reads every step in full for this, so it is asked once, and then on request. */
export function showAdvice(status) {
  byId("advice").hidden = !status.stores_runs;
  if (!status.stores_runs || hasLooked || document.querySelector("main.idle")) return;
  hasLooked = true;
  look();
}

export function enableAdvice() {
  byId("advise").addEventListener("click", look);
}
