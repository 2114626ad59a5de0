// Keeps the turns of the conversation, and converts them for the page, for a request and for storage.

import { byId, element } from "./dom.js";
import { Reply } from "./reply.js";
import { restore, save } from "./storage.js";

const log = byId("log");

class UserTurn {
  constructor(text) {
    this.text = text;
    this.node = element("article", { class: "user", "aria-label": "You" }, element("p", { dir: "auto" }, text));
  }

  get items() {
    return [{ role: "user", content: this.text }];
  }

  toJSON() {
    return { user: this.text };
  }
}

let turns = [];

export const items = () => turns.flatMap((turn) => turn.items);
export const lastReply = () => (turns.at(-1) instanceof Reply ? turns.at(-1) : null);
export const isEmpty = () => turns.length === 0;

function add(turn) {
  turns.push(turn);
  log.append(turn.node);
  return turn;
}

export const addMessage = (text) => add(new UserTurn(text));
export const addReply = () => add(new Reply());

// Removes a last reply that never began, and returns the text of the message that asked for it.
export function removeUnanswered() {
  if (lastReply()?.hasStarted === false) turns.pop().node.remove();
  if (!(turns.at(-1) instanceof UserTurn)) return "";
  const { node, text } = turns.pop();
  node.remove();
  return text;
}

export function clear() {
  turns = [];
  log.replaceChildren();
}

export function saveTurns() {
  save("chat", turns);
}

export function restoreTurns() {
  restore("chat", (saved) => {
    saved.map((turn) => (typeof turn.user === "string" ? new UserTurn(turn.user) : Reply.from(turn))).forEach(add);
  });
}
