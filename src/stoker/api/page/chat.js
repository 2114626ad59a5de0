// The chat: sends messages, stops and resumes replies, saves the draft, and scrolls with a streaming reply.

import * as conversation from "./conversation.js";
import { byId, formatNumber } from "./dom.js";
import { clearNotice, offerNewChat, showError } from "./notice.js";
import { deleteResponse, resumeResponse, streamResponse } from "./responses.js";
import { checkSettings, requestFields, startSettings } from "./settings.js";
import { restore, save } from "./storage.js";

const DOUBLE_CLICK_MS = 500;
const CONTEXT_FULL = "This conversation has filled the model's context";

const log = byId("log");
const input = byId("message");
const scroller = byId("scroller");
let activeRequest = null; // The AbortController of the reply that is streaming.
let autoScroll = true; // False once the user has scrolled up.
let lastScrollTop = 0;
let contextTokens = Infinity;
let enableTimer;

export function setContextLength(tokens) {
  contextTokens = tokens;
}

// Swaps the Send and Stop buttons, which are in the same position. The one that appears is disabled
// for a moment, so that it does not take a click that was meant for the other.
function setActiveRequest(controller) {
  const [shown, hidden] = (controller ? ["stop", "send"] : ["send", "stop"]).map(byId);
  const focused = document.activeElement === hidden;
  activeRequest = controller;
  shown.hidden = false;
  hidden.hidden = true;
  if (focused) shown.focus();
  shown.setAttribute("aria-disabled", "true");
  clearTimeout(enableTimer);
  enableTimer = setTimeout(() => shown.removeAttribute("aria-disabled"), DOUBLE_CLICK_MS);
}

// Runs `action` on a press of the button, ignoring the second click of a double click and key repeats.
function onPress(button, action) {
  button.onkeydown = (event) => {
    if (event.repeat && event.key === "Enter") event.preventDefault();
  };
  button.onclick = (event) => {
    if (event.detail < 2 && !button.hasAttribute("aria-disabled")) action();
  };
}

function setDraft(text) {
  input.value = text;
  onDraftChange();
}

function onDraftChange() {
  resizeInput();
  save("draft", input.value);
}

function resizeInput() {
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}

// Puts a message or a tool result that got no reply back in its input, to be edited or sent again.
function returnControlToUser() {
  const unanswered = conversation.removeUnanswered();
  conversation.lastReply()?.askForResults(onToolResult);
  if (!unanswered) return;
  conversation.saveTurns();
  setDraft([unanswered, input.value].filter(Boolean).join("\n"));
}

function onToolResult(isLast) {
  if (!isLast) conversation.saveTurns();
  else if (checkSettings()) generate();
  else returnControlToUser();
}

function generate() {
  const fields = requestFields(conversation.items());
  follow(conversation.addReply(), (signal) => streamResponse(fields, signal));
}

// Adds the events from `openStream` to the reply, until it ends, fails or is stopped.
async function follow(reply, openStream) {
  const controller = new AbortController();
  conversation.saveTurns();
  setActiveRequest(controller);
  clearNotice();
  autoScroll = true;
  let failure = null;
  try {
    for await (const event of openStream(controller.signal)) {
      reply.add(event);
      if (event.type === "response.created") conversation.saveTurns();
    }
  } catch (error) {
    if (!controller.signal.aborted) failure = error;
  }
  const { response } = reply;
  reply.end(failure ? "failed" : "stopped");
  setActiveRequest(null);
  returnControlToUser();
  conversation.saveTurns();
  if (response) deleteResponse(response.id);
  if (failure) showFailure(failure);
  else if (reply.totalTokens >= contextTokens && !conversation.isEmpty()) offerNewChat(`${contextFullMessage()}.`);
}

function contextFullMessage() {
  return contextTokens < Infinity ? `${CONTEXT_FULL} of ${formatNumber(contextTokens)} tokens` : CONTEXT_FULL;
}

function showFailure(error) {
  const newChatWouldHelp = error.contextExceeded && error.param !== "max_output_tokens" && !conversation.isEmpty();
  if (newChatWouldHelp) offerNewChat(`${contextFullMessage()}. Your message is kept.`);
  else showError(error);
}

// Sends a user message, and returns whether it could be sent.
function send(text) {
  if (activeRequest || !text.trim() || !checkSettings()) return false;
  conversation.lastReply()?.stopAsking();
  conversation.addMessage(text);
  generate();
  return true;
}

function sendDraft() {
  if (send(input.value)) setDraft("");
}

function startNewChat() {
  activeRequest?.abort();
  conversation.clear();
  conversation.saveTurns();
  clearNotice();
  input.focus();
}

function updateAutoScroll() {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  autoScroll = scrollHeight - scrollTop - clientHeight < 24 || (autoScroll && scrollTop >= lastScrollTop);
  lastScrollTop = scrollTop;
}

function restoreChat() {
  restore("draft", (text) => (input.value = text));
  conversation.restoreTurns();
  const reply = conversation.lastReply();
  if (reply?.response) follow(reply, (signal) => resumeResponse(reply.response, signal));
  else returnControlToUser();
  resizeInput();
}

export function startChat() {
  startSettings(clearNotice);
  restoreChat();
  input.oninput = onDraftChange;
  input.onkeydown = (event) => {
    const typing = event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches;
    if (event.key !== "Enter" || typing) return;
    event.preventDefault();
    if (!event.repeat) sendDraft();
  };
  onPress(byId("send"), sendDraft);
  onPress(byId("stop"), () => activeRequest?.abort());
  onPress(byId("new-chat"), startNewChat);
  onPress(byId("start-over"), startNewChat);
  for (const idea of byId("ideas").children) onPress(idea, () => send(idea.textContent));
  scroller.onscroll = updateAutoScroll;

  const autoScroller = new ResizeObserver(() => {
    if (autoScroll) scroller.scrollTo(0, scroller.scrollHeight);
  });
  autoScroller.observe(log);
  autoScroller.observe(scroller);
  // The input cannot be measured while a phone shows the dashboard, so resize it when it reappears.
  new ResizeObserver(() => requestAnimationFrame(resizeInput)).observe(byId("chat"));

  // A phone may discard a hidden tab without firing pagehide, so save when it is hidden too.
  const saveReplySoFar = () => {
    if (activeRequest) conversation.saveTurns();
  };
  addEventListener("pagehide", saveReplySoFar);
  document.addEventListener("visibilitychange", saveReplySoFar);
}
