// The form that takes the chat's place for a pooling model. What it asks and shows depends on the task.

import { byId, element, formatCount, formatDuration, setText } from "./dom.js";
import { post } from "./server.js";
import { restore, save } from "./storage.js";

const MAX_LABELS = 5;
const MAX_VALUES = 4;
const NO_ENTITY = "O"; // The label of a token that is outside every entity.

const QUERY = "What does a stoker do?";
const DOCUMENTS = [
  "Penguins cannot fly, but they swim well.",
  "The boiler of a steam engine burns coal.",
  "A stoker shovels coal into the furnace of a steam engine.",
];

// `query` labels the first field, for a mode that has it. `run` returns the rows and the tokens used.
const MODES = {
  similarity: {
    title: "Compare texts",
    action: "Compare",
    query: "Text",
    texts: "Texts to compare it with, one on each line",
    example: DOCUMENTS,
    describe: (model) => `The cosine similarity of their embeddings, which have ${formatCount(model.output_size, "dimension")}.`,
    run: (query, texts) => rank(query, texts, { hasBars: true }),
  },
  ranking: {
    title: "Rank documents",
    action: "Rank",
    query: "Query",
    texts: "Documents, one on each line",
    example: DOCUMENTS,
    describe: () => "The model reads the query with each document, and scores the pair.",
    run: (query, texts) => rank(query, texts, { hasBars: false }), // A score may have any range.
  },
  classify: {
    title: "Classify texts",
    action: "Classify",
    texts: "Texts, one on each line",
    example: ["The engine ran beautifully all day.", "The fire went out and we were late again."],
    describe: (model) => `The most likely of the model's ${formatCount(model.output_size, "label")}.`,
    run: (_, texts, model) => classify(texts, model),
  },
  token_classify: {
    title: "Label tokens",
    action: "Label",
    texts: "Texts, one on each line",
    example: ["George Stephenson built locomotives in Newcastle for the Liverpool and Manchester Railway."],
    describe: (model) => `Each token's most likely of the model's ${formatCount(model.output_size, "label")}.`,
    run: (_, texts, model) => poolTokens(texts, (values) => bestLabel(values, model)),
  },
  token_embed: {
    title: "Embed tokens",
    action: "Embed",
    texts: "Texts, one on each line",
    example: [QUERY],
    describe: () => "The first values of each token's embedding.",
    run: (_, texts) => poolTokens(texts, (values) => `${values.slice(0, MAX_VALUES).map(formatScore).join(", ")}, …`),
  },
};

const form = byId("pooling-form");
const fields = form.elements;
let model = null; // The `pooling` key of /status.
let mode = null;
let latestRun = 0;

const formatScore = (score) => score.toFixed(3);
const nameLabel = (index, { labels }) => labels[index] ?? `Label ${index}`;

function bestLabel(values, model) {
  const label = nameLabel(values.indexOf(Math.max(...values)), model);
  return label === NO_ENTITY ? "" : label;
}

function scoreRow(text, score, hasBar) {
  const row = element("div", { class: "score" }, element("span", { dir: "auto" }, text), element("b", {}, formatScore(score)));
  if (hasBar) row.append(element("progress", { value: Math.max(0, score), "aria-hidden": "true" }));
  return row;
}

async function rank(query, documents, { hasBars }) {
  const { results, usage } = await post("v1/rerank", { query, documents, return_documents: false });
  const rows = results.map(({ index, relevance_score: score }) => element("li", {}, scoreRow(documents[index], score, hasBars)));
  return { rows, usage };
}

async function classify(texts, model) {
  const { data, usage } = await post("classify", { input: texts, use_activation: true });
  const rows = data.map(({ index, probs }) => {
    const best = [...probs.keys()].sort((a, b) => probs[b] - probs[a]).slice(0, MAX_LABELS);
    const scores = best.map((label) => scoreRow(nameLabel(label, model), probs[label], true));
    return element("li", {}, element("p", { dir: "auto" }, texts[index]), ...scores);
  });
  return { rows, usage };
}

// Shows each token with the note that `describe` makes of its values.
async function poolTokens(texts, describe) {
  // With no default prompt, the rows are those of the tokens that /tokenize gives.
  const { data, usage } = await post("pooling", { input: texts, prompt_name: "" });
  const rows = [];
  for (const { index, data: values } of data) {
    const { token_strs: tokens } = await post("tokenize", { prompt: texts[index], return_token_strs: true });
    const parts = tokens.flatMap((token, position) => {
      const note = describe(values[position]);
      return [note ? element("mark", {}, token, " ", element("small", {}, note)) : token, " "];
    });
    rows.push(element("li", {}, element("p", { class: "tokens", dir: "auto" }, ...parts)));
  }
  return { rows, usage };
}

function showOutcome(rows, summary, problem) {
  byId("results").replaceChildren(...rows);
  setText(byId("pooling-summary"), summary);
  setText(byId("pooling-problem"), problem);
}

async function run() {
  const texts = fields.texts.value.split("\n").filter((line) => line.trim());
  if (!texts.length) return showOutcome([], "", "Enter at least one text.");
  const thisRun = ++latestRun;
  const start = performance.now();
  byId("results").setAttribute("aria-busy", "true");
  setText(byId("pooling-summary"), "Working…");
  const answer = await mode.run(fields.query.value, texts, model).catch((error) => error);
  if (thisRun !== latestRun) return;
  byId("results").removeAttribute("aria-busy");
  if (answer instanceof Error) return showOutcome([], "", answer.message);
  const duration = formatDuration((performance.now() - start) / 1000);
  showOutcome(answer.rows, `${formatCount(texts.length, "text")} · ${formatCount(answer.usage.total_tokens, "token")} · ${duration}`, "");
}

function chooseMode({ tasks: [task], output_size: size }) {
  if (task === "embed") return MODES.similarity;
  return task === "classify" && size === 1 ? MODES.ranking : MODES[task];
}

// Shows the form in place of the chat, or the reverse. Another model may have started on the same port.
export function showPooling(pooling) {
  model = pooling;
  const chosen = pooling && chooseMode(pooling);
  if (chosen === mode) return;
  mode = chosen;
  byId("chat").hidden = Boolean(mode);
  byId("pooling").hidden = !mode;
  setText(byId("views").firstElementChild, mode?.action ?? "Chat");
  if (!mode) return;

  setText(byId("pooling-title"), mode.title);
  setText(byId("pooling-about"), mode.describe(model));
  setText(byId("query-label"), mode.query ?? "");
  setText(byId("texts-label"), mode.texts);
  setText(byId("run"), mode.action);
  fields.query.parentElement.hidden = fields.query.disabled = !mode.query;
  fields.query.value = QUERY;
  fields.texts.value = mode.example.join("\n");
  restore(`pooling ${mode.action}`, ({ query = "", texts = "" }) => {
    fields.query.value = query;
    fields.texts.value = texts;
  });
  showOutcome([], "", "");
}

export function startPooling() {
  form.oninput = () => save(`pooling ${mode.action}`, Object.fromEntries(new FormData(form)));
  form.onsubmit = (event) => {
    event.preventDefault();
    run();
  };
  fields.texts.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  };
}
