// What the cascade has spent and saved, day by day.

import { bars, byId } from "./draw.js";
import { counted, dollars, sum } from "./format.js";

const DAY_MS = 86_400_000;

/** Adds up the ledger's balances. `saved` is null if the last upstream has priced nothing. */
export function totals(balances) {
  const total = (name) => sum(balances.map((balance) => balance[name]));
  const answers = total("answers");
  const kept = total("kept");
  const spent = total("spent_usd");
  const alone = total("upstream_only_usd");
  const unpriced = total("unpriced_calls");
  return { answers, kept, spent, alone, unpriced, saved: alone ? alone - spent : null };
}

/** @param {number} calls */
export const leavingOut = (calls) =>
  calls ? `, leaving out ${counted(calls, "call")} without prices` : "";

function spendingNote({ balances, today, daily_budget_usd: budget }, ownKey) {
  const all = totals(balances);
  const todays = balances.filter(({ day }) => day === today);
  const own = totals(todays.filter(({ key }) => key === ownKey));
  const spentToday =
    budget === null
      ? dollars(totals(todays).spent)
      : `${dollars(own.spent)} of this key's ${dollars(budget)}`;
  return `Spent ${dollars(all.spent)}${leavingOut(all.unpriced)}. Today: ${spentToday}.`;
}

export function showMoney(ledger, status) {
  const { balances, today, days } = ledger;
  const dayAt = (_, index) =>
    new Date(Date.parse(today) - (days - 1 - index) * DAY_MS).toISOString().slice(0, 10);
  const dates = Array.from({ length: days }, dayAt);
  const byDay = dates.map((date) => totals(balances.filter(({ day }) => day === date)));
  const series = [
    { name: "spent", color: "amber", values: byDay.map(({ spent }) => spent) },
    { name: "saved", color: "green", values: byDay.map(({ saved }) => Math.max(saved ?? 0, 0)) },
  ];
  const { spent, alone } = totals(balances);
  byId("by-day").hidden = !spent && !alone;
  byId("spent").textContent = spendingNote(ledger, status.key);
  byId("money").replaceChildren(
    bars(series, { format: dollars, ends: [dates[0], `${today} (UTC)`] }),
  );
}
