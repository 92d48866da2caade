// Values in this browser's IndexedDB, which has room for images where localStorage has not.

// Records carry their own version. Raising this one would block until every older tab had closed.
const VERSION = 1;
const unsaved = new Map(); // what the browser has not taken lasts as long as the page
const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function open() {
  const opening = indexedDB.open("cortexlite", VERSION);
  opening.onupgradeneeded = () => opening.result.createObjectStore("page");
  return settled(opening);
}

const database = await open().catch(() => null); // a browser may refuse storage

export async function load(name) {
  if (unsaved.has(name) || !database) return unsaved.get(name);
  return settled(database.transaction("page").objectStore("page").get(name));
}

export async function save(name, value) {
  unsaved.set(name, value);
  if (!database) throw new DOMException("This browser refuses storage.", "SecurityError");
  const writing = database.transaction("page", "readwrite");
  writing.objectStore("page").put(value, name);
  writing.commit(); // now, since the page may be closing
  await new Promise((resolve, reject) => Object.assign(writing, { oncomplete: resolve, onabort: () => reject(writing.error) }));
  if (unsaved.get(name) === value) unsaved.delete(name);
}

export async function remove(name) {
  unsaved.delete(name);
  if (database) await settled(database.transaction("page", "readwrite").objectStore("page").delete(name));
}
