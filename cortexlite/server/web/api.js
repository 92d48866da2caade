// Requests to the server that served this page.

/** The named storage or, if the browser refuses it, an object that lasts as long as the page. */
export function storage(name) {
  try {
    return window[name] ?? {};
  } catch {
    return {};
  }
}

export const session = storage("sessionStorage");
export const key = () => session.apiKey;
const unreachable = () => Object.assign(new Error("The server went away."), { unreachable: true });

/** Report any failure of `promise` as an unreachable server, unless it was aborted. */
const overNetwork = (promise) => promise.catch((error) => Promise.reject(error.name === "AbortError" ? error : unreachable()));

async function request(path, body, signal, { quiet = !body } = {}) {
  const headers = { "content-type": "application/json" };
  if (quiet) headers["x-poll"] = "1"; // keeps the page's polling out of the server's log
  const sentKey = key();
  // A header's characters are sent as bytes, so the key is spelled in UTF-8 first.
  if (sentKey) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(sentKey))}`;
  const options = { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body), signal };
  const reply = await overNetwork(fetch(path, options));
  if (reply.status === 401 && key() === sentKey) delete session.apiKey;
  if (!reply.ok) throw await failure(reply);
  return reply;
}

async function failure(reply) {
  const { status } = reply;
  const { error } = await reply.json().catch(() => ({})); // a proxy's error page is not JSON
  if (error?.message) return Object.assign(new Error(error.message), { status, code: error.code, param: error.param });
  if ([502, 503, 504].includes(status)) return unreachable();
  return Object.assign(new Error(`A proxy in front of the server answered with the status ${status}.`), { status });
}

export const call = async (path, body, signal, options) => overNetwork((await request(path, body, signal, options)).json());

export async function* events(path, body, signal) {
  const reply = await request(path, body, signal);
  const reader = reply.body.getReader();
  const decoder = new TextDecoder();
  let pending = "";
  for (let part; !(part = await overNetwork(reader.read())).done; ) {
    const lines = (pending + decoder.decode(part.value, { stream: true })).split("\n");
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
