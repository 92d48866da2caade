// Draws the OpenAPI description as a list of routes with their fields.

import { call, key } from "./api.js";
import { byId, copy, element, showingErrors, start } from "./page.js";
import { curl } from "./snippets.js";

const BOUNDS = {
  minimum: "≥", exclusiveMinimum: ">", maximum: "≤", exclusiveMaximum: "<",
  minItems: "length ≥", maxItems: "length ≤", minLength: "length ≥", maxLength: "length ≤",
};


function describe(schema, schemas) {
  const inner = (other) => describe(other, schemas);
  const joined = (parts) => parts.flatMap((part, index) => (index ? [" or ", ...part] : part));
  if (schema.$ref) {
    const name = schema.$ref.split("/").pop();
    return [lazyDetails([name], () => fields(schemas[name], schemas))];
  }
  if (schema.anyOf) return joined(schema.anyOf.filter((other) => other.type !== "null").map(inner));
  if (schema.enum) return joined(schema.enum.map((value) => [element("code", {}, JSON.stringify(value))]));
  const bounds = Object.keys(BOUNDS).filter((key) => key in schema).map((key) => `${BOUNDS[key]} ${schema[key]}`);
  const kind = (schema.type ?? "any") + (bounds.length ? ` (${bounds.join(", ")})` : "");
  const content = schema.items || schema.additionalProperties;
  return Object.keys(content || {}).length ? [`${kind} of [`, ...inner(content), "]"] : [kind];
}

function fields(schema, schemas) {
  const required = (name) => Boolean(schema.required?.includes(name));
  const all = Object.entries(schema.properties ?? {});
  const entries = [...all.filter(([name]) => required(name)), ...all.filter(([name]) => !required(name))];
  const rows = entries.map(([name, field]) => {
    const notes = [
      field["x-default"] && !required(name) && ["Default: ", field["x-default"], ". "],
      field.examples && ["Example: ", element("code", {}, JSON.stringify(field.examples[0]))],
    ];
    const meaning = [
      element("p", {}, field.description ?? ""),
      element("div", { className: "kind" }, ...describe(field, schemas)),
      element("small", {}, ...notes.filter(Boolean).flat()),
    ];
    const title = [element("code", {}, name), element("small", {}, required(name) ? " required" : "")];
    return element("tr", {}, element("th", {}, ...title), element("td", {}, ...meaning));
  });
  return [element("table", {}, ...rows)];
}

/** A <details> whose content is made when it is first opened. */
function lazyDetails(summary, content) {
  const details = element("details", {}, element("summary", {}, ...summary));
  details.addEventListener("toggle", () => details.append(...content()), { once: true });
  return details;
}

/** A command to run. If its model is not served here, it names one that is and can do the same. */
function example(method, path, { summary, value, "x-capability": capability }, models) {
  const able = models.filter((model) => model.capabilities.includes(capability));
  const served = able.find((model) => model.id === value?.model) ?? able.find((model) => model.loaded) ?? able[0];
  const body = served ? { ...value, model: served.id } : value;
  const command = curl(method.toUpperCase(), new URL(`.${path}`, location).href, body, Boolean(key()));
  const button = element("button", {}, "Copy");
  button.onclick = showingErrors(async () => {
    await copy(command);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  const needs = capability && !served ? ` No model for ${capability} is served yet: pull one first.` : "";
  return element("figure", {}, element("figcaption", { className: "row" }, element("span", {}, summary + needs), button), element("pre", {}, command));
}

function route(method, path, { summary, parameters, requestBody, responses }, schemas, models) {
  const given = Object.values(requestBody?.content["application/json"]?.examples ?? {});
  const examples = method === "get" && !path.includes("{") ? [{ summary: "It takes no body." }] : given;
  const section = (title, body) => {
    const schema = (body?.content["application/json"] ?? body?.content["multipart/form-data"])?.schema;
    const named = schema?.$ref && schemas[schema.$ref.split("/").pop()];
    return named ? [element("h2", {}, title), ...fields(named, schemas)] : [];
  };
  const heading = [element("b", {}, method.toUpperCase()), element("code", {}, path), element("small", {}, summary)];
  return lazyDetails(heading, () => [
    ...parameters.map((parameter) => element("p", {}, element("code", {}, parameter.name), ` in the ${parameter.in}`)),
    ...examples.map((one) => example(method, path, one, models)),
    ...section("Request", requestBody),
    ...section("Reply", responses[200]),
    ...Object.values(responses[200].content)
      .filter((stream) => stream["x-events"])
      .flatMap((stream) => [element("h2", {}, "Stream events"), element("p", {}, stream["x-events"])]),
    ...section("Error", responses.default),
  ]);
}

start(async () => {
  const { paths, components } = await call("openapi.json");
  const { data: models } = await call("v1/models").catch(() => ({ data: [] })); // they only improve the examples
  const routes = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => route(method, path, operation, components.schemas, models)),
  );
  byId("routes").replaceChildren(...routes);
});
