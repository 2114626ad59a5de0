// Asks for replies as background responses, which go on while the page reloads or is disconnected.

import { request, RequestFailure } from "./server.js";

const RETRY_MS = 1000;
const LAST_EVENTS = ["response.completed", "response.incomplete"];

// Stops a response if it is running, and removes it from the server.
export function deleteResponse(id) {
  request(`v1/responses/${id}`, { method: "DELETE", keepalive: true }).catch(() => {});
}

function create({ seed, ...fields }, signal) {
  let body = JSON.stringify({ ...fields, stream_options: { continuous_usage_stats: true } });
  // A seed has 64 bits, so it is a BigInt, which JSON.stringify cannot write.
  if (seed !== undefined) body = `{"seed":${seed},${body.slice(1)}`;
  return request("v1/responses", { method: "POST", body, signal });
}

// Waits for the promise, but rejects as soon as the signal is aborted.
function unlessAborted(promise, signal) {
  return new Promise((resolve, reject) => {
    signal.addEventListener("abort", () => reject(signal.reason));
    promise.then(resolve, reject);
  });
}

// Creates a response, and yields its events.
export async function* streamResponse(fields, signal) {
  // This request is never aborted, since only its reply says which response to stop.
  const creation = create({ ...fields, background: true }).then((reply) => reply.json());
  let response;
  try {
    response = await unlessAborted(creation, signal);
  } catch (error) {
    creation.then(({ id }) => deleteResponse(id)).catch(() => {});
    if (error.param !== "background") throw error;
    // The server stores no responses, or none so large.
    yield* readEvents(await create({ ...fields, stream: true, store: false }, signal));
    return;
  }
  yield { type: "response.created", response, sequence_number: 0 };
  yield* resumeResponse({ id: response.id, lastEvent: 0 }, signal);
}

// Yields a background response's events after `lastEvent`, and reconnects until it has ended.
export async function* resumeResponse({ id, lastEvent }, signal) {
  for (;;) {
    try {
      const reply = await request(`v1/responses/${id}?stream=true&starting_after=${lastEvent}`, { signal });
      for await (const event of readEvents(reply)) {
        lastEvent = event.sequence_number;
        yield event;
      }
      return;
    } catch (error) {
      if (error.status === 404) throw new RequestFailure("The server no longer has the rest of this reply.", 404);
      if (signal.aborted || !error.temporary) throw error;
    }
    await unlessAborted(new Promise((resolve) => setTimeout(resolve, RETRY_MS)), signal);
  }
}

async function* readEvents(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new RequestFailure("The connection was lost before the reply ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.type === "error") throw new RequestFailure(event.message, event.error.code);
      if (event.type === "response.failed") throw new RequestFailure(event.response.error.message, 500);
      yield event;
      if (LAST_EVENTS.includes(event.type)) return;
    }
  }
}
