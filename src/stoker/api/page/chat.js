// The conversation: sending, stopping and settings.

import { byId, element, setText } from "./dom.js";
import { Reply } from "./reply.js";
import { chatChunks } from "./server.js";

const NUMBERS = ["temperature", "top_p", "max_tokens", "seed"];

const [log, box, scroller, settings] = ["log", "message", "scroller", "settings"].map(byId);
let messages = [];
let running = null; // The AbortController of the reply that is coming.
let following = true; // The view follows the reply, unless the reader has scrolled back.
let lastTop = 0;

function readTools() {
  const field = settings.elements.tools;
  let tools = null;
  try {
    tools = JSON.parse(field.value.trim() || "[]");
  } catch {
    // Reported below.
  }
  field.setCustomValidity(Array.isArray(tools) ? "" : "This is not a JSON array.");
  return tools;
}

function requestFields() {
  const { system } = settings.elements;
  const opening = system.value.trim() ? [{ role: "system", content: system.value }] : [];
  const fields = { messages: [...opening, ...messages] };
  for (const name of NUMBERS) {
    if (settings.elements[name].value) fields[name] = settings.elements[name].valueAsNumber;
  }
  const tools = readTools();
  return tools?.length ? { ...fields, tools } : fields;
}

function setRunning(controller) {
  const [shown, gone] = (controller ? ["stop", "send"] : ["send", "stop"]).map(byId);
  const focused = document.activeElement === gone;
  running = controller;
  shown.hidden = false;
  gone.hidden = true;
  if (focused) shown.focus();
}

function setDraft(text) {
  box.value = text;
  fitBox();
}

function fitBox() {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

// Resolves to whether the model said anything.
async function generate() {
  const [reply, controller, conversation] = [new Reply(), new AbortController(), messages];
  setRunning(controller);
  setText(byId("notice"), "");
  log.append(reply.node);
  following = true;
  let ending = "stopped";
  try {
    for await (const chunk of chatChunks(requestFields(), controller.signal)) reply.add(chunk);
  } catch (error) {
    if (!controller.signal.aborted) {
      ending = "failed";
      setText(byId("notice"), error.message);
    }
  }
  reply.end(ending);
  setRunning(null);
  if (reply.begun) conversation.push(reply.message);
  else reply.node.remove();

  let unanswered = reply.calls.length;
  for (const call of reply.calls) {
    call.askForResult((result) => {
      conversation.push(result);
      if (--unanswered === 0) generate();
    });
  }
  return reply.begun;
}

async function send(text) {
  if (running || !text.trim()) return;
  readTools();
  if (!settings.checkValidity()) {
    byId("settings-dialog").showModal();
    settings.reportValidity();
    return;
  }
  const bubble = element("article", { class: "user", "aria-label": "You" }, element("p", { dir: "auto" }, text));
  for (const form of log.querySelectorAll("form")) form.remove();
  messages.push({ role: "user", content: text });
  log.append(bubble);
  setDraft("");
  if (!(await generate()) && bubble.isConnected) {
    // It goes back to the box, to be changed or sent again.
    messages.pop();
    bubble.remove();
    setDraft([text, box.value].filter(Boolean).join("\n"));
  }
}

function startOver() {
  running?.abort();
  messages = [];
  log.replaceChildren();
  setText(byId("notice"), "");
  box.focus();
}

function followReader() {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  following = scrollHeight - scrollTop - clientHeight < 24 || (following && scrollTop >= lastTop);
  lastTop = scrollTop;
}

export function startChat() {
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    send(box.value);
  };
  box.oninput = fitBox;
  box.onkeydown = (event) => {
    const typing = event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches;
    if (event.key !== "Enter" || typing) return;
    event.preventDefault();
    send(box.value);
  };
  byId("stop").onclick = () => running?.abort();
  byId("new-chat").onclick = startOver;
  byId("open-settings").onclick = () => byId("settings-dialog").showModal();
  settings.elements.tools.oninput = readTools;
  for (const idea of byId("ideas").children) idea.onclick = () => send(idea.textContent);
  scroller.onscroll = followReader;
  new ResizeObserver(() => following && scroller.scrollTo(0, scroller.scrollHeight)).observe(log);
}
