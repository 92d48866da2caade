// Images for the next message: picked, pasted or dropped. Each is { name, url }.

import { chosenModel } from "./models.js";
import { byId, element, showingErrors } from "./page.js";

export const thumbnail = ({ name, url }) => element("img", { src: url, alt: name, title: name });
export let attached = [];

export function setAttached(images) {
  attached = images;
  const button = (image, index) => {
    const onclick = () => changeAttached(attached.toSpliced(index, 1));
    return element("button", { ariaLabel: `Remove ${image.name}`, onclick }, thumbnail(image));
  };
  byId("attached").replaceChildren(...images.map(button));
}

function changeAttached(images) {
  setAttached(images);
  byId("attached").dispatchEvent(new Event("input", { bubbles: true }));
}

const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });

/** The file as an image, or null. Its type comes only from its name, so the browser tries it too. */
async function imageIn(file) {
  if (!byId("files").accept.split(",").includes(file.type)) return null;
  try {
    const url = await dataUrl(file);
    await new Promise((onload, onerror) => element("img", { onload, onerror, src: url }));
    return { name: file.name || "Image", url };
  } catch {
    return null;
  }
}

async function attach(files) {
  const images = await Promise.all(files.map(imageIn));
  const namesOf = (some) => some.map((file) => file.name).join(", ");
  const [good, bad] = [images.filter(Boolean), files.filter((_, index) => !images[index])];
  const refusals = bad.length ? [`Not attached: ${namesOf(bad)}. Choose a file that opens as a PNG, JPEG, WebP or GIF image.`] : [];
  if (chosenModel()?.capabilities.includes("vision")) changeAttached([...attached, ...good]);
  else if (good.length) refusals.push(`Not attached: ${namesOf(good)}. First choose a model that is marked 'vision'.`);
  if (refusals.length) throw new Error(refusals.join(" "));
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
