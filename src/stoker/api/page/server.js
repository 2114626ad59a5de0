// Sends requests, with the API key, to the server that this page came from.

const ROOT = new URL("..", import.meta.url);
const KEY_STORAGE_NAME = `stoker-key ${ROOT.pathname}`;
const TEMPORARY_STATUSES = [0, 401, 502, 503, 504];

// A failed request. Its status is 0 if the server did not answer.
export class RequestFailure extends Error {
  constructor(message, status = 0, param = null) {
    super(message);
    this.status = status;
    this.param = param;
    this.temporary = TEMPORARY_STATUSES.includes(status); // The same request may succeed later.
    this.contextExceeded = status === 400 && message.includes("maximum context length");
  }
}

let key = "";
try {
  key = sessionStorage.getItem(KEY_STORAGE_NAME) ?? "";
} catch {
  // Storage is blocked, so the key lasts until the next reload.
}

export function setKey(text) {
  // A header value has one character for each byte, so encode the key as UTF-8.
  key = String.fromCharCode(...new TextEncoder().encode(text.trim()));
  try {
    sessionStorage.setItem(KEY_STORAGE_NAME, key);
  } catch {
    // Storage is blocked, so the key lasts until the next reload.
  }
}

export async function request(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  let response;
  try {
    response = await fetch(new URL(path, ROOT), { ...options, headers });
  } catch {
    throw new RequestFailure("The server cannot be reached.");
  }
  if (response.status === 401) throw new RequestFailure("The server needs an API key.", 401);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw new RequestFailure(message, response.status, body?.error?.param);
}

export async function readStatus() {
  return (await request("status", { signal: AbortSignal.timeout(5000) })).json();
}

export async function post(path, fields) {
  return (await request(path, { method: "POST", body: JSON.stringify(fields) })).json();
}
