// Shows a notice above the message input: an error, or the offer of a new chat.

import { byId, setText } from "./dom.js";

const MIN_DISPLAY_MS = 4000;

let temporaryUntil = Infinity; // After this time, the notice is cleared once the server is ready.

export function clearNotice() {
  show("", false, Infinity);
}

export function showError(error) {
  show(error.message, false, error.temporary ? performance.now() + MIN_DISPLAY_MS : Infinity);
}

export function offerNewChat(text) {
  show(text, true, Infinity);
}

// Clears a temporary error once the server is back. If no poll saw the outage, the error stays for
// MIN_DISPLAY_MS, so that it can be read.
export function updateNotice(serverIsReady) {
  if (serverIsReady && performance.now() >= temporaryUntil) clearNotice();
  if (!serverIsReady && temporaryUntil < Infinity) temporaryUntil = 0;
}

function show(text, offer, until) {
  setText(byId("notice"), text);
  byId("notice").classList.toggle("offer", offer);
  byId("start-over").hidden = !offer;
  temporaryUntil = until;
}
