// Requests to the server that served this page.

/** The named storage or, if the browser refuses it, an object that lasts as long as the page. */
export function storage(name) {
  try {
    return window[name];
  } catch {
    return {};
  }
}

export const secrets = storage("sessionStorage");
export const key = () => secrets.apiKey;
const unreachable = () => Object.assign(new Error("The server went away."), { unreachable: true });

/** Report any failure of `promise` as an unreachable server, unless it was aborted. */
const overNetwork = (promise) => promise.catch((error) => Promise.reject(error.name === "AbortError" ? error : unreachable()));

async function request(path, body, signal) {
  const headers = { "content-type": "application/json" };
  if (!body) headers["x-poll"] = "1"; // keeps the page's polling out of the server's log
  // A header's characters are sent as bytes, so the key is spelled in UTF-8 first.
  if (key()) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key()))}`;
  const options = { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body), signal };
  const reply = await overNetwork(fetch(path, options));
  if (!reply.ok) {
    const { error } = await overNetwork(reply.json()); // a proxy's error page is not JSON
    throw Object.assign(new Error(error.message), { status: reply.status, code: error.code });
  }
  return reply;
}

export const call = async (path, body, signal) => overNetwork((await request(path, body, signal)).json());

export async function* events(path, body, signal) {
  const reply = await request(path, body, signal);
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part; !(part = await overNetwork(reader.read())).done; ) {
    const lines = (pending + part.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw unreachable();
}
