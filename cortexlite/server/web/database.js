// Saves the chat in this browser. It uses IndexedDB, because localStorage has no room for images.

const VERSION = 1;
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

export const load = async (name) => database && settled(database.transaction("page").objectStore("page").get(name));

export function save(name, value) {
  const writing = database?.transaction("page", "readwrite");
  writing?.objectStore("page").put(value, name);
  writing?.commit(); // now, since the page may be closing
}
