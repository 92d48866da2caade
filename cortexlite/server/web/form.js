// The request's settings, the model and the draft: as a request's fields, and as they are stored.

import { wantedModel, wantModel } from "./models.js";
import { byId } from "./page.js";

const [form, message] = ["settings", "message"].map(byId);
const fields = [...form.elements].filter((field) => field.name);
const property = (field) => (field.type === "checkbox" ? "checked" : "value");

/** A request without its messages, and `system`. */
export function settings() {
  const body = { model: byId("model").value };
  for (const input of fields) if (input.type === "number" && input.value) body[input.name] = Number(input.value);
  const stops = form.stop.value.split("\n").filter(Boolean);
  if (stops.length) body.stop = stops.map((stop) => stop.replaceAll("\\n", "\n"));
  if (form.colour.checked) Object.assign(body, { logprobs: true, top_logprobs: 3 });
  return { ...body, system: form.system.value };
}

/** If a setting is out of range, the browser points to it. */
export const settingsAreValid = () => form.reportValidity();

export function readForm() {
  return { values: fields.map((field) => [field.name, field[property(field)]]), model: wantedModel(), draft: message.value };
}

export function writeForm({ values, model, draft }) {
  for (const [name, value] of values) if (form[name]) form[name][property(form[name])] = value;
  wantModel(model);
  message.value = draft;
}
