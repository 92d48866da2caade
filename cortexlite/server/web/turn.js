// One question and its choices.

import { Choice } from "./choice.js";
import { thumbnail } from "./images.js";
import { element } from "./page.js";

let count = 0;

export class Turn {
  speed = element("small", { className: "speed" });
  #note = element("span");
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
      {},
      element("div", { className: "images" }, ...images.map(thumbnail)),
      element("p", { className: "question" }, question),
      element("div", { className: "choices" }, ...this.choices.map((choice) => choice.card)),
      element("p", { className: "row note" }, this.#note, this.#retry),
      this.speed,
    );
  }

  static from({ question, images, settings, chunks, picked, speed, state, note }, onRetry) {
    const turn = new Turn(question, images, settings, onRetry);
    chunks.flat().forEach((chunk) => turn.choices[chunk.index].add(chunk));
    turn.choices[picked].picker.checked = true;
    turn.speed.textContent = speed;
    if (state === "waiting" || state === "writing") turn.mark("stopped", "Stopped, because the page was left.");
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
    const parts = this.images.map((url) => ({ type: "image_url", image_url: { url } }));
    return { role: "user", content: parts.length ? [...parts, { type: "text", text: this.question }] : this.question };
  }

  /** Its messages in later requests. A turn that failed, or has no reply, is left out. */
  get messages() {
    const { text } = this.choices.find((choice) => choice.picker.checked);
    return text && this.state !== "failed" ? [this.userMessage, { role: "assistant", content: text }] : [];
  }

  mark(state, note = "") {
    this.state = this.view.dataset.state = state;
    this.#note.textContent = note;
    this.#retry.hidden = state !== "failed" && state !== "stopped";
  }
}
