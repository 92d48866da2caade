// Streams a reply into its turn, and notes whatever the model did not see or could not finish.

import { events } from "./api.js";
import { modelNamed } from "./models.js";
import { countTokens } from "./refusals.js";

const FULL = "This chat has filled the model's context. Start a new chat to go on.";
const ONLY_REASONING = "The model was still reasoning when it reached Max tokens. Raise that, and retry.";
const TRUNCATED = "The model did not see the oldest turns, which no longer fit its context.";

/** `onChange` is called after each change to the turn's view. */
export async function streamReply(turn, body, signal, onChange) {
  const began = performance.now();
  let first, usage;
  turn.mark("waiting", modelNamed(body.model).loaded ? "Reading the prompt…" : "Loading the model…");
  onChange();
  for await (const chunk of events("v1/chat/completions", { ...body, stream: true, stream_options: { include_usage: true } }, signal)) {
    if (!first) turn.mark("waiting", "Reading the prompt…");
    for (const choice of chunk.choices.filter(({ delta }) => !delta.role)) {
      first ??= performance.now();
      turn.choices[choice.index].add(choice);
      if (turn.state === "waiting" && turn.hasOutput) turn.mark("writing");
    }
    usage = chunk.usage ?? usage;
    onChange();
  }
  const rate = (1000 * usage.completion_tokens) / Math.max(performance.now() - first, 1);
  const notes = [await truncationNote(body, usage), lengthNote(turn, usage)];
  turn.speed.textContent = [
    body.model,
    `${usage.completion_tokens} tokens at ${rate.toFixed(0)}/s`,
    `first in ${(first - began).toFixed(0)} ms`,
    `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`,
  ].join(" · ");
  turn.mark("done", notes.filter(Boolean).join(" "));
}

async function truncationNote({ model, messages }, usage) {
  if (!modelNamed(model)?.truncate) return "";
  const sent = await countTokens(model, messages).catch(() => usage.prompt_tokens); // the reply is whole all the same
  return sent > usage.prompt_tokens ? TRUNCATED : "";
}

function lengthNote(turn, usage) {
  if (!turn.choices.some((choice) => choice.finish === "length")) return "";
  const room = modelNamed(turn.settings.model)?.context_length - usage.prompt_tokens;
  if ((turn.settings.max_tokens ?? Infinity) >= room && usage.completion_tokens >= room) return FULL;
  return turn.leftOut && turn.hasOutput ? ONLY_REASONING : "";
}
