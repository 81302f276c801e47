// What the cache and the cascade have saved. A figure that nothing measured or priced is null.

import { byId, element, redraw, table } from "./draw.js";
import { count, counted, dollars, duration, ifKnown, percent, shortCount, sum } from "./format.js";
import { leavingOut, totals } from "./money.js";

const FORMATS = { tokens: shortCount, seconds: duration, usd: dollars };

const total = (rows, name) => sum(rows.map((row) => row[name]));

/** @param {(number | null)[]} values */
function sumOfKnown(values) {
  const known = values.filter((value) => value !== null);
  return known.length ? sum(known) : null;
}

function ofCache(rows) {
  return {
    tokens: rows.length ? total(rows, "cached_tokens") : null,
    seconds: total(rows, "timed_tokens") ? total(rows, "seconds") : null,
    usd: total(rows, "priced_tokens") ? total(rows, "usd") : null,
  };
}

function ofCascade(rows, balances) {
  const seconds = sumOfKnown(rows.map((row) => row.seconds));
  const isInUse = total(rows, "kept") > 0 || seconds !== null;
  const tokens = isInUse ? total(rows, "tokens") : null;
  return { tokens, seconds, usd: totals(balances).saved };
}

function savingsOf({ cache, cascade, balances }) {
  const parts = { cache: ofCache(cache), cascade: ofCascade(cascade, balances), both: {} };
  for (const unit of Object.keys(FORMATS)) {
    parts.both[unit] = sumOfKnown([parts.cache[unit], parts.cascade[unit]]);
  }
  return parts;
}

function tokensNote({ cache, balances }) {
  const prompts = total(cache, "prompt_tokens");
  const hits = percent(total(cache, "cached_tokens"), prompts);
  const { kept, answers } = totals(balances);
  return [
    prompts && `${hits} of ${shortCount(prompts)} prompt tokens were cached.`,
    answers && `${percent(kept, answers)} of ${counted(answers, "routed answer")} were kept local.`,
  ];
}

function timeNote({ cache, cascade }, parts) {
  const untimed = total(cache, "cached_tokens") - total(cache, "timed_tokens");
  const uncompared = cascade.filter(({ seconds }) => seconds === null);
  const kept = total(uncompared, "kept");
  return [
    parts.cascade.seconds < 0 && "Trying locally took longer than the calls that it spared.",
    untimed && `Leaves out ${counted(untimed, "cached token")} with no measured speed.`,
    kept && `Leaves out ${counted(kept, "local answer")} with no timed call to compare.`,
  ];
}

function dollarsNote({ balances }, parts) {
  const { spent, alone, unpriced } = totals(balances);
  if (parts.both.usd === null) return ["This needs an upstream with prices to compare with."];
  if (!alone) return [];
  const without = `${dollars(alone)} without the cascade`;
  return [`Spent ${dollars(spent)}, against ${without}${leavingOut(unpriced)}.`];
}

/** @param {string} unit @param {object} parts @param {(string | 0 | false)[]} sentences */
function showFigure(unit, parts, sentences) {
  const written = (source) => ifKnown(parts[source][unit], FORMATS[unit]);
  const line = (source) =>
    element("p", source, `From the ${source}`, element("span", "", written(source)));
  byId(unit).textContent = written("both");
  byId(`${unit}-parts`).replaceChildren(line("cache"), line("cascade"));
  byId(`${unit}-note`).textContent = sentences.filter(Boolean).join(" ");
}

function keyRow(ledger, name) {
  const own = (rows) => rows.filter(({ key }) => key === name);
  const balances = own(ledger.balances);
  const { both } = savingsOf({ cache: own(ledger.cache), cascade: own(ledger.cascade), balances });
  const { answers, kept, spent, unpriced } = totals(balances);
  return [
    name || "no key",
    ifKnown(both.tokens, count),
    ifKnown(both.seconds, duration),
    ifKnown(both.usd, dollars),
    dollars(spent) + leavingOut(unpriced),
    answers ? `${percent(kept, answers)} of ${count(answers)}` : "–",
  ];
}

function showKeys(ledger) {
  const keys = new Set([...ledger.cache, ...ledger.balances].map(({ key }) => key));
  const rows = [...keys].sort().map((name) => keyRow(ledger, name));
  const header = ["Key", "Tokens saved", "Time saved", "Dollars saved", "Spent", "Kept local"];
  byId("by-key").hidden = rows.length < 2;
  redraw("keys", rows, () => [table(header, rows)]);
}

export function showSavings(ledger) {
  const parts = savingsOf(ledger);
  byId("savings").hidden = Object.values(parts.both).every((figure) => figure === null);
  byId("days").textContent = ledger.days;
  showFigure("tokens", parts, tokensNote(ledger));
  showFigure("seconds", parts, timeNote(ledger, parts));
  showFigure("usd", parts, dollarsNote(ledger, parts));
  showKeys(ledger);
}
