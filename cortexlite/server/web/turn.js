// One question and its choices.

import { Choice } from "./choice.js";
import { thumbnail } from "./images.js";
import { element } from "./page.js";

export const PAGE_LEFT = "Stopped, because the page was left.";
const LEFT_OUT = "This turn has no reply, so it is left out of what the model sees from here on.";
let count = 0;

/** The request that asks `turn` after the `earlier` ones. */
export function request(earlier, turn, { system, ...body } = turn.settings) {
  const opening = system ? [{ role: "system", content: system }] : [];
  return { ...body, messages: [...opening, ...earlier.flatMap((other) => other.messages), turn.userMessage] };
}

export class Turn {
  speed = element("small", { className: "speed" });
  #note = element("span");
  #leftOut = element("span");
  #retry = element("button", { hidden: true }, "Retry");

  /** `settings` is its request without the messages. */
  constructor(question, images, settings, onRetry) {
    Object.assign(this, { question, images, settings });
    const name = `turn-${count++}`;
    const picker = (_, index) => new Choice(element("input", { type: "radio", name, checked: index === 0 }));
    this.choices = Array.from({ length: settings.n ?? 1 }, picker);
    this.#retry.onclick = onRetry;
    this.view = element(
      "section",
      { onchange: () => this.mark(this.state, this.#note.textContent) },
      element("div", { className: "images" }, ...images.map(thumbnail)),
      element("p", { className: "question" }, question),
      element("div", { className: "choices" }, ...this.choices.map((choice) => choice.card)),
      element("p", { className: "row note" }, this.#retry, element("span", {}, this.#note, " ", this.#leftOut)),
      this.speed,
    );
  }

  static from({ question, images, settings, chunks, picked, speed, state, note }, onRetry) {
    const turn = new Turn(question, images, settings, onRetry);
    chunks.flat().forEach((chunk) => turn.choices[chunk.index].add(chunk));
    turn.choices[picked].picker.checked = true;
    turn.speed.textContent = speed;
    if (state === "waiting" || state === "writing") turn.mark("stopped", PAGE_LEFT);
    else turn.mark(state, note);
    return turn;
  }

  get record() {
    const { question, images, settings, state, choices } = this;
    const picked = choices.findIndex((choice) => choice.picker.checked);
    const chunks = choices.map((choice) => choice.chunks);
    return { question, images, settings, state, picked, chunks, speed: this.speed.textContent, note: this.#note.textContent };
  }

  get userMessage() {
    const parts = this.images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    return { role: "user", content: parts.length ? [...parts, { type: "text", text: this.question }] : this.question };
  }

  /** The picked choice's text, however it ended. */
  get reply() {
    return this.choices.find((choice) => choice.picker.checked).text;
  }

  /** Many templates refuse two questions in a row, and an empty reply teaches a model to give more. */
  get leftOut() {
    return this.reply === "";
  }

  get hasOutput() {
    return this.choices.some((choice) => choice.hasOutput);
  }

  /** Its messages in later requests. */
  get messages() {
    return this.leftOut ? [] : [this.userMessage, { role: "assistant", content: this.reply }];
  }

  mark(state, note = "") {
    const ended = state !== "waiting" && state !== "writing";
    this.state = this.view.dataset.state = state;
    this.#note.textContent = note;
    this.#leftOut.textContent = ended && this.leftOut ? LEFT_OUT : "";
    this.#retry.hidden = !ended || (state === "done" && !this.leftOut);
    this.view.classList.toggle("left-out", ended && this.leftOut);
    this.view.classList.toggle("silent", !this.hasOutput);
    this.#retry.parentElement.hidden = !note && this.#retry.hidden;
  }
}
