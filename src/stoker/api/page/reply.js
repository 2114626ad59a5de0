// Renders a streaming reply: its reasoning, text, tool calls and speed.

import { element, formatCount, formatDuration, formatNumber, setText } from "./dom.js";

const FENCE = /^\s*```[^`]*$/;
const FINISH_REASONS = { incomplete: "length", cancelled: "stopped" }; // By the status of a response.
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
  result = null;
  #input = element("input", { required: "", autocomplete: "off" });
  #answer = element("div"); // The form that asks for the result, or the result.
  name = element("code");
  arguments = element("pre");
  node = element("div", { class: "call" }, element("p", {}, "Tool call ", this.name), this.arguments, this.#answer);

  constructor(id, name, args) {
    this.id = id;
    this.name.append(name);
    this.arguments.append(args);
  }

  get item() {
    return { type: "function_call", call_id: this.id, name: this.name.textContent, arguments: this.arguments.textContent };
  }

  toJSON() {
    const named = { name: this.name.textContent, arguments: this.arguments.textContent };
    return { id: this.id, function: named, result: this.result };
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
  response = null; // While a background response runs: its id, and the number of the last event applied.
  #calls = [];
  #content = "";
  #finishReason = null;
  #tokens = 0;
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
    return this.#tokens > 0;
  }

  // The calls to include in later requests. One that was cut off is left out.
  get #completeCalls() {
    return this.#finishReason === "tool_calls" ? this.#calls : [];
  }

  get #reasoningText() {
    return this.#reasoning.hidden ? undefined : this.#reasoningBody.textContent;
  }

  // The input items for this turn: what the model wrote, and the results of its calls.
  get items() {
    const text = this.#reasoningText;
    const answered = this.#completeCalls.filter((call) => call.result !== null);
    return [
      ...(text ? [{ type: "reasoning", content: [{ type: "reasoning_text", text }] }] : []),
      { role: "assistant", content: this.#content },
      ...this.#completeCalls.map((call) => call.item),
      ...answered.map((call) => ({ type: "function_call_output", call_id: call.id, output: call.result })),
    ];
  }

  toJSON() {
    return {
      content: this.#content,
      reasoning: this.#reasoningText,
      calls: this.#calls,
      ending: this.#finishReason,
      tokens: this.#tokens,
      first: this.#firstTokenMs,
      last: this.#lastTokenMs,
      response: this.response,
    };
  }

  static from({ content, reasoning, calls, ending, tokens, first, last, response }) {
    const reply = new Reply();
    reply.#addReasoning(reasoning ?? "");
    reply.#addText(content);
    for (const call of calls) reply.#addCall(call.id, call.function.name, call.function.arguments).setResult(call.result);
    reply.#tokens = tokens;
    reply.#firstTokenMs = first;
    reply.#lastTokenMs = last;
    reply.#showSpeed();
    if (response && !ending) reply.response = response;
    else reply.end(ending ?? "reloaded");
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

  // Applies one event of the Responses API.
  add({ type, sequence_number, response, item, delta, progress }) {
    if (type === "response.created" && response.background) this.response = { id: response.id };
    if (this.response) this.response.lastEvent = sequence_number;
    if (type === "response.reasoning_text.delta") this.#addReasoning(delta);
    if (type === "response.output_text.delta") this.#addText(delta);
    if (type === "response.output_item.added" && item.type === "function_call") this.#addCall(item.call_id, item.name, "");
    if (type === "response.function_call_arguments.delta") this.#calls.at(-1).arguments.append(delta);
    // The server's times hold even for events that arrive together, after a reload.
    if (progress) {
      this.#tokens = progress.output_tokens;
      this.#firstTokenMs = progress.first_token_seconds * 1000;
      this.#lastTokenMs = progress.last_token_seconds * 1000;
    }
    if (response?.usage) {
      this.#tokens = response.usage.output_tokens;
      this.totalTokens = response.usage.total_tokens;
      this.#finishReason = FINISH_REASONS[response.status] ?? (this.#calls.length ? "tool_calls" : "stop");
    }
    this.#showSpeed();
  }

  end(ending) {
    this.response = null;
    this.#finishReason ??= ending;
    this.#answerText.end();
    this.#showSpeed();
    this.node.removeAttribute("aria-busy");
  }

  #addReasoning(delta) {
    const text = this.#reasoning.hidden ? delta.trimStart() : delta;
    if (!text) return;
    this.#reasoningBody.append(text);
    this.#reasoning.hidden = false;
  }

  #addText(delta) {
    this.#answerText.add(delta);
    this.#content += delta;
  }

  #addCall(id, name, args) {
    const call = new ToolCall(id, name, args);
    this.#calls.push(call);
    this.#speed.before(call.node);
    return call;
  }

  #showSpeed() {
    if (!this.hasStarted) return;
    const seconds = (this.#lastTokenMs - this.#firstTokenMs) / 1000;
    const parts = [
      this.#tokens > 1 && seconds > 0 && `${formatNumber((this.#tokens - 1) / seconds)} tokens/s`,
      formatCount(this.#tokens, "token"),
      this.#firstTokenMs !== null && `first after ${formatDuration(this.#firstTokenMs / 1000)}`,
      FINISH_LABELS[this.#finishReason],
    ];
    setText(this.#speed, parts.filter(Boolean).join(" · "));
  }
}
