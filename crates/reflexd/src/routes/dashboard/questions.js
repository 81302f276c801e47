// The questions that are being learned, and shadow's forecasts for them.

import { byId, element, lines, note, redraw, table } from "./draw.js";
import { count, dollars, percent, sum } from "./format.js";
import { qualityDetails } from "./quality.js";

const UNHEADED = { "": "Questions that had not recurred", chat: "Other chat turns" };

// A forecast from fewer answers says too little to take up room.
const MIN_FORECAST_ANSWERS = 20;

function questionCard({ head, key, title, stretches, quality }, { now, spans, span_s }) {
  const starts = Array.from(
    { length: spans },
    (_, index) => (Math.floor(now / span_s) - (spans - 1 - index)) * span_s,
  );
  const overTime = (read) =>
    starts.map((time) => stretches.filter(({ start }) => start === time).map(read)[0] ?? null);
  const total = (name, until = now) =>
    sum(stretches.filter(({ start }) => start <= until).map((each) => each[name]));
  // One span's sample is too small to mean much, so the loss is that of the whole period up to that
  // span.
  const lossBy = ({ start }) =>
    total("sampled", start) ? total("lost", start) / total("sampled", start) : null;
  const keptShare = ({ kept, answers }) => (answers ? kept / answers : null);
  const budget = stretches.findLast(({ max_loss }) => max_loss !== null)?.max_loss;
  const kept = [
    {
      name: `kept: ${percent(total("kept"), total("answers"))}`,
      color: "green",
      values: overTime(keptShare),
    },
  ];
  const loss = [
    {
      name: `loss: ${percent(total("lost"), total("sampled"))}`,
      color: "red",
      values: overTime(lossBy),
    },
    {
      name: `budget: ${budget ? percent(budget) : "none"}`,
      color: "amber",
      values: overTime((each) => each.max_loss),
    },
  ];
  const axes = { format: percent, ends: [new Date(1000 * starts[0]).toLocaleString(), "now"] };
  const answered = count(total("answers"));
  const compared = count(total("sampled"));
  return element(
    "article",
    "",
    Object.assign(element("h3", "", title ?? head), { title: head }),
    note(`${key && `${key}: `}${answered} answered, ${compared} compared with the upstream`),
    lines(kept, { ...axes, ends: ["", ""], height: 110, most: 1 }),
    budget ? lines(loss, { ...axes, height: 90 }) : note("No loss is certified for it."),
    qualityDetails(head, quality),
  );
}

function forecastRow({ policy, max_loss, all, latest }) {
  const ifKnown = (value, format) => (value === null ? "unknown" : format(value));
  return [
    `${policy ?? "max_loss"} (${percent(max_loss)})`,
    percent(all.kept, all.answers),
    ifKnown(all.loss, percent),
    ifKnown(all.saved_usd, (usd) => `${dollars(usd)} of ${dollars(all.spent_usd)}`),
    `${percent(latest.kept, latest.answers)} of ${count(latest.answers)}`,
    ifKnown(latest.loss, percent),
    ifKnown(latest.saved_usd, (usd) => percent(usd, latest.spent_usd)),
  ];
}

const answersOf = (budgets) => Math.max(...budgets.map(({ all }) => all.answers));

function forecastCard({ head, key, title, budgets }) {
  const name = title ?? UNHEADED[head] ?? head;
  const answers = answersOf(budgets);
  const header = ["Budget", "Kept", "Loss", "Saved", "Latest kept", "Latest loss", "Latest saved"];
  return element(
    "article",
    "",
    Object.assign(element("h3", "", name), { title: head }),
    note(`${key && `${key}: `}${count(answers)} answered`),
    table(header, budgets.map(forecastRow)),
  );
}

/** Shows a card for each item, and folds the minor ones away under `${id}-folded`. */
function showCards(id, items, isMinor, card) {
  const major = items.filter((item) => !isMinor(item));
  const minor = items.filter(isMinor);
  redraw(id, major, () => major.map(card));
  redraw(`${id}-minor`, minor, () => minor.map(card));
  byId(`${id}-count`).textContent = count(minor.length);
  byId(`${id}-folded`).hidden = !minor.length;
}

export function showQuestions(savings) {
  const { questions, shadow, now, span_s } = savings;
  byId("shadow").hidden = !shadow.length;
  const isSlight = ({ pooled, budgets }) => pooled || answersOf(budgets) < MIN_FORECAST_ANSWERS;
  showCards("forecasts", shadow, isSlight, forecastCard);

  // The charts move on with each span, even if no answer has come.
  const span = Math.floor(now / span_s);
  const charted = questions.map((question) => ({ ...question, span }));
  const card = (question) => questionCard(question, savings);
  showCards("questions", charted, ({ pooled }) => pooled, card);
  byId("no-questions").hidden = questions.length > 0;
  byId("learned").hidden = !savings.balances.length;
}
