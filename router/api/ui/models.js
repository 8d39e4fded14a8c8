// The table of models, and its buttons.

import { Refusal } from "./api.js";
import { find, setText, syncList } from "./dom.js";
import { count, duration, joined, size } from "./format.js";

const NOTABLE_CHARGE_RATIO = 1.05;
// A button changes its meaning after a press, so it rests for longer than a double click takes.
const REST_MS = 700;
const NO_ANSWER = "The router did not answer.";

export function mountModels(view) {
  find("#filter").addEventListener("input", view.draw);
  find("#force").addEventListener("close", ({ target }) => {
    const model = view.model(view.forcing);
    view.forcing = null;
    if (model && target.returnValue) act(view, "Force", model);
  });
  return () => draw(view);
}

function draw(view) {
  const { status, happenings, refusals } = view;
  const evictions = new Map(happenings.filter((each) => each.type === "evicted").map((each) => [each.model, each]));
  const terms = find("#filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const shown = status.models.filter((model) => terms.every((term) => matches(model, term)));
  const items = shown.map((model) => [model.id, model]);
  syncList(find("#models tbody"), "#model-template", items, (row, model) => {
    view.paint(row, model.id);
    row.dataset.state = model.state;
    setText(find(".name", row), model.id);
    setText(find(".about", row), about(model));
    setText(find(".state", row), model.state);
    setText(find(".detail", row), detail(model, evictions.get(model.id), status.time));
    if (refusals.get(model.id)?.isOver(model)) refusals.delete(model.id);
    const refusal = refusals.get(model.id)?.message;
    setText(find(".refusal", row), refusal && refusal !== model.error ? refusal : "");
    setText(find(".running", row), model.in_flight || "–");
    setText(find(".waiting", row), model.queued || "–");
    showSize(find(".memory", row), model);
    showDownload(find("progress", row), model);
    showButtons(view, row, model);
  });
  find("#models").hidden = !shown.length;
  find("#no-models").hidden = shown.length > 0;
  const none = "No models yet. Add some to the registry, or name one in a request.";
  setText(find("#no-models"), status.models.length ? "No model matches." : none);
  showForceDialog(view.model(view.forcing));
}

/** It follows the status, and closes when there is nothing left to force. */
function showForceDialog(model) {
  const dialog = find("#force");
  if (!model || actionFor(model) !== "Force") return dialog.open && dialog.close("");
  const { id, in_flight: running, queued } = model;
  const harms = [running && `cuts ${count(running, "running request")}`, queued && `fails ${count(queued, "waiting request")}`];
  setText(find("#force-text"), `Unload ${id} now? That ${harms.filter(Boolean).join(", and ")}.`);
  if (!dialog.open) {
    dialog.returnValue = "";
    dialog.showModal();
  }
}

/** A term may stand anywhere in a name, but must begin any other word: "loaded" is not "unloaded". */
function matches({ id, aliases, kind, source, state, pid, pinned }, term) {
  const words = [kind, source !== "model" && source, state, pinned && "pinned", pid !== null && "loaded"];
  return [id, ...aliases].some((name) => name.toLowerCase().includes(term)) || words.some((word) => word && word.startsWith(term));
}

function about({ kind, source, pinned, aliases, adapters, machine, also_on: others = [] }) {
  const names = aliases.map((name) => (adapters.includes(name) ? `${name} (adapter)` : name));
  const place = machine && `on ${[machine, ...others].join(", ")}`;
  return joined(kind ?? (source !== "model" && source), pinned && "pinned", place, aliases.length && `also ${names.join(", ")}`);
}

function detail(model, eviction, now) {
  const { download, idle_seconds: idle, expires_in_seconds: expiry, retry_in_seconds: retry } = model;
  if (download) return download.total_bytes ? `${size(download.done_bytes)} of ${size(download.total_bytes)}` : "";
  if (model.leaving_because) return model.leaving_because.replace(/^(\S+) (.+)$/s, "$2 ($1)");
  if (model.state === "failed") return joined(retry && `may retry in ${duration(retry)}`, model.error);
  if (model.waiting_for_memory) return `${count(model.waiting_for_memory, "request")} waiting for memory`;
  if (idle !== null) return joined(model.prefetched && "prefetched", `idle ${duration(idle)}`, expiry !== null && `expires in ${duration(expiry)}`);
  if (model.in_flight) return `serving ${count(model.in_flight, "request")}`;
  if (model.state !== "unloaded") return "";
  if (model.queued || model.wished) return "waiting for room";
  if (model.error) return model.error;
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

function actionFor({ state, pid, wished, download, queued, in_flight: running }) {
  if ((state === "draining" && running) || (download && queued)) return "Force";
  if (download || (wished && state !== "ready")) return "Cancel";
  return pid === null ? "Load" : "Unload";
}

function showButtons(view, row, model) {
  const [action, { admin }] = [actionFor(model), view.status];
  const [button, logButton] = row.querySelectorAll("button");
  const busy = view.resting.has(model.id) || (model.state === "stopping" && !model.wished);
  button.hidden = logButton.hidden = model.source === "url";
  button.disabled = logButton.disabled = !admin;
  button.dataset.action = action;
  setText(button, action);
  button.setAttribute("aria-label", `${{ Force: "Force unload", Cancel: "Cancel loading" }[action] ?? action} ${model.id}`);
  button.setAttribute("aria-disabled", busy || !admin); // `disabled` would drop the keyboard's focus
  button.onclick = (event) => {
    if (busy || event.detail > 1) return;
    if (action !== "Force") return act(view, action, model);
    view.forcing = model.id;
    view.draw();
  };
  logButton.setAttribute("aria-label", `Log of ${model.id}`);
  logButton.onclick = () => view.openLog(model.id);
}

async function act(view, action, { id, state }) {
  view.resting.add(id);
  view.refusals.delete(id);
  view.draw();
  const rest = new Promise((resolve) => setTimeout(resolve, REST_MS));
  try {
    await (action === "Load" ? view.api.load(id) : view.api.unload(id, action === "Force"));
  } catch (error) {
    // A refusal stands while the model stays as it was, and silence until the router has been heard for a while.
    const heard = view.statusCount;
    const isOver = (model) => model.state !== state || (!(error instanceof Refusal) && view.statusCount > heard + 2);
    view.refusals.set(id, { isOver, message: error instanceof Refusal ? error.message : NO_ANSWER });
  }
  await rest;
  view.resting.delete(id);
  view.draw();
}
