// Says how to reach this server, with snippets to copy.

import { byId, element, note, offer, redraw } from "./draw.js";
import { count } from "./format.js";
import { CLIENTS } from "./snippets.js";

const COPIED_MS = 2000;

// Claude Code's first prompt takes 12,000 tokens, and it compacts 33,000 before the limit.
const CLAUDE_MIN_CONTEXT = 45_000;

// This is the address that the browser used, so it is also right behind a proxy.
const url = location.origin + location.pathname.replace(/\/[^/]*$/, "");

let server;

/** Returns whether it worked. @param {HTMLElement} source */
async function copy(source) {
  try {
    await navigator.clipboard.writeText(source.textContent);
    return true;
  } catch {
    // A page that came over plain HTTP from another machine has no `navigator.clipboard`.
    getSelection().selectAllChildren(source);
    return document.execCommand("copy");
  }
}

/** @param {HTMLElement} source */
function copyButton(source) {
  const button = Object.assign(element("button", "plain", "Copy"), { type: "button" });
  button.addEventListener("click", async () => {
    button.textContent = (await copy(source)) ? "Copied" : "Selected: press Ctrl-C";
    setTimeout(() => button.replaceChildren("Copy"), COPIED_MS);
  });
  return button;
}

/** @param {string} name @param {string} value */
function fact(name, value) {
  const code = element("code", "", value);
  return element("div", "fact", element("span", "quiet", name), code, copyButton(code));
}

function snippet({ caption, text }) {
  const code = element("pre", "", text);
  const heading = element("div", "caption", note(caption), copyButton(code));
  return element("div", "snippet", heading, code);
}

function warnings(client, { context }) {
  if (client !== "Claude Code" || context >= CLAUDE_MIN_CONTEXT) return [];
  const need = `Claude Code needs a context of over ${count(CLAUDE_MIN_CONTEXT)} tokens`;
  return [element("p", "amber", `${need}. Start the server with a larger --context.`)];
}

function draw() {
  const { models, key } = server;
  const model = models.find(({ name }) => name === byId("connect-model").value);
  const client = byId("clients").querySelector(":checked").value;
  const target = {
    url,
    model: model.name,
    context: model.context,
    isDefault: model === models[0],
    needsKey: key !== "",
  };
  redraw("facts", target, () => [
    fact("Anthropic base URL", url),
    fact("OpenAI base URL", `${url}/v1`),
    fact("Model", model.name),
    fact("Context in tokens", String(model.context)),
  ]);
  redraw("snippets", [client, target], () => [
    ...warnings(client, target),
    ...CLIENTS[client](target).map(snippet),
  ]);
  byId("not-loaded").hidden = model.loaded;
  byId("key-needed").hidden = !target.needsKey;
  byId("key-unneeded").hidden = target.needsKey;
}

export function showConnection(status) {
  server = status;
  const names = status.models.map(({ name }) => name);
  offer("connect-model", names);
  byId("model-choice").hidden = names.length < 2;
  byId("auto-hint").hidden = !status.upstreams.length;
  draw();
}

export function enableConnecting() {
  const tab = (name, index) => {
    const settings = { type: "radio", name: "client", value: name, checked: index === 0 };
    const radio = Object.assign(element("input", ""), settings);
    return element("label", "", radio, name);
  };
  byId("clients").append(...Object.keys(CLIENTS).map(tab));
  byId("address").textContent = url;
  byId("connect").addEventListener("change", draw);
}
