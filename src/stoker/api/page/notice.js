// The line above the message box: an error, or the offer of a new chat.

import { byId, setText } from "./dom.js";

const READING_MS = 4000;

let temporaryUntil = Infinity; // From then on, a ready server clears the notice.

export function clearNotice() {
  show("", false, Infinity);
}

export function showError(error) {
  show(error.message, false, error.temporary ? performance.now() + READING_MS : Infinity);
}

export function offerNewChat(text) {
  show(text, true, Infinity);
}

// An outage may be too short for any poll to see. Its error then stays long enough to be read.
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
