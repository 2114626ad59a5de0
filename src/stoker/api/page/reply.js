// Renders a streaming reply: its reasoning, text, tool calls and speed.

import { element, formatCount, formatDuration, formatNumber, setText } from "./dom.js";

const FENCE = /^\s*```[^`]*$/;
const FINISH_LABELS = {
  length: "reached the token limit",
  stopped: "stopped",
  failed: "cut short",
  reloaded: "cut short by a reload",
};

// Renders text, with fenced blocks as code. No other Markdown is interpreted.
class AnswerText {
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

// Renders a tool call, with a form in which the user enters its result.
class ToolCall {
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

  // Shows the result in place of the form. With null, neither is shown.
  setResult(result) {
    this.result = result;
    this.#answer.replaceChildren();
    if (result === null) return;
    this.#input.value = result;
    this.#answer.append(element("p", {}, "Result"), element("pre", {}, result));
  }

  // Shows the form. The page runs no tools, so the user types the result.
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

// One assistant turn.
export class Reply {
  totalTokens = 0; // Including those of its prompt.
  #calls = [];
  #content = "";
  #finishReason = null;
  #tokens = 0;
  #startTime = performance.now();
  #firstTokenMs = null; // Milliseconds from the start to the first token, and to the last.
  #lastTokenMs = null;
  #reasoningBody = element("p", { dir: "auto" });
  #reasoning = element("details", { open: "", hidden: "" }, element("summary", {}, "Reasoning"), this.#reasoningBody);
  #answerText = new AnswerText();
  #speed = element("footer", { class: "speed" }, "Waiting for the first token");
  node = element(
    "article",
    { class: "reply", "aria-label": "Model", "aria-busy": "true" },
    this.#reasoning,
    this.#answerText.node,
    this.#speed,
  );

  get hasStarted() {
    return this.#firstTokenMs !== null;
  }

  // The calls to include in later requests. One that was cut off is left out.
  get #completeCalls() {
    return this.#finishReason === "tool_calls" ? this.#calls : [];
  }

  get #reasoningText() {
    return this.#reasoning.hidden ? undefined : this.#reasoningBody.textContent;
  }

  // The chat messages for this turn: the assistant message, and the results of its calls.
  get messages() {
    const message = { role: "assistant", content: this.#content, reasoning: this.#reasoningText };
    if (this.#completeCalls.length) message.tool_calls = this.#completeCalls;
    const answered = this.#completeCalls.filter((call) => call.result !== null);
    return [message, ...answered.map((call) => ({ role: "tool", tool_call_id: call.id, content: call.result }))];
  }

  toJSON() {
    return {
      content: this.#content,
      reasoning: this.#reasoningText,
      calls: this.#calls.map((call, index) => ({ ...call.toJSON(), index, result: call.result })),
      ending: this.#finishReason,
      tokens: this.#tokens,
      first: this.#firstTokenMs,
      last: this.#lastTokenMs,
    };
  }

  static from({ content, reasoning, calls, ending, tokens, first, last }) {
    const reply = new Reply();
    reply.add({ choices: [{ delta: { content, reasoning, tool_calls: calls } }] });
    for (const { index, result } of calls) reply.#calls[index].setResult(result);
    reply.#tokens = tokens;
    reply.#firstTokenMs = first;
    reply.#lastTokenMs = last;
    reply.end(ending ?? "reloaded");
    return reply;
  }

  // Asks for the missing tool results. If none is missing, sending them failed, so all are asked for again.
  askForResults(onResult) {
    const unanswered = () => this.#completeCalls.filter((call) => call.result === null);
    for (const call of unanswered().length ? unanswered() : this.#completeCalls) {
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
      this.#lastTokenMs = performance.now() - this.#startTime;
      this.#firstTokenMs ??= this.#lastTokenMs;
      this.#finishReason = finish_reason;
      const reasoning = this.#reasoning.hidden ? delta.reasoning?.trimStart() : delta.reasoning;
      if (reasoning) {
        this.#reasoningBody.append(reasoning);
        this.#reasoning.hidden = false;
      }
      if (delta.content) {
        this.#content += delta.content;
        this.#answerText.add(delta.content);
      }
      for (const part of delta.tool_calls ?? []) {
        if (!this.#calls[part.index]) {
          this.#calls[part.index] = new ToolCall();
          this.#speed.before(this.#calls[part.index].node);
        }
        this.#calls[part.index].add(part);
      }
    }
    this.#showSpeed();
  }

  end(ending) {
    this.#finishReason ??= ending;
    this.#answerText.end();
    this.#showSpeed();
    this.node.removeAttribute("aria-busy");
  }

  #showSpeed() {
    if (!this.hasStarted) return;
    const seconds = (this.#lastTokenMs - this.#firstTokenMs) / 1000;
    const parts = [
      this.#tokens > 1 && seconds > 0 && `${formatNumber((this.#tokens - 1) / seconds)} tokens/s`,
      formatCount(this.#tokens, "token"),
      `first after ${formatDuration(this.#firstTokenMs / 1000)}`,
      FINISH_LABELS[this.#finishReason],
    ];
    setText(this.#speed, parts.filter(Boolean).join(" · "));
  }
}
