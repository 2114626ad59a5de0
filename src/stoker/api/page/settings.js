// Runs the settings dialog, and turns its values into request fields.

import { byId } from "./dom.js";
import { restore, save } from "./storage.js";

const NUMBER_FIELDS = ["temperature", "top_p", "max_tokens"];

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

export function requestFields(messages) {
  const { system, seed } = form.elements;
  const systemMessages = system.value.trim() ? [{ role: "system", content: system.value }] : [];
  const fields = { messages: [...systemMessages, ...messages] };
  for (const name of NUMBER_FIELDS) {
    if (form.elements[name].value) fields[name] = form.elements[name].valueAsNumber;
  }
  if (seed.value) fields.seed = BigInt(seed.value);
  const tools = readTools();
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
