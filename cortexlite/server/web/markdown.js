// Shows a reply's Markdown. The server parses it, and each piece of its text becomes a text node.

import { call } from "./api.js";
import { copy, element, showingErrors } from "./page.js";

const MARKS = /[*_`#|>[<~=+\\-]|^\s*\d+[.)]\s|^ {4}/m; // a text with none of these has no formatting
const SHORTEST_WAIT_MS = 200;
const WAIT_FOR_EACH_MS = 10; // so that parsing takes little of the time that the model needs

function codeBlock(code, language) {
  const button = element("button", { type: "button", ariaLabel: "Copy code" }, "Copy");
  button.onclick = showingErrors(async () => {
    await copy(code);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  const caption = element("figcaption", { className: "row" }, element("span", {}, language ?? ""), button);
  return element("figure", {}, caption, element("pre", { tabIndex: 0 }, code));
}

function build(node) {
  if (typeof node === "string") return node;
  const { tag, children = [], href, start, align, language } = node;
  if (tag === "pre") return codeBlock(children[0], language);
  const made = element(tag);
  for (const child of children) made.append(build(child));
  if (href) Object.assign(made, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
  if (start !== undefined) made.start = start;
  if (align) made.style.textAlign = align;
  return tag === "table" ? element("div", { className: "scrolls", tabIndex: 0 }, made) : made;
}

const isPlain = ({ tag, children = [] }) => tag === "p" && children.every((child) => typeof child === "string");

/** `onDraw` is told whether `view` now shows the text, with some formatting. */
export class Formatted {
  view = element("div", { className: "markdown" });
  #onDraw;
  #text = "";
  #isWhole = false;
  #running = false;
  #wake = () => {};
  #drawn = []; // the JSON of each block in the view

  constructor(onDraw) {
    this.#onDraw = onDraw;
  }

  update(text, isWhole) {
    [this.#text, this.#isWhole] = [text, isWhole];
    if (isWhole) this.#wake();
    if (!this.#running) this.#follow();
  }

  async #follow() {
    this.#running = true;
    await null; // a stored chat adds all its chunks at once
    for (let parsed; parsed !== this.#text; ) {
      const began = performance.now();
      parsed = this.#text;
      // If the server is away, or the text is past its limit, the reply is shown as it was written.
      const tree = MARKS.test(parsed) ? await call("v1/markdown", { text: parsed }, undefined, { quiet: true }).catch(() => ({})) : {};
      this.#draw(tree.children ?? []);
      if (this.#isWhole) continue;
      await new Promise((resolve) => {
        this.#wake = resolve;
        setTimeout(resolve, Math.max(SHORTEST_WAIT_MS, WAIT_FOR_EACH_MS * (performance.now() - began)));
      });
    }
    this.#running = false;
  }

  /** A block that has not changed keeps its elements, and so a selection in it. */
  #draw(blocks) {
    const now = blocks.map((block) => JSON.stringify(block));
    let same = 0;
    while (same < now.length && now[same] === this.#drawn[same]) same++;
    while (this.view.children.length > same) this.view.lastElementChild.remove();
    for (const block of blocks.slice(same)) this.view.append(build(block));
    this.#drawn = now;
    this.#onDraw(!blocks.every(isPlain));
  }
}
