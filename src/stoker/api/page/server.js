// Requests to the server that this page came from, with its key.

const ROOT = new URL("..", import.meta.url);
const KEY = `stoker-key ${ROOT.pathname}`;

export class Unauthorized extends Error {}

let key = "";
try {
  key = sessionStorage.getItem(KEY) ?? "";
} catch {
  // Storage is blocked, so the key lasts until the next reload.
}

export function setKey(text) {
  // A header holds bytes, one to a character.
  key = String.fromCharCode(...new TextEncoder().encode(text.trim()));
  try {
    sessionStorage.setItem(KEY, key);
  } catch {
    // As above.
  }
}

async function request(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  let response;
  try {
    response = await fetch(new URL(path, ROOT), { ...options, headers });
  } catch {
    throw new Error("The server cannot be reached.");
  }
  if (response.status === 401) throw new Unauthorized("The server needs an API key.");
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

export async function readStatus() {
  return (await request("status", { signal: AbortSignal.timeout(5000) })).json();
}

export async function* chatChunks(fields, signal) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ ...fields, stream: true, stream_options });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the reply ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
