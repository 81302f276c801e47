// Calls the server's routes with the key that was given to this tab.

export const storedKey = () => sessionStorage.getItem("key");

/** @param {string} key */
export function switchTo(key) {
  sessionStorage.setItem("key", key);
  location.reload();
}

/** Reads an error of either protocol. @param {any} reply @param {Response} response */
function errorOf(reply, { status }) {
  const error = reply?.error ?? reply?.detail?.[0] ?? reply?.detail;
  const message = error?.message ?? error?.msg ?? `The server answered with status ${status}.`;
  return Object.assign(new Error(message), { status });
}

/**
 * @param {string} path @param {object} [body] @param {AbortSignal} [signal]
 * @param {string} [method]
 */
async function send(path, body, signal, method = body ? "POST" : "GET") {
  const request = { method, headers: { "Content-Type": "application/json" }, signal };
  if (storedKey()) request.headers.Authorization = `Bearer ${storedKey()}`;
  if (body) request.body = JSON.stringify(body);

  const response = await fetch(path, request);
  if (response.ok) return response;
  // A proxy's error may not be JSON.
  throw errorOf(await response.json().catch(() => null), response);
}

/** @param {string} path @param {object} [body] @param {AbortSignal} [signal] */
export async function ask(path, body, signal) {
  const response = await send(path, body, signal);
  return response.json();
}

/** @param {string} path */
export const remove = (path) => send(path, undefined, undefined, "DELETE");

/**
 * Yields the chunks of a streamed reply.
 * @param {string} path @param {object} body @param {AbortSignal} signal
 */
export async function* chunksOf(path, body, signal) {
  const response = await send(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  for (;;) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The reply was cut off.");
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      const data = line.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw errorOf(chunk, response);
      yield chunk;
    }
  }
}
