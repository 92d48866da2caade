// The chats that this browser keeps. Each has two records under the same key:
//
// - In IndexedDB, its content: { version, turns, attached, form }.
// - In localStorage, its entry in the list: { version, title, revision }. While the form is newer
//   than the content, the entry has it too. localStorage is written at once, so the last keystroke
//   before a reload is kept, but it is too small to hold every chat's system prompt.
//
// A form is { values, model, draft }.

import { storage } from "./api.js";
import * as database from "./database.js";

const VERSION = 2;
const PREFIX = "chat/";
const local = storage("localStorage");
const unique = () => `${Date.now()}-${Math.random().toString(36).slice(2)}`;
const read = (name) => JSON.parse(local[name] ?? "null");

/** [key, title] for each chat, the newest first. */
export function listChats() {
  const keys = Object.keys(local).filter((name) => name.startsWith(PREFIX));
  return keys.sort().reverse().map((key) => [key, read(key).title]);
}

/** The settings and the model that were last used, which a new chat starts with. */
export const lastForm = () => ({ values: [], ...read("form2"), draft: "" });
const rememberForm = async ({ values, model }) => (local.form2 = JSON.stringify({ values, model }));

function titleOf({ turns, attached, form }) {
  const [first] = turns;
  const system = new Map(form.values).get("system");
  const texts = first ? [first.question, first.images[0]?.name] : [form.draft, attached[0]?.name, system];
  const text = texts.find((text) => text?.trim()) ?? "";
  return [...text.trim().slice(0, 200).replace(/\s+/g, " ")].slice(0, 60).join("");
}

/** One tab's hold on a stored chat. A chat with nothing in it is not stored. */
export class StoredChat {
  key = PREFIX + unique();
  isCopy = false;
  #revision; // as this tab last read or wrote it

  /** Returns the chat and its content. If there is none under `key`, it is a new one. */
  static async open(key) {
    const chat = new StoredChat();
    const empty = { turns: [], attached: [], form: lastForm() };
    const entry = key && read(key);
    if (!entry) return [chat, empty];
    chat.key = key;
    chat.#revision = entry.revision;
    const content = { ...empty, ...(await database.load(key)) };
    return [chat, { ...content, form: entry.form ?? content.form }];
  }

  /** With `onlyForm`, the turns and the images are as they were last saved. */
  async save(content, { onlyForm = false } = {}) {
    if (read(this.key)?.revision !== this.#revision) {
      // Another tab has changed or deleted it. Going on under a new key keeps the text of both.
      [this.key, this.isCopy, this.#revision] = [PREFIX + unique(), true, undefined];
      onlyForm = false;
    }
    const title = titleOf(content);
    const writes = [];
    if (!title) writes.push(this.delete());
    else if (onlyForm) writes.push(this.#writeEntry(title, content.form));
    else writes.push(this.#writeEntry(title), database.save(this.key, { version: VERSION, ...content }));
    await Promise.all([...writes, rememberForm(content.form)]);
  }

  async #writeEntry(title, form) {
    const revision = unique();
    local[this.key] = JSON.stringify({ version: VERSION, title: this.isCopy ? `${title} (copy)` : title, revision, form });
    this.#revision = revision;
  }

  async delete() {
    delete local[this.key];
    this.#revision = undefined;
    await database.remove(this.key);
  }
}

/**
 * Version 1 kept one chat, as "turns" and "attached", with images as bare URLs. Its form was
 * "form1", and at first "form-1". Move all that into the list, and return the chat's key, if any.
 */
export async function migrate() {
  const named = (urls) => urls.map((url, index) => ({ name: `Image ${index + 1}`, url }));
  const turns = ((await database.load("turns")) ?? []).map((turn) => ({ ...turn, images: named(turn.images) }));
  const attached = named((await database.load("attached")) ?? []);
  const [form, olderForm] = [read("form1"), read("form-1")].filter(Boolean);
  if (!form && !turns.length && !attached.length) return null;
  const chat = new StoredChat();
  try {
    await chat.save({ turns, attached, form: form ?? lastForm() });
    if (olderForm) await new StoredChat().save({ turns: [], attached: [], form: olderForm });
  } catch (error) {
    await chat.delete(); // the old records stay, and the next visit tries again
    throw error;
  }
  delete local.form1;
  delete local["form-1"];
  await Promise.all(["turns", "attached"].map(database.remove));
  return chat.key;
}
