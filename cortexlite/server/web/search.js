// Searches the hub for repos, and lists a repo's quantisations with where each would run.

import { call } from "./api.js";
import { byId, setText, showingErrors } from "./page.js";
import { pull } from "./pulls.js";
import { drawRows, facts, placeInWords, size } from "./rows.js";

const form = byId("pull");
let latest = 0; // questions are numbered, so that a slow answer does not replace a newer one

/** `describe` turns the answer into a note and rows. */
async function ask(path, describe) {
  const number = ++latest;
  setText(byId("search-note"), "Asking the hub…");
  const [note, rows] = await call(path).then(describe, (error) => [error.message, []]);
  if (number !== latest) return;
  setText(byId("search-note"), note);
  drawRows(byId("found"), rows);
  byId("search-note").scrollIntoView({ block: "nearest" });
}

const repoRow = ({ id, downloads, gated }) => ({
  name: id,
  lines: [facts(`${downloads.toLocaleString("en")} downloads`, gated && "gated")],
  buttons: [["Sizes", () => showRepo(id)]],
});

const quantisationRow = (one) => ({
  name: one.id,
  lines: [facts(size(one.size), placeInWords(one.fits), one.default && "the default")],
  buttons: [["Pull", () => pull(one.id)]],
});

function showRepo(id) {
  return ask(`v1/hub/repos/${id}`, ({ repo, quantisations, checkpoint_size }) => {
    if (quantisations.length) return ["Where each would run is an estimate for a short context.", quantisations.map(quantisationRow)];
    if (!checkpoint_size) return [`${repo} has no whole GGUF model and no checkpoint.`, []];
    const converted = `${repo}:Q4_K_M`;
    const row = { name: converted, lines: [`converted from a download of ${size(checkpoint_size)}`], buttons: [["Pull", () => pull(converted)]] };
    return [`${repo} has a checkpoint, and no GGUF file.`, [row]];
  });
}

function search(words) {
  const describe = ({ data }) => [data.length ? "The most downloaded come first." : "No GGUF repo has all those words in its name.", data.map(repoRow)];
  return ask(`v1/hub/search?${new URLSearchParams({ q: words })}`, describe);
}

byId("search").onclick = showingErrors(() => {
  if (!form.reportValidity()) return;
  const text = form.model.value.trim();
  const [, repo] = text.match(/^(\w[\w.-]*\/\w[\w.-]*)(:.*)?$/) ?? [];
  return repo ? showRepo(repo) : search(text);
});
