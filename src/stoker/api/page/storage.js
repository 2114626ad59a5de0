// Saves state across reloads. It uses sessionStorage, so tabs do not overwrite each other, and nothing
// is left for whoever next uses this browser or serves on this port.

import { byId } from "./dom.js";

const VERSION = 1;
const PATH = new URL("..", import.meta.url).pathname;

const unsaved = new Set();

// Calls `use` with the saved value. One that cannot be read stays until something new is saved.
export function restore(name, use) {
  try {
    const { version, value } = JSON.parse(sessionStorage.getItem(`stoker-${name} ${PATH}`));
    if (version === VERSION) use(value);
  } catch {
    // Nothing is saved, or it is damaged, or storage is blocked.
  }
}

export function save(name, value) {
  try {
    sessionStorage.setItem(`stoker-${name} ${PATH}`, JSON.stringify({ version: VERSION, value }));
    unsaved.delete(name);
  } catch {
    unsaved.add(name);
  }
  byId("unsaved").hidden = unsaved.size === 0;
}
