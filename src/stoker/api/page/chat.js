// The chat: sending, stopping, the draft, and following a reply as it grows.

import * as conversation from "./conversation.js";
import { byId, number } from "./dom.js";
import { clearNotice, offerNewChat, showError } from "./notice.js";
import { chatChunks } from "./server.js";
import { checkSettings, requestFields, startSettings } from "./settings.js";
import { restore, save } from "./storage.js";

const DOUBLE_CLICK_MS = 500;
const FULL = "This conversation has filled the model's context";

const [log, box, scroller] = ["log", "message", "scroller"].map(byId);
let running = null; // The AbortController of the reply that is coming.
let following = true; // The view follows the reply, unless the reader has scrolled back.
let lastTop = 0;
let contextTokens = Infinity;
let enabling;

export function setContext(tokens) {
  contextTokens = tokens;
}

// Send and Stop share a place. The one that appears waits, or it would take a click meant for the other.
function setRunning(controller) {
  const [shown, gone] = (controller ? ["stop", "send"] : ["send", "stop"]).map(byId);
  const focused = document.activeElement === gone;
  running = controller;
  shown.hidden = false;
  gone.hidden = true;
  if (focused) shown.focus();
  shown.setAttribute("aria-disabled", "true");
  clearTimeout(enabling);
  enabling = setTimeout(() => shown.removeAttribute("aria-disabled"), DOUBLE_CLICK_MS);
}

// Neither the rest of a double click nor a held key is a press.
function onPress(button, action) {
  button.onkeydown = (event) => {
    if (event.repeat && event.key === "Enter") event.preventDefault();
  };
  button.onclick = (event) => {
    if (event.detail < 2 && !button.hasAttribute("aria-disabled")) action();
  };
}

function setDraft(text) {
  box.value = text;
  draftChanged();
}

function draftChanged() {
  fitBox();
  save("draft", box.value);
}

function fitBox() {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

// A message or a tool's result that got no reply goes back to its field, to be changed or sent again.
function awaitUser() {
  const unanswered = conversation.takeBackUnanswered();
  conversation.lastReply()?.askForResults(answerCall);
  if (!unanswered) return;
  conversation.saveTurns();
  setDraft([unanswered, box.value].filter(Boolean).join("\n"));
}

function answerCall(isLast) {
  if (isLast && checkSettings()) generate();
  else if (isLast) awaitUser();
  else conversation.saveTurns();
}

async function generate() {
  const fields = requestFields(conversation.messages());
  const [reply, controller] = [conversation.addReply(), new AbortController()];
  conversation.saveTurns();
  setRunning(controller);
  clearNotice();
  following = true;
  let failure = null;
  try {
    for await (const chunk of chatChunks(fields, controller.signal)) reply.add(chunk);
  } catch (error) {
    if (!controller.signal.aborted) failure = error;
  }
  reply.end(failure ? "failed" : "stopped");
  setRunning(null);
  awaitUser();
  conversation.saveTurns();
  if (failure) explain(failure);
  else if (reply.totalTokens >= contextTokens && !conversation.isEmpty()) offerNewChat(`${fullContext()}.`);
}

function fullContext() {
  return contextTokens < Infinity ? `${FULL} of ${number(contextTokens)} tokens` : FULL;
}

function explain(error) {
  const newChatWouldHelp = error.contextExceeded && error.param !== "max_tokens" && !conversation.isEmpty();
  if (newChatWouldHelp) offerNewChat(`${fullContext()}. Your message is kept.`);
  else showError(error);
}

// Returns whether it was sent.
function send(text) {
  if (running || !text.trim() || !checkSettings()) return false;
  conversation.lastReply()?.stopAsking();
  conversation.addMessage(text);
  generate();
  return true;
}

function sendDraft() {
  if (send(box.value)) setDraft("");
}

function startOver() {
  running?.abort();
  conversation.clear();
  conversation.saveTurns();
  clearNotice();
  box.focus();
}

function followReader() {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  following = scrollHeight - scrollTop - clientHeight < 24 || (following && scrollTop >= lastTop);
  lastTop = scrollTop;
}

function restoreChat() {
  restore("draft", (text) => (box.value = text));
  conversation.restoreTurns();
  awaitUser();
  fitBox();
}

export function startChat() {
  startSettings(clearNotice);
  restoreChat();
  box.oninput = draftChanged;
  box.onkeydown = (event) => {
    const typing = event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches;
    if (event.key !== "Enter" || typing) return;
    event.preventDefault();
    if (!event.repeat) sendDraft();
  };
  onPress(byId("send"), sendDraft);
  onPress(byId("stop"), () => running?.abort());
  onPress(byId("new-chat"), startOver);
  onPress(byId("start-over"), startOver);
  for (const idea of byId("ideas").children) onPress(idea, () => send(idea.textContent));
  scroller.onscroll = followReader;

  const follower = new ResizeObserver(() => following && scroller.scrollTo(0, scroller.scrollHeight));
  follower.observe(log);
  follower.observe(scroller);
  // The box cannot be measured while a phone shows the other view.
  new ResizeObserver(() => requestAnimationFrame(fitBox)).observe(byId("chat"));

  // A phone may discard a hidden tab without a pagehide.
  const saveReplySoFar = () => running && conversation.saveTurns();
  addEventListener("pagehide", saveReplySoFar);
  document.addEventListener("visibilitychange", saveReplySoFar);
}
