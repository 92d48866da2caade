// Why a request cannot be answered, in the page's own terms: a message, a chat and a file's name.
// The server's messages speak of `messages[2].content[0]`, which only a program has seen.

import { call } from "./api.js";
import { modelNamed } from "./models.js";
import { size } from "./rows.js";
import { request } from "./turn.js";

const VISION = "Choose a model that is marked 'vision'";
const imagesSent = (turns) => turns.filter((turn) => !turn.leftOut).flatMap((turn) => turn.images);

/** Throw if the turn's model cannot see the images that would be sent. */
export function checkImages(earlier, turn) {
  const model = modelNamed(turn.settings.model);
  if (model.capabilities.includes("vision")) return;
  const [old] = imagesSent(earlier);
  if (old) throw new Error(`${model.id} cannot see images, and this chat has ${old.name}. ${VISION}, or start a new chat.`);
  if (turn.images.length) throw new Error(`${model.id} cannot see images. ${VISION}, or send the message without ${turn.images[0].name}.`);
}

export async function explain(error, earlier, turn) {
  if (error.code === "context_length_exceeded") return tooLong(earlier, turn);
  const body = request(earlier, turn);
  if (error.status === 413) {
    const bytes = size(new Blob([JSON.stringify(body)]).size);
    return `With this message the chat has ${bytes}, which is more than the server takes. Send less, such as smaller images, or start a new chat.`;
  }
  const [, message, part] = error.param?.match(/^messages\[(\d+)\]\.content\[(\d+)\]$/) ?? [];
  const url = body.messages[message]?.content[part]?.image_url?.url;
  if (!url) return error.message;
  const old = imagesSent(earlier).find((image) => image.url === url);
  const { name } = old ?? turn.images[part];
  const wayOut = old ? "It is in an earlier turn, so start a new chat." : `Send the message without ${name}.`;
  return `${error.message.replace(`'${error.param}'`, () => name)} ${wayOut}`;
}

/** The tokens of these messages, or Infinity if the server will not count so many. */
export const countTokens = (model, messages) => call("v1/tokenize", { model, messages }).then(({ count }) => count, (error) => {
  if (error.status === 400) return Infinity;
  throw error;
});

async function tooLong(earlier, turn) {
  const { model, system } = turn.settings;
  const context = modelNamed(model).context_length;
  const numbers = (count) => `${count === Infinity ? "far too many" : count} tokens, and ${model}'s context holds ${context}, the reply included`;
  const alone = await countTokens(model, request([], turn).messages);
  if (alone < context) {
    const all = await countTokens(model, request(earlier, turn).messages);
    return `This chat is full: with this message it has ${numbers(all)}. Start a new chat, which keeps the message.`;
  }
  const larger = "or serve with a larger --context";
  const bare = system ? await countTokens(model, [turn.userMessage]) : alone;
  if (bare < context) return `The system prompt and this message have ${numbers(alone)}. Shorten one of them, ${larger}.`;
  const less = turn.images.length ? "Shorten the message, use fewer or smaller images" : "Shorten the message";
  return `This message has ${numbers(bare)}. ${less}, ${larger}.`;
}
