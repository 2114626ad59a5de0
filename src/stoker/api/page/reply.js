// One reply as it streams in: reasoning, text, tool calls and speed.

import { duration, element, number, setText, some } from "./dom.js";

const FENCE = /^\s*```[^`]*$/;
const ENDINGS = { length: "reached the token limit", stopped: "stopped", failed: "cut short" };

// Text, with what is between fences set apart as code. Nothing else of Markdown is read.
class Prose {
  node = element("div", { class: "answer" });
  #block = this.node.appendChild(element("p", { dir: "auto" }));
  #line = this.#block.appendChild(new Text());

  add(text) {
    text.split("\n").forEach((piece, index) => {
      if (index) this.endLine();
      this.#line.appendData(piece);
    });
  }

  endLine() {
    if (FENCE.test(this.#line.data)) {
      this.#line.remove();
      while (this.#block.lastChild?.data === "\n") this.#block.lastChild.remove();
      const code = this.#block.localName === "p";
      this.#block = this.node.appendChild(element(code ? "pre" : "p", { dir: "auto" }));
    } else if (this.#line.data || this.#block.childNodes.length > 1) {
      this.#line.appendData("\n");
    } else {
      this.#line.remove();
    }
    this.#line = this.#block.appendChild(new Text());
  }

  end() {
    this.endLine();
    this.#line.remove();
    if (!this.#block.hasChildNodes()) this.#block.remove();
  }
}

class Call {
  id = "";
  name = element("code");
  arguments = element("pre");
  node = element("div", { class: "call" }, element("p", {}, "Tool call ", this.name), this.arguments);

  add(delta) {
    this.id ||= delta.id ?? "";
    this.name.append(delta.function?.name ?? "");
    this.arguments.append(delta.function?.arguments ?? "");
  }

  toJSON() {
    const named = { name: this.name.textContent, arguments: this.arguments.textContent };
    return { id: this.id, type: "function", function: named };
  }

  // The page runs no tool: the person answers in its place.
  askForResult(onResult) {
    const input = element("input", { required: "", autocomplete: "off" });
    const label = element("label", {}, "Result", input);
    const form = this.node.appendChild(element("form", {}, label, element("button", {}, "Answer")));
    form.onsubmit = (event) => {
      event.preventDefault();
      form.replaceWith(element("p", {}, "Result"), element("pre", {}, input.value));
      onResult({ role: "tool", tool_call_id: this.id, content: input.value });
    };
  }
}

export class Reply {
  calls = [];
  #content = "";
  #ending = null;
  #tokens = 0;
  #began = performance.now();
  #first = null;
  #last = null;
  #thoughts = element("p", { dir: "auto" });
  #reasoning = element("details", { open: "", hidden: "" }, element("summary", {}, "Reasoning"), this.#thoughts);
  #prose = new Prose();
  #speed = element("footer", { class: "speed" }, "Waiting for the first token");
  node = element(
    "article",
    { class: "reply", "aria-label": "Model", "aria-busy": "true" },
    this.#reasoning,
    this.#prose.node,
    this.#speed,
  );

  get begun() {
    return this.#first !== null;
  }

  // What later turns are told of it.
  get message() {
    const message = { role: "assistant", content: this.#content };
    if (!this.#reasoning.hidden) message.reasoning = this.#thoughts.textContent;
    if (this.calls.length) message.tool_calls = this.calls;
    return message;
  }

  add(chunk) {
    this.#tokens = chunk.usage?.completion_tokens ?? this.#tokens;
    for (const { delta, finish_reason } of chunk.choices) {
      this.#last = performance.now();
      this.#first ??= this.#last;
      this.#ending = finish_reason;
      const thought = this.#reasoning.hidden ? delta.reasoning?.trimStart() : delta.reasoning;
      if (thought) {
        this.#thoughts.append(thought);
        this.#reasoning.hidden = false;
      }
      if (delta.content) {
        this.#content += delta.content;
        this.#prose.add(delta.content);
      }
      for (const part of delta.tool_calls ?? []) {
        if (!this.calls[part.index]) {
          this.calls[part.index] = new Call();
          this.#speed.before(this.calls[part.index].node);
        }
        this.calls[part.index].add(part);
      }
    }
    this.#showSpeed();
  }

  end(ending) {
    this.#ending ??= ending;
    if (this.#ending !== "tool_calls") this.calls = []; // Half a call could not be sent back.
    this.#prose.end();
    this.#showSpeed();
    this.node.removeAttribute("aria-busy");
  }

  #showSpeed() {
    if (!this.begun) return;
    const seconds = (this.#last - this.#first) / 1000;
    const parts = [
      this.#tokens > 1 && seconds > 0 && `${number((this.#tokens - 1) / seconds)} tokens/s`,
      some(this.#tokens, "token"),
      `first after ${duration((this.#first - this.#began) / 1000)}`,
      ENDINGS[this.#ending],
    ];
    setText(this.#speed, parts.filter(Boolean).join(" · "));
  }
}
