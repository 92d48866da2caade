// The catalog and the pulls. A catalog entry's pull is shown in its own row, so that no row moves.

import { call, storage } from "./api.js";
import { byId, isAway, setText } from "./page.js";
import { forgetRunningPolls, onPoll, refresh } from "./poll.js";
import { drawRows, facts, placeInWords, scrollToRow, size } from "./rows.js";

const INTERRUPTED = "Interrupted: the server restarted, or another client cancelled it.";
const form = byId("pull");
const local = storage("localStorage");
const awaited = new Set(); // this tab's pulls, whose end it announces
const starting = new Set(); // those that the server has not answered for yet
const refusals = new Map(); // by name: why the server would not start it
let advice = null; // asked for when the catalog is first shown, since the server then checks its GPUs
let state = { models: [], catalog: [], pulls: [] };

// The server forgets its pulls when it stops, so the browser remembers those that it started.
const unfinished = () => JSON.parse(local.pulls1 ?? "[]");
const remember = (id) => (local.pulls1 = JSON.stringify([...new Set([...unfinished(), id])]));
const forget = (id) => (local.pulls1 = JSON.stringify(unfinished().filter((other) => other !== id)));

export async function pull(id) {
  if (starting.has(id)) return;
  starting.add(id);
  refusals.delete(id);
  setText(byId("pulled"), "");
  draw();
  try {
    await call("v1/models/pull", { model: id, background: true });
    forgetRunningPolls();
    awaited.add(id);
    remember(id);
  } catch (error) {
    if (!isAway(error) && error.status !== 401) refusals.set(id, error.message); // the poll shows those two
  }
  await refresh();
  starting.delete(id);
  draw();
  scrollToPull(id);
}

async function cancel(id) {
  refusals.delete(id);
  awaited.delete(id);
  forget(id);
  // If this fails, either the pull is gone already or the poll shows why.
  await call("v1/models/cancel", { model: id }).catch(() => {});
  await refresh();
}

function scrollToPull(id) {
  for (const list of ["pulls", "catalog"]) scrollToRow(byId(list), id);
}

function speed(bytes) {
  return bytes >= 1e6 ? `${(bytes / 1e6).toFixed(2)} MB/s` : `${Math.round(bytes / 1e3)} kB/s`;
}

function runningRow({ id, progress, planned, bytes_per_second }) {
  const downloading = progress?.status === "downloading";
  const status = downloading ? `${size(progress.completed)} of ${size(progress.total)}` : (progress?.status ?? "asking the hub");
  return {
    name: id,
    lines: [facts(status, bytes_per_second && speed(bytes_per_second)), planned && `needs about ${size(planned.memory)} of memory`],
    progress: progress?.completed ? progress.completed / progress.total : "unknown",
    buttons: [["Cancel", starting.has(id) ? null : () => cancel(id)]],
  };
}

/** The row of a pull that is running or has failed, or else null. */
function pullRow(id) {
  const found = state.pulls.find((pull) => pull.id === id);
  if (starting.has(id)) return runningRow({ id });
  const stopped = (problem, verb) => ({ name: id, problem, buttons: [[verb, () => pull(id)], ["Dismiss", () => cancel(id)]] });
  if (refusals.has(id) || found?.error) return stopped(refusals.get(id) ?? found.error, "Retry");
  if (found) return found.model ? null : runningRow(found);
  return unfinished().includes(id) ? stopped(INTERRUPTED, "Resume") : null;
}

const purposesOf = (id) => Object.entries(advice?.suggested ?? {}).flatMap(([purpose, name]) => (name === id ? [purpose] : []));

function catalogRow({ id, description, download_size }) {
  const suggestion = purposesOf(id).length > 0 && `Suggested for ${purposesOf(id).join(" and ")}`;
  const needs = facts(download_size && `about ${size(download_size)}`, placeInWords(advice?.fits[id]));
  return { name: id, className: suggestion ? "suggested" : "", lines: [facts(description, suggestion), needs], buttons: [["Pull", () => pull(id)]] };
}

async function askForAdvice() {
  if (advice || !state.catalog.length) return;
  advice = { fits: {} };
  advice = await call("v1/library/advice").catch(() => advice); // the catalog is of use without it
  draw();
}

function draw() {
  const { catalog, pulls, models } = state;
  const others = new Set([...pulls.map((pull) => pull.id), ...unfinished(), ...starting, ...refusals.keys()]);
  for (const { id } of catalog) others.delete(id);
  drawRows(byId("pulls"), [...others].map(pullRow).filter(Boolean));
  drawRows(byId("catalog"), catalog.map((entry) => pullRow(entry.id) ?? catalogRow(entry)));
  const pulling = catalog.filter((entry) => pullRow(entry.id)).length;
  setText(byId("more").firstElementChild, pulling ? `Catalog, with ${pulling} unfinished` : "Catalog");

  // With no model to chat with, the catalog takes the chat's place.
  const canChat = models.some((model) => model.capabilities.includes("chat"));
  const place = byId(canChat ? "more" : "welcome");
  if (byId("catalog").parentElement !== place) {
    place.append(byId("catalog"));
    byId("more").open = pulling > 0;
  }
  byId("welcome").hidden = canChat;
  byId("more").hidden = !canChat;
  if (!canChat) askForAdvice();
}

function announceEnd({ id, model, error, progress }) {
  if (!(model || error) || !awaited.delete(id)) return;
  if (model) {
    setText(byId("pulled"), progress ? `${model} is installed.` : `${model} was installed already.`);
    if (form.model.value.trim() === id) form.reset(); // a name that failed stays, to be corrected
  }
  // A pull may end long after it began, when the user is busy elsewhere on the page.
  if (!document.activeElement.closest("#pull, #pulls, #catalog")) return;
  if (model) byId("pulled").scrollIntoView({ block: "nearest" });
  else scrollToPull(id);
}

onPoll((polled) => {
  state = polled;
  if (state.returned) refusals.clear();
  for (const id of unfinished()) {
    const found = state.pulls.find((pull) => pull.id === id);
    if (found ? found.model : state.models.some((model) => model.id === id)) forget(id);
  }
  draw();
  state.pulls.forEach(announceEnd);
});
byId("more").ontoggle = () => byId("more").open && askForAdvice();
form.oninput = () => setText(byId("pulled"), "");
form.onsubmit = (event) => {
  event.preventDefault();
  const id = form.model.value.trim();
  if (state.catalog.some((entry) => entry.id === id)) byId("more").open = true;
  if (id) pull(id);
};
