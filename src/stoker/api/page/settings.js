// Runs the settings dialog, and turns its values into request fields.

import { byId } from "./dom.js";
import { request } from "./server.js";
import { restore, save } from "./storage.js";

// The request field for each setting that is a number.
const NUMBER_FIELDS = { temperature: "temperature", top_p: "top_p", max_tokens: "max_output_tokens" };

const form = byId("settings");
const dialog = byId("settings-dialog");

function readTools() {
  const field = form.elements.tools;
  let tools = null;
  try {
    tools = JSON.parse(field.value.trim() || "[]");
  } catch {
    // Reported below.
  }
  field.setCustomValidity(Array.isArray(tools) ? "" : "This is not a JSON array.");
  return tools;
}

// Returns whether the settings are valid. If not, it opens the dialog at the first invalid one.
export function checkSettings() {
  readTools();
  if (form.checkValidity()) return true;
  dialog.showModal();
  return form.reportValidity();
}

export function requestFields(input) {
  const { adapter, system, seed } = form.elements;
  const fields = { input };
  if (adapter.value) fields.model = adapter.value;
  if (system.value.trim()) fields.instructions = system.value;
  for (const [name, field] of Object.entries(NUMBER_FIELDS)) {
    if (form.elements[name].value) fields[field] = form.elements[name].valueAsNumber;
  }
  if (seed.value) fields.seed = BigInt(seed.value);
  // A tool may be written as for a chat completion, which nests its fields in `function`.
  const tools = readTools()?.map((tool) => ({ ...(tool?.function ?? tool), type: "function" }));
  return tools?.length ? { ...fields, tools } : fields;
}

// Offers the server's LoRA adapters. A name that was chosen earlier stays visible, so that it can be cleared.
async function listAdapters() {
  const reply = await request("v1/models").then((response) => response.json()).catch(() => null);
  const adapters = reply?.data.filter((model) => model.parent) ?? [];
  byId("adapters").replaceChildren(...adapters.map(({ id }) => new Option("", id)));
  byId("adapter-setting").hidden = !adapters.length && !form.elements.adapter.value;
}

export function startSettings(onChange) {
  restore("settings", (values) => {
    for (const field of form.querySelectorAll("[name]")) field.value = values[field.name] ?? "";
  });
  byId("open-settings").onclick = () => {
    dialog.showModal();
    listAdapters();
  };
  form.oninput = () => {
    readTools();
    save("settings", Object.fromEntries(new FormData(form)));
    onChange();
  };
}
