// A press often changes its button, as Unload becomes Load, or puts another in its place. So the
// second half of a double click, tap or Enter is dropped before any control sees it.

const DOUBLE_MS = 500;
const DOUBLE_PIXELS = 20;
let last = null; // the last click on a button, unless something else was clicked or typed since

const byKeyboard = (click) => click.detail === 0;
const comesSoon = (event) => last !== null && event.timeStamp - last.timeStamp < DOUBLE_MS;

function repeatsLast(click) {
  if (click.detail > 1) return true;
  if (!comesSoon(click) || byKeyboard(click) !== byKeyboard(last)) return false;
  // Not every browser counts taps in `detail`.
  return byKeyboard(click) || Math.hypot(click.clientX - last.clientX, click.clientY - last.clientY) < DOUBLE_PIXELS;
}

function drop(event) {
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("click", (click) => {
  if (!click.target.closest("button")) last = null;
  else if (repeatsLast(click)) drop(click);
  else last = click;
}, { capture: true });

addEventListener("keydown", (event) => {
  if (event.key === " ") return; // it presses a button as it comes up
  // The first Enter may have moved the focus to the message, where a second would send it.
  const again = (comesSoon(event) && byKeyboard(last)) || (event.repeat && event.target.matches("button"));
  if (event.key === "Enter" && again) drop(event);
  else last = null;
}, { capture: true });

addEventListener("input", () => (last = null));
