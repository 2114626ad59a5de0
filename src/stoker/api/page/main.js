// Starts the page: the chat, the polling of the server's status, and the key.

import { setContext, startChat } from "./chat.js";
import { byId, setText } from "./dom.js";
import { showState, showStatus } from "./live.js";
import { updateNotice } from "./notice.js";
import { readStatus, setKey } from "./server.js";

const POLL_MS = 1000;

let timer;
let polls = 0;

// A hidden tab asks nothing, and neither does one that was refused.
async function poll(keyIsNew = false) {
  clearTimeout(timer);
  if (document.hidden) return;
  const mine = ++polls;
  const answer = await readStatus().catch((error) => error);
  if (mine !== polls) return;
  updateNotice(answer.state === "ready");
  if (answer.plan) setContext(answer.plan.max_len);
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
poll();
