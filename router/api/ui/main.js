// Keeps one event stream open, asks for the key, and hands what arrives to the page's parts.

import * as api from "./api.js";
import { showBanners, showWarnings } from "./banners.js";
import { find, keepingPlace, setText } from "./dom.js";
import { addLogLines, clearLog, closeLog, loggedModel, onLogChoice, showLogChoices } from "./logs.js";
import { showMemory } from "./memory.js";
import { showModels } from "./models.js";
import { showQueue } from "./queue.js";
import { showTimeline } from "./timeline.js";
import { showTrialChoices } from "./trial.js";

const HAPPENINGS_KEPT = 500;
const FIRST_RETRY_MS = 500;
const LONGEST_RETRY_MS = 5000;

let connection = new AbortController();
let retryMs = FIRST_RETRY_MS;

async function connect() {
  connection.abort();
  const { signal } = (connection = new AbortController());
  // A browser allows six connections to one host, which forgotten tabs would use up.
  if (document.hidden) return;
  let refusal = null;
  try {
    await follow(signal);
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) return askForKey(api.hasKey() ? "The router did not accept that key." : "");
    if (loggedModel() && (error.status === 403 || error.status === 404)) {
      closeLog(error.message);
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

/** Each stream begins with all the history that the router has, which replaces what the last one told. */
async function follow(signal) {
  let happenings = [];
  let isFirst = true;
  for await (const batch of api.events(loggedModel(), signal)) {
    if (isFirst) clearLog();
    isFirst = false;
    for (const [name, data] of batch) {
      if (name === "happening") happenings.push(data);
      if (name === "log") addLogLines(data);
    }
    happenings = happenings.slice(-HAPPENINGS_KEPT);
    const status = batch.findLast(([name]) => name === "status");
    if (status) keepingPlace(() => show(status[1], happenings));
  }
}

function show(status, happenings) {
  retryMs = FIRST_RETRY_MS;
  showConnection(...(status.shutting_down ? ["Shutting down", "closing"] : ["Live", "live"]));
  setText(find("#version"), status.version);
  showWarnings(status);
  showModels(status, happenings); // first, so that colours are dealt in the registry's order
  showMemory(status);
  showQueue(status);
  showTimeline(status, happenings);
  showLogChoices(status);
  showTrialChoices(status);
  find("#key-form").hidden = true;
  find("#dashboard").hidden = false;
  find("#read-only").hidden = status.admin;
  find("#forget-key").hidden = !api.hasKey();
}

function showConnection(text, state) {
  setText(find("#connection"), text);
  document.body.dataset.connection = state;
}

function askForKey(problem) {
  connection.abort();
  api.setKey("");
  closeLog();
  showBanners();
  showConnection("Locked", "locked");
  setText(find("#key-error"), problem);
  find("#dashboard").hidden = find("#forget-key").hidden = true;
  find("#key-form").hidden = false;
  find("#key").focus();
}

find("#key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  api.setKey(find("#key").value.trim());
  event.target.reset();
  connect();
});
find("#change-key").addEventListener("click", () => askForKey(""));
find("#forget-key").addEventListener("click", () => {
  askForKey("");
  connect(); // the router may no longer want one
});
document.addEventListener("visibilitychange", () => find("#key-form").hidden && connect());
onLogChoice(connect);
connect();
