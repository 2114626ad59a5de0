// The page's entry point. It starts the chat and the pooling form, polls the server's status and asks for the API key.

import { setContextLength, startChat } from "./chat.js";
import { byId, setText } from "./dom.js";
import { showState, showStatus } from "./live.js";
import { updateNotice } from "./notice.js";
import { showPooling, startPooling } from "./pooling.js";
import { readStatus, setKey } from "./server.js";

const POLL_MS = 1000;

let timer;
let polls = 0;

// Fetches /status and schedules the next poll. Polling stops in a hidden tab and after a 401.
async function poll(keyIsNew = false) {
  clearTimeout(timer);
  if (document.hidden) return;
  const pollNumber = ++polls;
  const answer = await readStatus().catch((error) => error);
  if (pollNumber !== polls) return; // A newer poll has started.
  updateNotice(answer.state === "ready");
  if (answer.plan) {
    setContextLength(answer.plan.max_len);
    showPooling(answer.pooling);
  }
  const locked = answer.status === 401;
  byId("unlock").hidden = !locked;
  if (locked) {
    showState("locked");
    if (keyIsNew) setText(byId("key-problem"), "The server did not accept that key.");
    if (!byId("key-dialog").open) byId("key-dialog").showModal();
    return;
  }
  byId("key-dialog").close();
  setText(byId("key-problem"), "");
  timer = setTimeout(poll, POLL_MS);
  if (answer instanceof Error) showState("offline");
  else showStatus(answer);
}

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  event.target.reset();
  setText(byId("key-problem"), "");
  poll(true);
};
byId("unlock").onclick = () => byId("key-dialog").showModal();

for (const tab of byId("views").children) {
  tab.onclick = () => {
    document.body.dataset.view = tab.value;
    for (const each of byId("views").children) each.setAttribute("aria-pressed", each === tab);
  };
}

document.addEventListener("visibilitychange", () => poll());
startChat();
startPooling();
poll();
