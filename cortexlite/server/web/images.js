// Images for the next message: picked, pasted or dropped.

import { byId, element, showingErrors } from "./page.js";

export const thumbnail = (url) => element("img", { src: url, alt: "An attached image" });
export let attached = [];

export function setAttached(urls) {
  attached = urls;
  const remove = (index) => () => setAttached(attached.toSpliced(index, 1));
  const buttons = urls.map((url, index) => element("button", { ariaLabel: "Remove the image", title: "Remove", onclick: remove(index) }, thumbnail(url)));
  byId("attached").replaceChildren(...buttons);
  byId("attached").dispatchEvent(new Event("change", { bubbles: true }));
}

const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });

async function attach(files) {
  if (byId("attach").hidden) throw new Error("This model cannot see images. Choose one that is marked 'vision'.");
  const other = files.find((file) => !byId("files").accept.split(",").includes(file.type));
  if (other) throw new Error(`${other.name} is not a PNG, JPEG, WebP or GIF image.`);
  const urls = await Promise.all(files.map(dataUrl));
  setAttached([...attached, ...urls]);
}

const attachFiles = (files, event) => files.length && showingErrors(() => attach([...files]))(event);
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attachFiles(target.files);
  target.value = "";
};
addEventListener("paste", (event) => event.clipboardData.types.includes("text/plain") || attachFiles(event.clipboardData.files, event));
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => attachFiles(event.dataTransfer.files, event));
