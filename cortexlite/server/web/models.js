// The model picker, the list of models, and what is wrong with those that are not served.

import { call } from "./api.js";
import { byId, clearProblem, isAway, setOptions, setText } from "./page.js";
import { onPoll, refresh } from "./poll.js";
import { drawRows, facts, scrollToRow, size } from "./rows.js";

const picker = byId("model");
const busy = new Map(); // by model: what is being done to it
const failures = new Map(); // by model: { message, loaded, digest }, for a load or an unload that failed
let models = [];
let problems = [];
let listed = false; // whether the server has answered yet
let wanted = ""; // the chat's model, which may not be served now

export const modelNamed = (id) => models.find((model) => model.id === id);
export const chosenModel = () => modelNamed(picker.value);
export const wantedModel = () => wanted;

export function wantModel(id) {
  wanted = id ?? "";
  drawPicker();
}

function drawPicker() {
  const before = picker.value;
  const ids = models.filter((model) => model.capabilities.includes("chat")).map((model) => model.id);
  setOptions(picker, ids.length ? ids.map((id) => [id, id]) : [["", listed ? "No chat model" : "Model"]]);
  picker.value = [wanted, before, ...ids].find((id) => ids.includes(id)) ?? "";
  wanted ||= picker.value;
  if (picker.value !== before) clearProblem(); // it was about another model, or about having none
  byId("attach").hidden = !chosenModel()?.capabilities.includes("vision");
}

const drawModels = () => drawRows(byId("models"), models.map(modelRow));

function modelRow(model) {
  const { id, loaded, capabilities, worker } = model;
  const kind = ["vision", "chat", capabilities[0]].find((name) => capabilities.includes(name));
  return {
    name: id,
    className: loaded ? "loaded" : "",
    lines: [facts(kind, size(model.size), busy.get(id) ?? worker?.device ?? "not loaded"), worker?.why],
    problem: problemOf(id),
    buttons: [[loaded ? "Unload" : "Load", busy.has(id) ? null : () => loadOrUnload(model)]],
  };
}

const knownProblem = (id) => problems.find(({ name }) => name === id)?.problem;
const problemOf = (id) => failures.get(id)?.message ?? knownProblem(id);

async function loadOrUnload({ id, loaded, digest }) {
  failures.delete(id);
  busy.set(id, loaded ? "unloading…" : "loading…");
  drawModels();
  try {
    await call(`v1/models/${loaded ? "stop" : "start"}`, { model: id });
  } catch (error) {
    if (!isAway(error) && error.status !== 401) failures.set(id, { message: error.message, loaded, digest }); // the poll shows those two
  }
  await refresh();
  busy.delete(id);
  drawModels();
  if (problemOf(id)) for (const list of ["models", "problems"]) scrollToRow(byId(list), id);
}

onPoll((state) => {
  ({ models, problems } = state);
  listed = true;
  for (const [id, { message, loaded, digest }] of failures) {
    const changed = modelNamed(id)?.loaded !== loaded || modelNamed(id).digest !== digest;
    // Once the server names the same failure, it is the server that knows when it is mended.
    if (state.returned || changed || knownProblem(id)?.includes(message)) failures.delete(id);
  }
  drawPicker();
  drawModels();
  drawRows(byId("problems"), problems.filter(({ name }) => !modelNamed(name)));
  setText(byId("catalog-problem"), state.catalog_problem ? `The last good catalog is in use. ${state.catalog_problem}` : "");
});
picker.addEventListener("input", () => wantModel(picker.value));
