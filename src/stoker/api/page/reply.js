// One reply as it streams in: reasoning, text, tool calls and speed.

import { duration, element, number, setText, some } from "./dom.js";

const FENCE = /^\s*```[^`]*$/;
const ENDINGS = {
  length: "reached the token limit",
  stopped: "stopped",
  failed: "cut short",
  reloaded: "cut short by a reload",
};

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
      this.#block = this.node.appendChild(code ? element("pre", { tabindex: "0" }) : element("p", { dir: "auto" }));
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
  result = null;
  #input = element("input", { required: "", autocomplete: "off" });
  #answer = element("div"); // The form that asks for the result, or the result.
  name = element("code");
  arguments = element("pre");
  node = element("div", { class: "call" }, element("p", {}, "Tool call ", this.name), this.arguments, this.#answer);

  add(delta) {
    this.id ||= delta.id ?? "";
    this.name.append(delta.function?.name ?? "");
    this.arguments.append(delta.function?.arguments ?? "");
  }

  toJSON() {
    const named = { name: this.name.textContent, arguments: this.arguments.textContent };
    return { id: this.id, type: "function", function: named };
  }

  // Shows it in place of the form. With null, neither is shown.
  setResult(result) {
    this.result = result;
    this.#answer.replaceChildren();
    if (result === null) return;
    this.#input.value = result;
    this.#answer.append(element("p", {}, "Result"), element("pre", {}, result));
  }

  // The page runs no tool: the person answers in its place.
  askForResult(onResult) {
    const form = element("form", {}, element("label", {}, "Result", this.#input), element("button", {}, "Answer"));
    form.onsubmit = (event) => {
      event.preventDefault();
      this.setResult(this.#input.value);
      onResult();
    };
    this.result = null;
    this.#answer.replaceChildren(form);
  }
}

export class Reply {
  totalTokens = 0; // With those of its prompt.
  #calls = [];
  #content = "";
  #ending = null;
  #tokens = 0;
  #began = performance.now();
  #first = null; // Milliseconds from then to the first token, and to the last.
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

  // Half a call could not be sent back.
  get #wholeCalls() {
    return this.#ending === "tool_calls" ? this.#calls : [];
  }

  get #thought() {
    return this.#reasoning.hidden ? undefined : this.#thoughts.textContent;
  }

  // What later turns are told of it, and of the results of its calls.
  get messages() {
    const message = { role: "assistant", content: this.#content, reasoning: this.#thought };
    if (this.#wholeCalls.length) message.tool_calls = this.#wholeCalls;
    const answered = this.#wholeCalls.filter((call) => call.result !== null);
    return [message, ...answered.map((call) => ({ role: "tool", tool_call_id: call.id, content: call.result }))];
  }

  toJSON() {
    return {
      content: this.#content,
      reasoning: this.#thought,
      calls: this.#calls.map((call, index) => ({ ...call.toJSON(), index, result: call.result })),
      ending: this.#ending,
      tokens: this.#tokens,
      first: this.#first,
      last: this.#last,
    };
  }

  static from({ content, reasoning, calls, ending, tokens, first, last }) {
    const reply = new Reply();
    reply.add({ choices: [{ delta: { content, reasoning, tool_calls: calls } }] });
    for (const { index, result } of calls) reply.#calls[index].setResult(result);
    [reply.#tokens, reply.#first, reply.#last] = [tokens, first, last];
    reply.end(ending ?? "reloaded");
    return reply;
  }

  // If every call has a result, nothing came of sending them, so all are asked for again.
  askForResults(onResult) {
    const unanswered = () => this.#wholeCalls.filter((call) => call.result === null);
    for (const call of unanswered().length ? unanswered() : this.#wholeCalls) {
      call.askForResult(() => onResult(unanswered().length === 0));
    }
  }

  stopAsking() {
    for (const call of this.#calls) call.setResult(call.result);
  }

  add(chunk) {
    this.#tokens = chunk.usage?.completion_tokens ?? this.#tokens;
    this.totalTokens = chunk.usage?.total_tokens ?? this.totalTokens;
    for (const { delta, finish_reason } of chunk.choices) {
      this.#last = performance.now() - this.#began;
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
        if (!this.#calls[part.index]) {
          this.#calls[part.index] = new Call();
          this.#speed.before(this.#calls[part.index].node);
        }
        this.#calls[part.index].add(part);
      }
    }
    this.#showSpeed();
  }

  end(ending) {
    this.#ending ??= ending;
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
      `first after ${duration(this.#first / 1000)}`,
      ENDINGS[this.#ending],
    ];
    setText(this.#speed, parts.filter(Boolean).join(" · "));
  }
}
