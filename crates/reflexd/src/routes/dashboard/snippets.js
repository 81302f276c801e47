// The commands and settings that connect each client. None holds a key: they name its variable.

const KEY_VARIABLE = "REFLEXD_API_KEY";
const MAX_OUTPUT_TOKENS = 4096;

/**
 * @typedef {object} Target
 * @property {string} url
 * @property {string} model
 * @property {number} context
 * @property {boolean} isDefault Whether the model is the server's first.
 * @property {boolean} needsKey
 */
/** @typedef {{caption: string, text: string}} Snippet */

/** Quotes a word for the shell, if it needs that. @param {string} word */
const quoted = (word) =>
  /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;

/** @param {string[]} parts */
const command = (parts) => parts.join(" \\\n  ");

/** @param {object} settings */
const json = (settings) => JSON.stringify(settings, null, 2);

/** @param {string} harness @param {Target} target */
function launch(harness, { url, model, isDefault }) {
  const named = isDefault ? "" : ` ${quoted(model)}`;
  return {
    caption: "Run this where reflexd is installed. It changes none of your files.",
    text: `reflexd launch ${harness}${named} --url ${quoted(url)}`,
  };
}

/** @param {Target} target */
function curl({ url, model, needsKey }) {
  const body = { model, messages: [{ role: "user", content: "Hello" }], max_tokens: 64 };
  const text = command([
    `curl ${quoted(`${url}/v1/chat/completions`)}`,
    "-H 'Content-Type: application/json'",
    ...(needsKey ? [`-H "Authorization: Bearer $${KEY_VARIABLE}"`] : []),
    `-d ${quoted(JSON.stringify(body))}`,
  ]);
  return { caption: "Send a chat turn.", text };
}

/** @param {Target} target */
function claude({ url, model, context, needsKey }) {
  const text = command([
    // Without this, a provider in ~/.claude/settings.json would get the key and the prompt.
    "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST=1",
    `ANTHROPIC_BASE_URL=${quoted(url)}`,
    `ANTHROPIC_AUTH_TOKEN=${needsKey ? `"$${KEY_VARIABLE}"` : "unused"}`,
    `CLAUDE_CODE_MAX_CONTEXT_TOKENS=${context}`,
    `claude --model ${quoted(model)}`,
  ]);
  return { caption: "Or start it yourself.", text };
}

/** @param {Target} target */
function codex({ url, model, context, needsKey }) {
  const lines = [
    `model = ${JSON.stringify(model)}`,
    'model_provider = "reflexd"',
    `model_context_window = ${context}`,
    "",
    "[model_providers.reflexd]",
    'name = "reflexd"',
    `base_url = ${JSON.stringify(`${url}/v1`)}`,
    'wire_api = "responses"',
    ...(needsKey ? [`env_key = "${KEY_VARIABLE}"`] : []),
  ];
  return { caption: "Or put this in ~/.codex/config.toml.", text: lines.join("\n") };
}

/** A small context must leave room for the prompt. @param {number} context */
const outputLimit = (context) => Math.min(MAX_OUTPUT_TOKENS, Math.floor(context / 4));

/** @param {Target} target */
function opencode({ url, model, context, needsKey }) {
  const reflexd = {
    npm: "@ai-sdk/openai-compatible",
    options: { baseURL: `${url}/v1`, apiKey: needsKey ? `{env:${KEY_VARIABLE}}` : undefined },
    models: { [model]: { limit: { context, output: outputLimit(context) } } },
  };
  const text = json({ model: `reflexd/${model}`, provider: { reflexd } });
  return { caption: "Or put this in opencode.json.", text };
}

/** @param {Target} target */
function pi({ url, model, context, needsKey }) {
  const reflexd = {
    baseUrl: `${url}/v1`,
    api: "openai-completions",
    apiKey: needsKey ? "YOUR_KEY" : "unused",
    models: [{ id: model, contextWindow: context, maxTokens: outputLimit(context) }],
  };
  const start = `pi --provider reflexd --model ${quoted(model)}`;
  const caption = `Or put this in ~/.pi/agent/models.json, and run: ${start}`;
  return { caption, text: json({ providers: { reflexd } }) };
}

/** @type {Record<string, (target: Target) => Snippet[]>} */
export const CLIENTS = {
  curl: (target) => [curl(target)],
  "Claude Code": (target) => [launch("claude", target), claude(target)],
  Codex: (target) => [launch("codex", target), codex(target)],
  OpenCode: (target) => [launch("opencode", target), opencode(target)],
  Pi: (target) => [launch("pi", target), pi(target)],
};
