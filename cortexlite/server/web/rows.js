// Lists that a poll redraws. A row keeps its elements, so focus and a press that has begun survive.

import { element, setText } from "./page.js";

export function size(bytes) {
  if (bytes >= 1e9) return `${(bytes / 1e9).toFixed(1)} GB`;
  return `${Math.ceil(bytes / 1e6)} MB`;
}

const PLACES = { GPU: "fits the GPU", "GPU and CPU": "fits the GPU and CPU together", CPU: "fits", no: "too large for this machine" };
export const placeInWords = (place) => PLACES[place];

/** The parts that are there, as one line. */
export const facts = (...parts) => parts.filter(Boolean).join(" · ");

function emptyRow(name) {
  const text = element("div", {}, element("b", {}, name), element("small"), element("span", { className: "alarm" }));
  const row = element("li", {}, text, element("span", { className: "buttons" }, element("button"), element("button")), element("progress"));
  row.dataset.name = name;
  return row;
}

/**
 * Each row is { name, lines, problem, className, progress, buttons }. `progress` is a share, or
 * "unknown". It has up to two buttons, each a [verb, action], and one with no action is inert.
 */
export function drawRows(list, rows) {
  const shown = new Map([...list.children].map((item) => [item.dataset.name, item]));
  const names = new Set(rows.map((row) => row.name));
  for (const [name, item] of shown) if (!names.has(name)) item.remove();
  rows.forEach((row, index) => {
    const item = shown.get(row.name) ?? emptyRow(row.name);
    if (list.children[index] !== item) list.insertBefore(item, list.children[index] ?? null);
    fill(item, row);
  });
}

function fill(item, { name, lines = [], problem = "", className = "", progress, buttons = [] }) {
  item.className = className;
  setText(item.querySelector("small"), lines.filter(Boolean).join("\n"));
  setText(item.querySelector(".alarm"), problem);
  const bar = Object.assign(item.querySelector("progress"), { hidden: progress === undefined, ariaLabel: `Pull of ${name}` });
  if (typeof progress === "number") bar.value = progress;
  else bar.removeAttribute("value");
  item.querySelectorAll("button").forEach((button, index) => {
    const [verb = "", action = null] = buttons[index] ?? [];
    // `disabled` would take the focus away.
    Object.assign(button, { hidden: !verb, ariaLabel: verb ? `${verb} ${name}` : null, ariaDisabled: String(!action), onclick: action });
    setText(button, verb);
  });
}

export function scrollToRow(list, name) {
  [...list.children].find((item) => item.dataset.name === name)?.scrollIntoView({ block: "nearest" });
}
