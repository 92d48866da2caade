// The conversation: sends its turns, saves it as it changes, and moves between chats.

import { key, session } from "./api.js";
import { listChats, migrate, StoredChat } from "./chats.js";
import { readForm, settings, settingsAreValid, writeForm } from "./form.js";
import { attached, setAttached } from "./images.js";
import { chosenModel, wantModel } from "./models.js";
import { byId, clearProblem, copy, setOptions, setText, showingErrors, start } from "./page.js";
import { poll, refresh } from "./poll.js";
import "./pulls.js";
import { checkImages, explain } from "./refusals.js";
import { streamReply } from "./reply.js";
import "./search.js";
import { asCurl, asPython } from "./snippets.js";
import { PAGE_LEFT, request, Turn } from "./turn.js";

const REFUSED = [400, 401, 403, 404, 413]; // sending the same again would not help
const COPY = "This chat was changed in another tab, so here it goes on as a copy.";
const [message, log, chatPicker] = ["message", "turns", "chats"].map(byId);
let chat;
let turns = [];
let running = null; // { controller, ended, replaced }, the last being the turn that a retry replaces
let following = true; // whether the log keeps its end in view, as it does until the user scrolls up
let followedTo = 0;
let nextFollow = 0;

// Sending

/** A new turn with the settings as they stand, or null if one of them is out of range. */
function nextTurn(earlier, question, images) {
  if (!settingsAreValid()) return null;
  if (!chosenModel()) throw new Error("There is no chat model yet. Pull one from the catalog.");
  const turn = new Turn(question, images, settings(), retry);
  checkImages(earlier, turn);
  return turn;
}

const send = showingErrors(async () => {
  if (!chosenModel()) await poll(); // it throws if the key or the server is what is missing
  if (running || !(message.value.trim() || attached.length)) return;
  const turn = nextTurn(turns, message.value, attached);
  if (!turn) return;
  message.value = "";
  setAttached([]);
  await run(turns, turn);
});

const retry = showingErrors(async () => {
  if (!chosenModel()) await poll();
  const [earlier, last] = [turns.slice(0, -1), turns.at(-1)];
  const turn = !running && nextTurn(earlier, last.question, last.images);
  if (turn) await run(earlier, turn, last);
});

async function run(earlier, turn, replaced) {
  const controller = new AbortController();
  const { promise: ended, resolve } = Promise.withResolvers();
  running = { controller, ended, replaced };
  wantModel(turn.settings.model);
  following = true;
  try {
    await ask(earlier, turn, replaced, controller.signal);
  } finally {
    running = null;
    showTurns(turns);
    save();
    resolve();
    refresh();
  }
}

async function ask(earlier, turn, replaced, signal) {
  turn.mark("waiting");
  showTurns([...earlier, turn]);
  save();
  try {
    await streamReply(turn, request(earlier, turn), signal, followSoon);
  } catch (error) {
    const refused = REFUSED.includes(error.status);
    if (refused) await refresh(); // for the context that the model was loaded with
    const reason = await explain(error, earlier, turn).catch(() => error.message);
    if (replaced && (refused || (replaced.hasOutput && !turn.hasOutput))) {
      turns = [...earlier, replaced];
    } else if (refused) {
      // Give the message back to be edited.
      turns = earlier;
      message.value = [turn.question, message.value].filter(Boolean).join("\n");
      setAttached([...turn.images, ...attached]);
    } else {
      return signal.aborted ? turn.mark("stopped", signal.reason.message) : turn.mark("failed", reason);
    }
    if (!signal.aborted) throw Object.assign(error, { message: reason });
  }
}

async function stop(note = "Stopped.") {
  running?.controller.abort(new DOMException(note, "AbortError"));
  await running?.ended;
}

function showTurns(shown) {
  turns = shown;
  const views = turns.map((turn) => turn.view);
  for (const view of [...log.children]) if (!views.includes(view)) view.remove();
  log.append(...views.filter((view) => !view.isConnected));
  for (const turn of turns) for (const { picker } of turn.choices) picker.disabled = turn !== turns.at(-1);
  byId("send").textContent = running ? "Stop" : "Send";
  follow();
}

function follow() {
  if (!following) return;
  log.scrollTop = log.scrollHeight;
  followedTo = log.scrollTop;
}

/** Once a frame: scrolling lays the page out, which would cost more than a chunk's own work. */
function followSoon() {
  cancelAnimationFrame(nextFollow);
  nextFollow = requestAnimationFrame(follow);
}

