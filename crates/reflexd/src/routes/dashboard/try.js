// The two boxes that try a prompt and a decision.

import { byId, count, dollars, element, note, percent, share } from "./draw.js";

const MAX_TOKENS = 256;

/** @typedef {(path: string, body?: object) => Promise<any>} Ask */

/** @param {{tier: string, reason: string, cost_usd: number | null}} route */
function routing({ tier, reason, cost_usd }) {
  const price = cost_usd === null ? "an unknown price" : dollars(cost_usd);
  return `answered by ${tier} (${reason}) for ${price}`;
}

/** @param {Ask} ask */
async function chat(ask) {
  const messages = [{ role: "user", content: byId("prompt").value }];
  const body = { model: byId("model").value, messages, max_tokens: MAX_TOKENS };
  const { choices, usage, reflexd } = await ask("v1/chat/completions", body);
  const cached = usage.prompt_tokens_details.cached_tokens;
  const facts = [
    `${count(cached)} of ${count(usage.prompt_tokens)} prompt tokens cached`,
    `${count(usage.completion_tokens)} written`,
    ...(reflexd?.tier ? [routing(reflexd)] : []),
  ];
  return [element("p", "text", choices[0].message.content ?? ""), note(facts.join(", "))];
}

/** @param {Ask} ask */
async function decide(ask) {
  const names = byId("options")
    .value.split(",")
    .map((name) => name.trim());
  const criteria = Object.fromEntries(names.filter(Boolean).map((name) => [name, null]));
  const questions = { q: { type: "choice", instructions: byId("question").value, criteria } };
  const { answers } = await ask("v1/systemone", { state: byId("state").value, questions });
  const shares = Object.entries(answers.q.probabilities).map(([name, part]) =>
    share(name, part, percent(part)),
  );
  return [...shares, note(`${answers.q.choice}, ${routing(answers.q.reflexd)}`)];
}

/** @param {Ask} ask */
export function enableTrying(ask) {
  for (const [form, output, run] of [
    [byId("prompt-form"), byId("reply"), chat],
    [byId("decision-form"), byId("verdict"), decide],
  ]) {
    form.addEventListener("submit", async (event) => {
      event.preventDefault();
      const button = form.querySelector("button");
      const start = performance.now();
      button.disabled = true;
      const shown = await run(ask).catch((error) => [element("p", "error", error.message)]);
      output.replaceChildren(...shown, note(`${count(performance.now() - start)} ms`));
      button.disabled = false;
    });
  }
}
