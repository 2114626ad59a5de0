// Runs the settings dialog, and turns its values into request fields.

import { byId } from "./dom.js";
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
  const { system, seed } = form.elements;
  const fields = { input };
  if (system.value.trim()) fields.instructions = system.value;
  for (const [name, field] of Object.entries(NUMBER_FIELDS)) {
    if (form.elements[name].value) fields[field] = form.elements[name].valueAsNumber;
  }
  if (seed.value) fields.seed = BigInt(seed.value);
  // A tool may be written as for a chat completion, which nests its fields in `function`.
  const tools = readTools()?.map((tool) => ({ ...(tool?.function ?? tool), type: "function" }));
  return tools?.length ? { ...fields, tools } : fields;
}

export function startSettings(onChange) {
  restore("settings", (values) => {
    for (const field of form.querySelectorAll("[name]")) field.value = values[field.name] ?? "";
  });
  byId("open-settings").onclick = () => dialog.showModal();
  form.oninput = () => {
    readTools();
    save("settings", Object.fromEntries(new FormData(form)));
    onChange();
  };
}
