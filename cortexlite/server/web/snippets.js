// A request as a command or a program. The key is named, never copied.

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export const asCurl = (base, body, keyed) => curl("POST", `${base}/chat/completions`, body, keyed);

export function curl(method, url, body, keyed) {
  return [
    `curl ${method === "DELETE" ? "-X DELETE " : ""}${quoted(url)}`,
    ...(body ? ["-H 'Content-Type: application/json'"] : []),
    ...(keyed ? ['-H "Authorization: Bearer $CORTEXLITE_API_KEY"'] : []),
    ...(body ? [`-d @- <<'JSON'\n${JSON.stringify(body)}\nJSON`] : []), // an argument would be too short for an image
  ].join(" \\\n  ");
}

export function asPython(base, { top_k, ...body }, keyed) {
  // These requests hold no nulls, and no booleans below the top, so the rest of their JSON is Python.
  const fields = Object.entries(top_k === undefined ? body : { ...body, extra_body: { top_k } });
  return [
    ...(keyed ? ["import os"] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${JSON.stringify(base)}, api_key=${keyed ? 'os.environ["CORTEXLITE_API_KEY"]' : '"none"'})`,
    "reply = client.chat.completions.create(",
    ...fields.map(([name, value]) => `    ${name}=${value === true ? "True" : JSON.stringify(value)},`),
    ")",
    "for choice in reply.choices:",
    "    print(choice.message.content)",
  ].join("\n");
}
