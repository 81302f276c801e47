// How a question's local answers compare with the teacher's.

import { element, lines, note, table } from "./draw.js";
import { count, percent } from "./format.js";

// With more answers than this, a list of the commonest confusions takes the place of their grid.
const MAX_GRID_ANSWERS = 6;
const MAX_CONFUSIONS = 10;
const CURVE_STEPS = 20;

// The cards are drawn anew at each refresh, so this remembers which of them were open.
const opened = new Set();

function confusionTable(cells) {
  const names = [...new Set(cells.flatMap(({ teacher, local }) => [teacher, local]))].sort();
  if (names.length > MAX_GRID_ANSWERS) {
    const mistakes = cells.filter(({ teacher, local }) => teacher !== local);
    const row = (cell) => [cell.teacher, cell.local, count(cell.count)];
    return table(["Teacher", "Mistaken for", "Times"], mistakes.slice(0, MAX_CONFUSIONS).map(row));
  }
  const countOf = (teacher, local) =>
    count(cells.find((cell) => cell.teacher === teacher && cell.local === local)?.count ?? 0);
  return table(
    ["Teacher ↓ local →", ...names],
    names.map((teacher) => [teacher, ...names.map((local) => countOf(teacher, local))]),
  );
}

function curveChart(points) {
  const lossAt = (_, step) => points.find(({ kept }) => kept >= (step + 1) / CURVE_STEPS).loss;
  const values = Array.from({ length: CURVE_STEPS }, lossAt);
  return lines([{ name: "loss by the share kept", color: "red", values }], {
    format: percent,
    ends: [`${percent(1, CURVE_STEPS)} kept`, "100% kept"],
    height: 130,
    most: values.at(-1) ? undefined : 0.02,
  });
}

function disagreementRow({ id, teacher, local, probability, kept, corrected }) {
  return [
    element("span", "id", id),
    `${local} (${percent(probability)}${kept ? ", kept" : ""})`,
    corrected ? `${teacher} (feedback)` : teacher,
  ];
}

/** @param {string} head @param {object} quality */
export function qualityDetails(head, quality) {
  const { sample, agreement, answers, confusion, curve, disagreements } = quality;
  if (!sample) return "";
  const answerRow = (each) => [each.teacher, count(each.count), percent(each.agreement)];
  const details = element(
    "details",
    "scrolls",
    element("summary", "", `Agrees on ${percent(agreement)} of the last ${count(sample)} sampled`),
    note("This counts every local answer, also those that went up and those of earlier heads."),
    curveChart(curve),
    table(["Teacher's answer", "Sampled", "Agreement"], answers.map(answerRow)),
    confusionTable(confusion),
    disagreements.length
      ? table(["Latest disagreement", "Local", "Teacher"], disagreements.map(disagreementRow))
      : note("No disagreements so far."),
  );
  details.open = opened.has(head);
  details.addEventListener("toggle", () => (details.open ? opened.add(head) : opened.delete(head)));
  return details;
}
