// What both pages share: making elements, showing a failure, and asking for the key.

import { session } from "./api.js";
import "./presses.js";

export const AWAY = "The server is away. This page goes on when it is back.";

export const byId = (id) => document.getElementById(id);

/** Children that are strings become text nodes, so nothing is ever parsed as HTML. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Set an element's text only if it differs, so that a selection in it survives a poll. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** Give a <select> these [value, label] pairs. If it has them already, an open menu stays open. */
export function setOptions(select, pairs) {
  const shown = [...select.options].map((option) => [option.value, option.textContent]);
  if (JSON.stringify(shown) !== JSON.stringify(pairs)) select.replaceChildren(...pairs.map(([value, label]) => new Option(label, value)));
}

export function askForKey() {
  if (!byId("unlock").hidden) return;
  byId("unlock").hidden = false;
  // A poll may be what asks, and the rest of a half-typed message must not land in the key's box.
  if (!document.activeElement.matches("input, textarea") || !document.activeElement.value) byId("key").focus();
}

export function stopAskingForKey() {
  if (byId("unlock").hidden) return;
  const hadFocus = byId("unlock").contains(document.activeElement);
  byId("key-problem").textContent = byId("key").value = "";
  byId("unlock").hidden = true;
  if (hadFocus) byId("message")?.focus();
}

/** True of a failure that says only that the server is not there to be asked. */
export const isAway = (error) => error.unreachable || error.code === "draining";
export const clearProblem = () => setText(byId("problem"), "");

/** An event handler whose failure is shown on the page. */
export const showingErrors = (action) => async (event) => {
  event?.preventDefault();
  clearProblem();
  try {
    await action(event);
  } catch (error) {
    if (error.status === 401) {
      askForKey();
      byId("key").focus();
    } else if (isAway(error) && byId("away")) {
      setText(byId("away"), AWAY); // the next poll that succeeds clears it
    } else {
      byId("problem").textContent = error.message;
      byId("problem").scrollIntoView({ block: "nearest" });
    }
  }
};

/** Run `load` now, and again whenever a key is entered. */
export function start(load) {
  byId("unlock").onsubmit = showingErrors(async () => {
    const given = byId("key").value.trim();
    const invisible = given.match(/[\p{C}\p{Z}]/u)?.[0];
    try {
      session.apiKey = given.replace(/\p{Cc}/gu, "?");
      await load();
    } catch (error) {
      if (error.status !== 401) throw error;
      byId("key-problem").textContent = `That key is wrong.${invisible ? " It has an invisible character or a space in it." : ""}`;
      return byId("key").select();
    }
    stopAskingForKey();
  });
  showingErrors(load)();
}

export async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page on plain HTTP has no navigator.clipboard, unless it is on loopback.
  const fill = (event) => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", text);
  };
  addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  removeEventListener("copy", fill);
  if (!copied) throw new Error("The browser does not let this page copy. Open it over HTTPS, or at localhost.");
}
