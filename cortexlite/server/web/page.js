// What both pages share: making elements, showing a failure, and asking for the key.

import { secrets } from "./api.js";

export const byId = (id) => document.getElementById(id);

/** Children that are strings become text nodes, so nothing is ever parsed as HTML. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function askForKey() {
  if (!byId("unlock").hidden) return;
  byId("problem").textContent = "This server needs its API key.";
  byId("unlock").hidden = false;
  byId("key").focus();
}

/** An event handler whose failure is shown on the page. */
export const showingErrors = (action) => async (event) => {
  event?.preventDefault();
  byId("problem").textContent = "";
  try {
    await action(event);
  } catch (error) {
    if (error.status === 401) askForKey();
    else if (!error.unreachable || !byId("away")) byId("problem").textContent = error.message;
  }
};

/** Run `load` now, and again whenever a key is entered. */
export function start(load) {
  byId("unlock").onsubmit = showingErrors(async () => {
    const given = byId("key").value.trim();
    const invisible = given.match(/[\p{C}\p{Z}]/u)?.[0];
    try {
      secrets.apiKey = given.replace(/\p{Cc}/gu, "?");
      await load();
    } catch (error) {
      if (error.status !== 401) throw error;
      delete secrets.apiKey;
      byId("key-problem").textContent = `That key is wrong.${invisible ? " It has an invisible character or a space in it." : ""}`;
      return byId("key").select();
    }
    byId("key-problem").textContent = byId("key").value = "";
    byId("unlock").hidden = true;
    byId("message")?.focus();
  });
  showingErrors(load)();
}
