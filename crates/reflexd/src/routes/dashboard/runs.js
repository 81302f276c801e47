// The stored runs, a page at a time, and the steps and the transcript of the one that is opened.

import { ask, remove } from "./api.js";
import { byId, element, note, redraw, table, titled } from "./draw.js";
import { UNKNOWN, clockTime, count, dollars, ifKnown } from "./format.js";

const PAGE_ROWS = 10;

// For each page after the first, down to the one that is shown, the number that its runs are below.
let cursors = [];
let shown = [];
let viewer;
// An answer is dropped if a newer question has been asked since.
let listings = 0;
let openings = 0;

const timeOf = (text) => clockTime(Date.parse(text) / 1000);
const problem = (error) => element("p", "error", error.message);
const pathOf = ({ run, key }) =>
  `v1/runs/${encodeURIComponent(run)}?${new URLSearchParams({ key })}`;

function button(label, onclick) {
  return Object.assign(element("button", "plain", label), { type: "button", onclick });
}

const FIGURES = {
  Calls: (row) => count(row.calls),
  "Tokens in": (row) => count(row.input_tokens),
  "Tokens out": (row) => count(row.output_tokens),
  Cost: (row) => ifKnown(row.cost_usd, dollars),
};

const RUN_COLUMNS = {
  Started: (run) => button(timeOf(run.started), () => open(run)),
  Run: (run) => titled(run.run, run.run),
  Task: (run) => titled(run.task ?? UNKNOWN, run.task ?? ""),
  Reward: (run) => ifKnown(run.reward, String),
  Steps: (run) => count(run.steps),
  ...FIGURES,
  Key: (run) => run.key || UNKNOWN,
  Opening: (run) => titled(run.opening ?? UNKNOWN, run.opening ?? ""),
};

const STEP_COLUMNS = {
  Time: (step) => titled(timeOf(step.time), step.request),
  Route: (step) => step.path,
  Outcome: (step) => (step.superseded ? `${step.outcome}, sent again` : step.outcome),
  "Answered by": (step) => step.tier ?? UNKNOWN,
  Reason: (step) => step.reason ?? UNKNOWN,
  ...FIGURES,
};

function tableOf(columns, rows, header = Object.keys(columns)) {
  return table(
    header,
    rows.map((row) => header.map((name) => columns[name](row))),
  );
}

function messageCard({ role, content, reasoning_content: reasoning, tool_calls: calls = [] }) {
  const callLine = ({ function: call }) => `${call.name}(${JSON.stringify(call.arguments)})`;
  return element(
    "article",
    "",
    element("h3", "quiet", role),
    reasoning ? element("p", "text reasoning", reasoning) : "",
    content ? element("p", "text", content) : "",
    ...calls.map((call) => element("pre", "text", callLine(call))),
  );
}

function deleteButton(run) {
  const erase = async () => {
    try {
      await remove(pathOf(run));
      byId("run").replaceChildren(note("The run is deleted."));
      await list();
    } catch (error) {
      byId("run").prepend(problem(error));
    }
  };
  const first = button("Delete", () => first.replaceWith(button("Delete for good", erase)));
  return first;
}

function runDetails(run) {
  const heading = element("h3", "id", run.run);
  return [
    element("div", "row spread", heading, run.key === viewer.key ? deleteButton(run) : ""),
    run.playbook ? note(`Playbook: ${run.playbook.name}@${run.playbook.version}`) : "",
    run.note ? element("p", "text", `Note: ${run.note}`) : "",
    element("div", "scrolls", tableOf(STEP_COLUMNS, run.timeline)),
    ...(run.messages?.map(messageCard) ?? [note("Only the key that made this run sees its text.")]),
  ];
}

async function open(run) {
  const turn = ++openings;
  const parts = await ask(pathOf(run)).then(runDetails, (error) => [problem(error)]);
  if (turn === openings) byId("run").replaceChildren(...parts);
}

async function list() {
  const query = new URLSearchParams({ limit: PAGE_ROWS });
  if (byId("run-task").value) query.set("task", byId("run-task").value);
  if (cursors.length) query.set("before", cursors.at(-1));

  const turn = ++listings;
  const page = await ask(`v1/runs?${query}`).catch((error) => ({ error, data: [] }));
  if (turn !== listings) return;
  shown = page.data;
  byId("newer-runs").hidden = !cursors.length;
  byId("older-runs").hidden = !page.has_more;

  const hasOtherKeys = viewer.operator && viewer.key !== "";
  const header = Object.keys(RUN_COLUMNS).filter((name) => name !== "Key" || hasOtherKeys);
  redraw("runs", [shown, page.error?.message], () => {
    if (page.error) return [problem(page.error)];
    return [shown.length ? tableOf(RUN_COLUMNS, shown, header) : note("There are no such runs.")];
  });
}

export async function showRuns(status) {
  viewer = status;
  byId("stored").hidden = !status.stores_runs;
  byId("no-runs").hidden = status.stores_runs;
  if (status.stores_runs) await list();
}

export function enableRuns() {
  const turnTo = (next) => {
    cursors = next;
    return list();
  };
  byId("run-task").addEventListener("input", () => turnTo([]));
  byId("newer-runs").addEventListener("click", () => turnTo(cursors.slice(0, -1)));
  byId("older-runs").addEventListener("click", () => turnTo([...cursors, shown.at(-1).number]));
}
