// Follows the server's models and pulls, which other clients change too, and says when it is away.

import { call } from "./api.js";
import { askForKey, AWAY, byId, isAway, setText, stopAskingForKey } from "./page.js";

const POLL_MS = 1500;
const listeners = [];
let [started, drawn] = [0, 0]; // polls are numbered, so that a slow one does not draw over a newer one

/** `draw` gets /v1/library's fields and `models`. `returned` is true if the server had been away. */
export const onPoll = (draw) => listeners.push(draw);

export async function poll() {
  const number = ++started;
  let state;
  try {
    const signal = AbortSignal.timeout(20_000);
    const library = await call("v1/library", undefined, signal);
    state = { ...library, models: (await call("v1/models", undefined, signal)).data };
  } catch (error) {
    if (number > drawn) {
      drawn = number;
      showFailure(error);
    }
    throw error;
  }
  if (number < drawn) return;
  drawn = number;
  const returned = byId("away").textContent !== "";
  setText(byId("away"), "");
  stopAskingForKey();
  for (const draw of listeners) draw({ ...state, returned });
}

/** A poll whose failure needs no more than the notice that it puts up. */
export const refresh = () => poll().catch(() => {});

/** Drop the polls that are on their way, which may have been answered before a change. */
export const forgetRunningPolls = () => (drawn = ++started);

function showFailure(error) {
  if (error.status === 401) {
    setText(byId("away"), "");
    askForKey();
  } else {
    setText(byId("away"), isAway(error) ? AWAY : `The models could not be listed. ${error.message}`);
  }
}

addEventListener("focus", refresh);
(async () => {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    if (!document.hidden) await refresh();
  }
})();
