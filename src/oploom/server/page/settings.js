// The settings dialog.

import { thisBrowser, thisTab } from "./storage.js";

const SAMPLING = ["temperature", "top_p", "max_tokens", "seed"];

const dialog = document.querySelector("#settings");
const form = dialog.querySelector("form");

export const settings = { ...thisBrowser.load("settings", {}), key: thisTab.load("key", "") };

/** Empty fields are left out, so that the model's own defaults apply. */
export function samplingOptions() {
  const given = SAMPLING.filter((name) => settings[name]);
  return Object.fromEntries(given.map((name) => [name, Number(settings[name])]));
}

/** Resolves to whether the user saved. */
export function editSettings(complaint = "") {
  for (const field of form.querySelectorAll("[name]")) field.value = settings[field.name] ?? "";
  form.querySelector(".error").textContent = complaint;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "save");
  });
}

export function askForKey() {
  const saved = editSettings(
    settings.key ? "The server did not accept this API key." : "This server needs an API key.",
  );
  form.elements.key.focus();
  form.elements.key.select();
  return saved;
}

form.addEventListener("submit", () => {
  const { key, ...lasting } = Object.fromEntries(new FormData(form));
  Object.assign(settings, lasting, { key: key.trim() });
  thisBrowser.save("settings", lasting);
  thisTab.save("key", settings.key);
});

document.querySelector("#cancel-settings").addEventListener("click", () => dialog.close());
