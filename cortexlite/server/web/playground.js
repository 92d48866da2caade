// The conversation: builds a request from the form, and streams its choices side by side.

import { events, key, storage } from "./api.js";
import { load, save } from "./database.js";
import { attached, setAttached } from "./images.js";
import { chosenModel, showModels, wantedModel, wantModel } from "./models.js";
import { byId, showingErrors, start } from "./page.js";
import { asCurl, asPython } from "./snippets.js";
import { Turn } from "./turn.js";

const DOUBLE_CLICK_MS = 500;
const FULL = "This chat has filled the model's context. Start a new chat to go on.";
const [form, message, log] = ["settings", "message", "turns"].map(byId);
const fields = [...form.elements].filter((field) => field.name);
const local = storage("localStorage");
let turns = [];
let running = null;
let sentAt = -Infinity;

function settings() {
  const body = { model: byId("model").value };
  for (const input of fields) if (input.type === "number" && input.value) body[input.name] = Number(input.value);
  const stops = form.stop.value.split("\n").filter(Boolean);
  if (stops.length) body.stop = stops.map((stop) => stop.replaceAll("\\n", "\n"));
  if (form.colour.checked) Object.assign(body, { logprobs: true, top_logprobs: 3 });
  return { ...body, system: form.system.value };
}

function request(earlier, turn) {
  const { system, ...body } = turn.settings;
  const opening = system ? [{ role: "system", content: system }] : [];
  return { ...body, messages: [...opening, ...earlier.flatMap((other) => other.messages), turn.userMessage] };
}

const retry = showingErrors(() => {
  if (running || !form.reportValidity()) return;
  const { question, images, view } = turns.pop();
  view.remove();
  return ask(question, images);
});

function send() {
  if (!(message.value.trim() || attached.length) || !form.reportValidity()) return;
  if (!chosenModel()) throw new Error("There is no chat model yet. Pull one from the catalog.");
  const [question, images] = [message.value, attached];
  message.value = "";
  setAttached([]);
  return ask(question, images);
}

async function ask(question, images) {
  const turn = new Turn(question, images, settings(), retry);
  const body = { ...request(turns, turn), stream: true, stream_options: { include_usage: true } };
  running = new AbortController();
  sentAt = performance.now();
  turns.push(turn);
  log.append(turn.view);
  turn.mark("waiting", chosenModel()?.loaded ? "Reading the prompt…" : "Loading the model…");
  changed();
  log.scrollTop = log.scrollHeight;
  try {
    await follow(turn, events("v1/chat/completions", body, running.signal));
  } catch (error) {
    if (error.name === "AbortError") turn.mark("stopped", "Stopped.");
    else if (![400, 401, 404, 413].includes(error.status)) turn.mark("failed", error.message);
    else {
      // The request itself was refused, so give the message back to be edited.
      turns = turns.filter((other) => other !== turn);
      turn.view.remove();
      message.value = [question, message.value].filter(Boolean).join("\n");
      setAttached([...images, ...attached]);
      throw error.code === "context_length_exceeded" && turns.length ? new Error(FULL) : error;
    }
  } finally {
    running = null;
    changed();
  }
  await showModels();
}

async function follow(turn, chunks) {
  const [began, context] = [performance.now(), chosenModel()?.context_length];
  let first;
  for await (const { choices, usage } of chunks) {
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    for (const choice of choices.filter(({ delta }) => !delta.role)) {
      first ??= performance.now();
      turn.mark("writing");
      turn.choices[choice.index].add(choice);
    }
    if (usage) {
      const rate = (1000 * usage.completion_tokens) / Math.max(performance.now() - first, 1);
      turn.speed.textContent = [
        `${usage.completion_tokens} tokens at ${rate.toFixed(0)}/s`,
        `first in ${(first - began).toFixed(0)} ms`,
        `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`,
      ].join(" · ");
      const room = context - usage.prompt_tokens;
      const cut = turn.choices.some((choice) => choice.finish === "length");
      turn.mark("done", cut && !(turn.settings.max_tokens < room) && usage.completion_tokens >= room ? FULL : "");
    }
    if (atEnd) log.scrollTop = log.scrollHeight;
  }
}

function changed() {
  byId("send").textContent = running ? "Stop" : "Send";
  for (const turn of turns) for (const { picker } of turn.choices) picker.disabled = turn !== turns.at(-1);
  save("turns", turns.map((turn) => turn.record));
  saveForm();
}

/** In localStorage, which is written at once, so that the last keystroke before a reload is kept. */
function saveForm() {
  const values = fields.map((field) => [field.name, field.type === "checkbox" ? field.checked : field.value]);
  local.form1 = JSON.stringify({ values, model: wantedModel(), draft: message.value });
}

async function restore() {
  const { values = [], model, draft = "" } = JSON.parse(local.form1 ?? "{}");
  for (const [name, value] of values) if (form[name]) form[name][typeof value === "boolean" ? "checked" : "value"] = value;
  message.value ||= draft;
  wantModel(model);
  turns = ((await load("turns")) ?? []).map((record) => Turn.from(record, retry));
  log.append(...turns.map((turn) => turn.view));
  setAttached((await load("attached")) ?? []);
  changed();
  log.scrollTop = log.scrollHeight;
}

/** Copy the request that is running, or that Send would make, or else the last one. */
const copyHandler = (format) => showingErrors(async () => {
  if (!form.reportValidity()) return;
  const body = !running && (message.value || attached.length || !turns.length)
    ? request(turns, new Turn(message.value || "Hello", attached, settings()))
    : request(turns.slice(0, -1), turns.at(-1));
  const text = format(new URL("v1", location).href, body, Boolean(key()));
  if (!navigator.clipboard) return prompt("Copy this:", text); // plain HTTP, off loopback
  await navigator.clipboard.writeText(text);
  byId("copied").textContent = "Copied";
  setTimeout(() => (byId("copied").textContent = ""), 1500);
});

await restore();
byId("curl").onclick = copyHandler(asCurl);
byId("python").onclick = copyHandler(asPython);
byId("composer").onsubmit = showingErrors(() => {
  if (!running) return send();
  if (performance.now() - sentAt > DOUBLE_CLICK_MS) running.abort();
});
byId("clear").onclick = showingErrors(() => {
  running?.abort();
  turns = [];
  log.replaceChildren();
  changed();
  message.focus();
});
message.onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    if (!running) byId("composer").requestSubmit();
  }
};
log.onchange = changed;
byId("attached").onchange = () => save("attached", attached);
for (const kind of ["input", "change"]) addEventListener(kind, saveForm);
addEventListener("beforeunload", () => void (running && changed()));
addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
start(showModels);
