// One choice's card, filled in as its chunks arrive.

import { Formatted } from "./markdown.js";
import { element } from "./page.js";

const BANDS = [0.8, 0.5, 0.2, 0.05, 0];
const ENDINGS = { length: "cut off", stop: "done" };
const encoder = new TextEncoder();
const percent = (logprob) => `${(100 * Math.exp(logprob)).toFixed(1)}%`;
// It floats beside the chosen token, so that showing it moves nothing.
const odds = element("p", { id: "odds", role: "status", hidden: true });

export class Choice {
  text = "";
  hasOutput = false; // text or reasoning
  finish = null;
  chunks = []; // adding these again makes the same card
  #tokens = []; // those whose text has not all arrived
  #thought = element("div");
  #thinking = element("details", { hidden: true, open: true }, element("summary", {}, "Reasoning"), this.#thought);
  #body = element("div", { className: "text" });
  #formatted = new Formatted((hasFormatting) => this.#showFormatted(hasFormatting));
  #raw = element("input", { type: "checkbox" });
  #rawLabel = element("label", { className: "check raw", hidden: true }, this.#raw, "As written");
  #reason = element("small");
  #chosen = null;

  /** `picker` is the radio button that makes the chat continue from this choice. */
  constructor(picker) {
    this.picker = picker;
    const label = element("label", { className: "check" }, picker, "Continue from this");
    const footer = element("footer", {}, label, this.#rawLabel, this.#reason);
    this.card = element("article", { className: "choice" }, this.#thinking, this.#body, this.#formatted.view, footer);
    this.#showFormatted(false);
    this.#raw.onchange = () => this.#showFormatted(true);
    this.#body.onclick = ({ target }) => this.#choose(target.closest("span"));
    this.#body.onkeyup = ({ key }) => key === "Tab" && this.#step(this.#body.firstElementChild);
    this.#body.onblur = () => this.#choose(null);
    this.#body.onkeydown = (event) => {
      const side = { ArrowRight: "nextElementSibling", ArrowLeft: "previousElementSibling" }[event.key];
      if (!side || event.altKey || event.metaKey) return;
      event.preventDefault();
      this.#step(this.#chosen ? (this.#chosen[side] ?? this.#chosen) : this.#body.firstElementChild);
    };
  }

  add(chunk) {
    const { delta, logprobs, finish_reason } = chunk;
    this.chunks.push(chunk);
    if (delta.reasoning_content || delta.content) this.hasOutput = true;
    if (delta.reasoning_content) {
      this.#thinking.hidden = false;
      this.#thought.append(delta.reasoning_content);
    }
    this.#tokens.push(...(logprobs?.content ?? []).map((token) => ({ token, bytesLeft: token.bytes.length })));
    this.text += delta.content ?? "";
    for (const character of delta.content ?? "") this.#write(character);
    this.finish = finish_reason;
    this.#reason.textContent = ENDINGS[finish_reason] ?? finish_reason ?? "";
    this.#formatted.update(this.text, Boolean(finish_reason));
  }

  /** A reply with no formatting keeps its coloured tokens. */
  #showFormatted(hasFormatting) {
    this.#rawLabel.hidden = !hasFormatting;
    this.#body.hidden = hasFormatting && !this.#raw.checked;
    this.#formatted.view.hidden = !this.#body.hidden;
    this.card.dispatchEvent(new Event("formatted", { bubbles: true }));
  }

  // Tokens are measured in bytes, since a character may span several and a stop may cut one.
  #write(character) {
    const [current] = this.#tokens;
    const target = current ? (current.span ??= this.#span(current.token)) : this.#body;
    if (target.lastChild instanceof Text) target.lastChild.appendData(character);
    else target.append(character);
    for (let bytes = encoder.encode(character).length; bytes && this.#tokens.length; bytes--) {
      if (--this.#tokens[0].bytesLeft <= 0) this.#tokens.shift();
    }
  }

  #span({ token, logprob, top_logprobs }) {
    const band = BANDS.findIndex((floor) => Math.exp(logprob) >= floor);
    const line = (one) => `${JSON.stringify(one.token)} ${percent(one.logprob)}`;
    const title = `${line({ token, logprob })}\nLikeliest: ${top_logprobs.map(line).join(", ")}`;
    this.#body.tabIndex = 0; // one tab stop for the whole reply; the arrow keys move between tokens
    return this.#body.appendChild(element("span", { className: `p${band}`, title }));
  }

  #step(span) {
    span.scrollIntoView({ block: "nearest" });
    this.#choose(span);
  }

  #choose(span) {
    this.#chosen?.classList.remove("chosen");
    this.#chosen = span;
    span?.classList.add("chosen");
    if (odds.parentElement !== this.card) this.card.append(odds);
    Object.assign(odds, { hidden: !span, textContent: span?.title ?? "" });
    if (!span) return;
    odds.style.left = "0"; // to measure it at its full width
    const room = span.getBoundingClientRect().top - document.querySelector("header").getBoundingClientRect().bottom;
    const fitsAbove = room > odds.offsetHeight;
    odds.style.top = `${span.offsetTop + (fitsAbove ? -odds.offsetHeight : span.offsetHeight)}px`;
    odds.style.left = `${Math.min(span.offsetLeft, this.card.clientWidth - odds.offsetWidth)}px`;
  }
}
