// The lists of models, catalog entries and pulls. They are polled, since other clients change them too.

import { call } from "./api.js";
import { askForKey, byId, element, showingErrors } from "./page.js";

const POLL_MS = 1500;
const size = (bytes) => (bytes >= 1e9 ? `${(bytes / 1e9).toFixed(1)} GB` : `${Math.ceil(bytes / 1e6)} MB`);
const picker = byId("model");
const busy = new Map(); // by model: what its button says meanwhile
const watched = new Map(); // by pull: when it was last seen, and how far it was
let models = [];
let wanted = ""; // the model that the user chose, which may not be served now
let latestPoll = 0; // so that a slow poll does not draw over a newer one

export const chosenModel = () => models.find((model) => model.id === picker.value);
export const wantModel = (id) => (wanted = id ?? "");
export const wantedModel = () => wanted;

export async function showModels() {
  const poll = ++latestPoll;
  try {
    const signal = AbortSignal.timeout(20_000);
    const library = await call("v1/library", undefined, signal);
    const { data } = await call("v1/models", undefined, signal);
    if (poll === latestPoll) draw(data, library);
    byId("away").hidden = true;
  } catch (error) {
    byId("away").hidden = !(error.unreachable || error.status === 503);
    throw error;
  }
}

function draw(cards, { catalog, catalog_problem, pulls }) {
  models = cards;
  const chats = models.filter((model) => model.capabilities.includes("chat"));
  for (const pull of pulls) {
    if (watched.has(pull.id) && chats.some((model) => model.id === pull.model)) {
      wanted = pull.model;
      picker.dispatchEvent(new Event("input", { bubbles: true }));
    }
    if (pull.model) watched.delete(pull.id);
  }
  sync(picker, chats.length ? chats.map(({ id }) => new Option(id, id)) : [new Option("No chat model yet", "")]);
  const ids = chats.map((model) => model.id);
  picker.value = [wanted, picker.value, ...ids].find((id) => ids.includes(id)) ?? "";
  showAttach();
  const running = pulls.filter((pull) => !pull.model);
  sync(byId("models"), models.map(modelRow));
  sync(byId("pulls"), running.map(pullRow));
  sync(byId("catalog"), catalog.filter((entry) => !running.some((pull) => pull.id === entry.id)).map(catalogRow));
  byId("catalog-problem").textContent = catalog_problem ? `The last good catalog is in use. ${catalog_problem}` : "";
  if (byId("welcome").hidden !== chats.length > 0) {
    byId("welcome").hidden = chats.length > 0;
    if (chats.length) {
      byId("more").append(byId("catalog"));
      byId("more").before(byId("pulls"));
    } else {
      byId("welcome").append(byId("pulls"), byId("catalog"));
    }
    byId("more").hidden = !chats.length;
  }
}

/** Change only what differs, so that focus, an open menu and a press that has begun all survive. */
function sync(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (old instanceof Element && old.cloneNode().isEqualNode(child.cloneNode())) {
      old.onclick = child.onclick;
      sync(old, [...child.childNodes]);
    } else if (!old.isEqualNode(child)) {
      const focused = old.contains(document.activeElement);
      old.replaceWith(child);
      if (focused) (child.querySelector?.("button") ?? child).focus();
    }
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function row(name, facts, verb, action, ...more) {
  const onclick = showingErrors(async () => {
    try {
      await action();
    } finally {
      await showModels();
    }
  });
  const button = element("button", { ariaLabel: `${verb} ${name}`, onclick }, verb);
  return element("li", {}, element("div", {}, element("b", {}, name), element("small", {}, facts.filter(Boolean).join(" · ")), ...more), button);
}

function modelRow({ id, loaded, capabilities, worker, ...model }) {
  const kind = ["vision", "chat", capabilities[0]].find((name) => capabilities.includes(name));
  const state = busy.get(id) ?? worker?.device ?? "not loaded";
  const made = row(id, [kind, size(model.size), state], loaded ? "Unload" : "Load", async () => {
    busy.set(id, loaded ? "unloading…" : "loading…");
    showModels().catch(() => {});
    await call(`v1/models/${loaded ? "stop" : "start"}`, { model: id }).finally(() => busy.delete(id));
  }, ...(worker?.why ? [element("small", {}, worker.why)] : []));
  return Object.assign(made, { className: loaded ? "loaded" : "" });
}

function catalogRow({ id, description, download_size }) {
  return row(id, [description, download_size && `about ${size(download_size)}`], "Pull", () => pull(id));
}

function pullRow({ id, progress, planned, error }) {
  const cancel = () => call("v1/models/cancel", { model: id });
  if (error) return row(id, [], "Dismiss", cancel, element("span", { className: "alarm" }, error));
  const bar = element("progress", { ariaLabel: `Pull of ${id}` });
  if (progress?.completed) bar.value = progress.completed / progress.total;
  const [now, before] = [{ time: performance.now(), bytes: progress?.completed }, watched.get(id)];
  watched.set(id, now);
  const rate = (now.bytes - before?.bytes) / (now.time - before?.time) / 1000;
  const bytes = progress?.status === "downloading" && `${size(progress.completed)} of ${size(progress.total)}`;
  const facts = [progress?.status ?? "asking the hub", bytes, bytes && rate >= 0 && `${rate.toFixed(1)} MB/s`];
  return row(id, [...facts, planned && `needs about ${size(planned.memory)} of memory`], "Cancel", cancel, bar);
}

async function pull(model) {
  await call("v1/models/pull", { model, background: true });
  watched.set(model, {});
}

function showAttach() {
  byId("attach").hidden = !chosenModel()?.capabilities.includes("vision");
}

picker.addEventListener("change", () => {
  wanted = picker.value;
  showAttach();
});
byId("pull").onsubmit = showingErrors(async ({ target: form }) => {
  const model = form.model.value.trim();
  await pull(model);
  if (form.model.value.trim() === model) form.reset();
  await showModels();
});
(async () => {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    if (!document.hidden && byId("unlock").hidden) await showModels().catch((error) => error.status === 401 && askForKey());
  }
})();
