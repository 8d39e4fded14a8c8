// Asks for the key, and keeps one event stream open for that key's view.

import { showBanners } from "./banners.js";
import { find, setText } from "./dom.js";
import { View } from "./view.js";

const KEY_NAME = "mlx-swap-key";
const FIRST_RETRY_MS = 500;
const LONGEST_RETRY_MS = 5000;

let view = null;
let connection = new AbortController();
let retryMs = FIRST_RETRY_MS;

/** With storage blocked, a key lasts until the page is reloaded. */
function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

function open(key) {
  view?.close();
  stored((storage) => storage.setItem(KEY_NAME, key));
  view = new View(key, connect);
  find("#change-key").addEventListener("click", () => askForKey(""));
  connect();
}

async function connect() {
  connection.abort();
  const { signal } = (connection = new AbortController());
  // A browser allows six connections to one host, which forgotten tabs would use up.
  if (document.hidden || !view) return;
  let refusal = null;
  try {
    await follow(signal);
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) return askForKey(view.api.hasKey ? "The router did not accept that key." : "");
    if (view.log.model && (error.status === 403 || error.status === 404)) {
      Object.assign(view.log, { model: "", lines: [], problem: error.message });
      return connect();
    }
    if (error.status < 500) refusal = error.message;
  }
  if (signal.aborted) return;
  showBanners(refusal);
  showConnection("Reconnecting", "lost");
  setTimeout(() => signal.aborted || connect(), retryMs);
  retryMs = Math.min(2 * retryMs, LONGEST_RETRY_MS);
}

async function follow(signal) {
  let isFirst = true;
  for await (const events of view.api.events(view.log.model, signal)) {
    if (isFirst) view.restart();
    isFirst = false;
    view.take(events);
    if (!view.status) continue;
    retryMs = FIRST_RETRY_MS;
    showConnection(...(view.status.shutting_down ? ["Shutting down", "closing"] : ["Live", "live"]));
    setText(find("#version"), view.status.version);
    find("#key-form").hidden = true;
    find("#forget-key").hidden = !view.api.hasKey;
    view.draw();
  }
}

function showConnection(text, state) {
  setText(find("#connection"), text);
  document.body.dataset.connection = state;
}

function askForKey(problem) {
  connection.abort();
  view?.close();
  view = null;
  stored((storage) => storage.removeItem(KEY_NAME));
  showConnection("Locked", "locked");
  setText(find("#key-error"), problem);
  find("#forget-key").hidden = true;
  find("#key-form").hidden = false;
  find("#key").focus();
}

find("#key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  open(find("#key").value.trim());
  event.target.reset();
});
find("#forget-key").addEventListener("click", () => {
  askForKey("");
  open(""); // the router may no longer want one
});
document.addEventListener("visibilitychange", connect);
open(stored((storage) => storage.getItem(KEY_NAME)) ?? "");
