// The table of models, and its buttons.

import * as api from "./api.js";
import { showFailure } from "./banners.js";
import { find, paint, setText, syncList } from "./dom.js";
import { count, duration, joined, size } from "./format.js";
import { openLog } from "./logs.js";

const NOTABLE_CHARGE_RATIO = 1.05;
const ACTIONS = {
  Load: api.load,
  Unload: (model) => api.unload(model, false),
  Force: (model) => api.unload(model, true),
};

const underWay = new Set();
let latest = null;

find("#filter").addEventListener("input", () => showModels(...latest));

export function showModels(status, happenings) {
  latest = [status, happenings];
  const evictions = new Map(happenings.filter((each) => each.type === "evicted").map((each) => [each.model, each]));
  const wanted = find("#filter").value.trim().toLowerCase();
  const shown = status.models.filter((model) =>
    joined(model.id, about(model), model.state).toLowerCase().includes(wanted),
  );
  const items = shown.map((model) => [model.id, model]);
  syncList(find("#models tbody"), "#model-template", items, (row, model) => {
    paint(row, model.id);
    row.dataset.state = model.source === "url" ? "remote" : model.state; // the router doesn't know if it is up
    setText(find(".name", row), model.id);
    setText(find(".about", row), about(model));
    setText(find(".state", row), row.dataset.state);
    setText(find(".detail", row), detail(model, evictions.get(model.id), status.time));
    setText(find(".running", row), model.in_flight || "–");
    setText(find(".waiting", row), model.queued || "–");
    showSize(find(".memory", row), model);
    showDownload(find("progress", row), model);
    showButtons(row, model, status.admin);
  });
  find("#models").hidden = !shown.length;
  find("#no-models").hidden = shown.length > 0;
  const none = "No models yet. Add some to the registry, or name one in a request.";
  setText(find("#no-models"), status.models.length ? "No model matches." : none);
}

function about({ kind, source, pinned, aliases }) {
  return joined(kind ?? (source !== "model" && source), pinned && "pinned", aliases.length && `also ${aliases.join(", ")}`);
}

function detail(model, eviction, now) {
  const { download, idle_seconds: idle, expires_in_seconds: expiry, retry_in_seconds: retry } = model;
  if (download) return download.total_bytes ? `${size(download.done_bytes)} of ${size(download.total_bytes)}` : "";
  if (model.leaving_because) return model.leaving_because.replace(/^(\S+) (.+)$/s, "$2 ($1)");
  if (model.state === "failed") return joined(retry && `may retry in ${duration(retry)}`, model.error);
  if (idle !== null) return joined(`idle ${duration(idle)}`, expiry !== null && `expires in ${duration(expiry)}`);
  if (model.in_flight) return `serving ${count(model.in_flight, "request")}`;
  if (model.state !== "unloaded") return "";
  if (model.queued) return "waiting for room";
  if (!eviction) return "";
  return `evicted ${duration(Math.max(0, now - eviction.time))} ago (${eviction.reason})`;
}

function showSize(cell, { pid, memory_bytes: measured, charged_bytes: charged, expected_bytes: expected }) {
  const running = pid !== null;
  setText(find(".size", cell), running && measured ? size(measured) : expected ? `~${size(expected)}` : "–");
  // The bar shows charges, so the table explains one that is far from the measured size.
  setText(find(".charge", cell), charged > NOTABLE_CHARGE_RATIO * measured ? `${size(charged)} charged` : "");
  cell.classList.toggle("muted", !running);
  cell.title = running ? `Process ${pid}` : expected ? "Expected size" : "";
}

function showDownload(bar, { id, download }) {
  bar.hidden = !download;
  bar.setAttribute("aria-label", `Download of ${id}`);
  if (download?.total_bytes) bar.value = download.done_bytes / download.total_bytes;
  else bar.removeAttribute("value");
}

function showButtons(row, model, admin) {
  const action = model.state === "draining" && model.in_flight ? "Force" : model.pid === null ? "Load" : "Unload";
  const [button, logButton] = row.querySelectorAll("button");
  const busy = underWay.has(`${action} ${model.id}`) || ["downloading", "stopping"].includes(model.state);
  button.hidden = logButton.hidden = model.source === "url";
  button.disabled = logButton.disabled = !admin;
  button.dataset.action = action;
  setText(button, action);
  button.setAttribute("aria-label", `${action === "Force" ? "Force unload" : action} ${model.id}`);
  button.setAttribute("aria-disabled", busy || !admin); // `disabled` would drop the keyboard's focus
  button.onclick = () => busy || act(action, model);
  logButton.setAttribute("aria-label", `Log of ${model.id}`);
  logButton.onclick = () => openLog(model.id);
}

async function act(action, { id, in_flight: running }) {
  if (action === "Force" && !confirm(`Unload ${id} now, and cut ${count(running, "running request")}?`)) return;
  underWay.add(`${action} ${id}`);
  showFailure(null);
  showModels(...latest);
  try {
    await ACTIONS[action](id);
  } catch (error) {
    showFailure(error instanceof api.Refusal ? error.message : `The router did not answer about ${id}.`);
  } finally {
    underWay.delete(`${action} ${id}`);
    showModels(...latest);
  }
}