/** Copy the request that Send would make. With nothing to send, it asks the last question again. */
const copyHandler = (format) => showingErrors(async () => {
  if (!settingsAreValid()) return;
  const body = message.value.trim() || attached.length || !turns.length
    ? request(turns, new Turn(message.value || (attached.length ? "" : "Hello"), attached, settings()))
    : request(turns.slice(0, -1), turns.at(-1), settings());
  await copy(format(new URL("v1", location).href, body, Boolean(key())));
  byId("copied").textContent = "Copied";
  setTimeout(() => (byId("copied").textContent = ""), 1500);
});

// Keeping chats

async function save({ onlyForm = false } = {}) {
  const lastFailed = byId("unsaved").textContent !== "";
  // Until a retry has written something, the reply that it replaces is the one to keep.
  const kept = running?.replaced && !turns.at(-1).hasOutput ? turns.with(-1, running.replaced) : turns;
  const saving = chat.save({ turns: kept.map((turn) => turn.record), attached, form: readForm() }, { onlyForm: onlyForm && !lastFailed });
  showChats();
  try {
    await saving;
    if (!onlyForm || lastFailed) setText(byId("unsaved"), "");
  } catch (error) {
    const cause = error.name === "QuotaExceededError" ? "The browser's storage is full: delete an old chat." : error.message;
    setText(byId("unsaved"), `This chat is not saved, and will be lost when the page closes. ${cause}`);
  }
}

function showChats() {
  const chats = listChats();
  const listed = chats.some(([key]) => key === chat.key);
  setOptions(chatPicker, listed ? chats : [[chat.key, turns.length ? "This chat" : "Untitled chat"], ...chats]);
  chatPicker.value = session.chat = chat.key; // a reload opens this tab's own chat
  byId("delete").disabled = !listed;
  setText(byId("copy-notice"), chat.isCopy ? COPY : "");
}

function showChat(opened, content) {
  chat = opened;
  following = true;
  writeForm(content.form);
  setAttached(content.attached);
  showTurns(content.turns.map((record) => Turn.from(record, retry)));
  showChats();
}

chatPicker.onchange = showingErrors(async () => {
  const opened = await StoredChat.open(chatPicker.value);
  await stop();
  showChat(...opened);
});
byId("new").onclick = showingErrors(async () => {
  await stop();
  if (turns.length) {
    // The draft moves to the new chat, since a message that did not fit is a common reason for one.
    const content = { turns: [], attached, form: readForm() };
    if (message.value || attached.length) {
      message.value = "";
      setAttached([]);
      save();
    }
    showChat(new StoredChat(), content);
    if (message.value || attached.length) save();
  }
  message.focus();
});
byId("delete").onclick = showingErrors(async () => {
  if (!confirm(`Delete "${chatPicker.selectedOptions[0].text}"? This cannot be undone.`)) return;
  await stop();
  await chat.delete();
  showChat(...(await StoredChat.open(null)));
});

// Starting

const migrated = await migrate().catch((error) => {
  setText(byId("unsaved"), `The chat from an earlier release is safe, but could not be opened. Reload to try again. ${error.message}`);
});
const [opened, content] = await StoredChat.open(migrated ?? session.chat);
const typed = message.value; // while the page was loading
showChat(opened, content);
if (typed) {
  message.value += typed;
  save({ onlyForm: true });
}

byId("curl").onclick = copyHandler(asCurl);
byId("python").onclick = copyHandler(asPython);
byId("send").onclick = (event) => (running ? stop() : send(event));
message.onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
};
addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && stop());
addEventListener("input", ({ target }) => {
  if (!target.closest("#model, #settings, #message, #attached, #turns")) return;
  clearProblem(); // it was about the request as it stood
  save({ onlyForm: !target.closest("#attached, #turns") });
});
addEventListener("storage", showChats);
addEventListener("visibilitychange", () => running && save()); // a phone may end a hidden page without a word
addEventListener("beforeunload", () => {
  if (running) save(); // now, since the page may be gone before the stop has run its course
  stop(PAGE_LEFT); // or the browser would cut the stream, as if the server had gone
});
log.onscroll = () => {
  if (log.scrollHeight - log.scrollTop - log.clientHeight < 20) following = true;
  else if (log.scrollTop < followedTo) following = false;
};
log.addEventListener("load", follow, { capture: true }); // an image has taken its room
log.addEventListener("formatted", followSoon);
new ResizeObserver(follow).observe(log);
start(poll);
