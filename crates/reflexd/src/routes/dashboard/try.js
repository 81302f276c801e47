// The two boxes that try a chat turn and a decision.

import { ask, chunksOf } from "./api.js";
import { byId, element, note, offer, share } from "./draw.js";
import { count, dollars, duration, percent } from "./format.js";

const MAX_TOKENS = 1024;

/** @param {number} start */
const since = (start) => duration((performance.now() - start) / 1000);

function routing({ tier, reason, cost_usd, cause }) {
  const price = cost_usd === null ? "an unknown price" : dollars(cost_usd);
  const lines = [note(`Answered by ${tier} (${reason}) for ${price}.`)];
  if (cause) lines.push(element("p", "amber", `Degraded: ${cause}`));
  return lines;
}

function usageNote({ prompt_tokens, prompt_tokens_details, completion_tokens }) {
  const cached = `${count(prompt_tokens_details.cached_tokens)} of ${count(prompt_tokens)}`;
  return note(`${cached} prompt tokens cached, ${count(completion_tokens)} written.`);
}

/** @param {HTMLElement} output @param {AbortSignal} signal */
async function chat(output, signal) {
  const body = {
    model: byId("model").value,
    messages: [{ role: "user", content: byId("prompt").value }],
    max_tokens: MAX_TOKENS,
    stream: true,
    stream_options: { include_usage: true },
  };
  const reasoning = element("p", "text reasoning", "");
  const answer = element("p", "text", "");
  output.append(reasoning, answer);

  const start = performance.now();
  let firstToken;
  for await (const { choices, usage, reflexd } of chunksOf("v1/chat/completions", body, signal)) {
    const { delta, finish_reason: finish } = choices[0] ?? {};
    const text = delta?.content ?? delta?.refusal;
    if (text || delta?.reasoning_content) firstToken ??= since(start);
    reasoning.firstChild.appendData(delta?.reasoning_content ?? "");
    answer.firstChild.appendData(text ?? "");
    if (finish === "length") answer.append(element("span", "amber", " [cut at the length limit]"));
    if (usage) output.append(usageNote(usage));
    if (usage && reflexd?.tier) output.append(...routing(reflexd));
  }
  output.append(note(`Took ${since(start)}${firstToken ? `, first token ${firstToken}` : ""}.`));
}

/** Without options, it is a question of yes or no. */
function question() {
  const instructions = byId("question").value;
  const options = byId("options").value.trim();
  if (!options) return { type: "noul", instructions };
  const names = options.split(",").map((name) => name.trim());
  const criteria = Object.fromEntries(names.filter(Boolean).map((name) => [name, null]));
  return { type: "choice", instructions, criteria };
}

/** @param {HTMLElement} output @param {AbortSignal} signal */
async function decide(output, signal) {
  const start = performance.now();
  const body = { state: byId("state").value, questions: { q: question() } };
  const { answers } = await ask("v1/systemone", body, signal);
  const { noul, choice, probabilities, reflexd } = answers.q;
  const parts = Object.entries(probabilities ?? { yes: noul, no: 1 - noul });
  output.append(
    element("p", "text", element("strong", "", choice ?? (noul >= 0.5 ? "yes" : "no"))),
    ...parts.map(([name, part]) => share(name, part, percent(part))),
    ...routing(reflexd),
    note(`Took ${since(start)}.`),
  );
}

/** @param {HTMLFormElement} form @param {HTMLElement} output @param {typeof chat} run */
function enable(form, output, run) {
  const [submit, stop] = form.querySelectorAll("button");
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const controller = new AbortController();
    stop.onclick = () => controller.abort();
    stop.hidden = false;
    submit.disabled = true;
    output.replaceChildren();
    try {
      await run(output, controller.signal);
    } catch (error) {
      const isStopped = controller.signal.aborted;
      output.append(isStopped ? note("Stopped.") : element("p", "error", error.message));
    }
    stop.hidden = true;
    submit.disabled = false;
  });
}

export function offerModels({ models, upstreams }) {
  const nameOf = ({ name }) => name;
  offer("model", [...models.map(nameOf), "auto", ...upstreams.map(nameOf)]);
}

export function enableTrying() {
  enable(byId("prompt-form"), byId("reply"), chat);
  enable(byId("decision-form"), byId("verdict"), decide);
}
