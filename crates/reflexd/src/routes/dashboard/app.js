// Asks the server for its figures, and has each part of the page show its own.

import { enableAdvice, showAdvice } from "./advice.js";
import { ask, storedKey, switchTo } from "./api.js";
import { showCache } from "./cache.js";
import { enableConnecting, showConnection } from "./connect.js";
import { byId } from "./draw.js";
import { showHealth, showOwedAnswers } from "./health.js";
import { showMoney } from "./money.js";
import { showQuestions } from "./questions.js";
import { showRequests } from "./requests.js";
import { enableRuns, showRuns } from "./runs.js";
import { showSavings } from "./savings.js";
import { showThroughput } from "./throughput.js";
import { enableTrying, offerModels } from "./try.js";

const STATUS_MS = 1000;

// Reading the ledger is more work, so it is read this often, and sooner once a request has ended.
const LEDGER_MS = 10_000;
const BUSY_LEDGER_MS = 2000;

let lastReading = { time: -Infinity, newestRequest: undefined };
let hasHistory = false;

function showStatus(status) {
  const whose = status.operator ? "all requests" : `the requests of ${status.key}`;
  const models = status.models.map(({ name }) => name).join(", ");
  byId("about").textContent = `${models} · version ${status.version} · ${whose}`;
  showConnection(status);
  offerModels(status);
  showHealth(status);
  showRequests(status);
  showThroughput(status);
  showCache(status);
}

async function readLedger(status) {
  const newestRequest = status.requests[0]?.id;
  const pause = newestRequest === lastReading.newestRequest ? LEDGER_MS : BUSY_LEDGER_MS;
  if (performance.now() - lastReading.time < pause) return;
  lastReading = { time: performance.now(), newestRequest };
  await showRuns(status);

  const problem = byId("ledger-problem");
  let ledger;
  try {
    ledger = await ask(`dashboard/savings?hours=${byId("hours").value}`);
  } catch (error) {
    problem.textContent = `The savings cannot be shown. ${error.message}`;
    problem.hidden = false;
    return;
  }
  problem.hidden = true;
  hasHistory = ledger.cache.length > 0 || ledger.balances.length > 0;
  showSavings(ledger);
  showMoney(ledger, status);
  showOwedAnswers(ledger);
  showQuestions(ledger);
}

/** Leaves out what would be only zeros while the server is idle. */
function arrange(status) {
  const main = document.querySelector("main");
  const hasAnswered = status.requests.some((request) => request.status === 200);
  const isIdle = !hasHistory && !hasAnswered;
  main.classList.toggle("idle", isIdle && !status.load?.running);
  // After the first look it is the reader's to open and close.
  if (main.hidden) byId("connect").open = isIdle;
  main.hidden = false;
}

function showProblem(error) {
  const isLockedOut = error.status === 401;
  byId("sign-in").hidden = !isLockedOut;
  document.querySelector("main").hidden ||= isLockedOut;
  byId("problem").textContent = error.status
    ? error.message
    : "The server does not answer. These figures are stale.";
  byId("problem").hidden = isLockedOut && !storedKey();
}

async function refresh() {
  let status;
  try {
    status = await ask("dashboard/status");
  } catch (error) {
    showProblem(error);
    if (error.status !== 401) setTimeout(refresh, STATUS_MS);
    return;
  }
  byId("problem").hidden = true;
  showStatus(status);
  await readLedger(status);
  arrange(status);
  showAdvice(status);
  setTimeout(refresh, STATUS_MS);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  // A header can hold only visible ASCII, and no valid key has anything else.
  switchTo(key.replace(/[^!-~]/g, "?"));
});
byId("forget").addEventListener("click", () => switchTo(""));
byId("forget").hidden = !storedKey();
byId("hours").addEventListener("change", () => {
  lastReading.time = -Infinity;
});
enableAdvice();
enableConnecting();
enableRuns();
enableTrying();
await refresh();
