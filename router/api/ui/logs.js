// One model's output. The choice of model is part of the event stream's address, so changing it reconnects.

import { find, offer, setText } from "./dom.js";

const LINES_KEPT = 1000;
const NEAR_END_PIXELS = 24;

const chooser = find("#log-model");
const pane = find("#log");
let problem = "";
let opening = false;

export const loggedModel = () => chooser.value;

export function onLogChoice(listener) {
  chooser.addEventListener("change", () => {
    problem = "";
    clearLog();
    listener();
  });
}

export function openLog(model) {
  chooser.value = model;
  chooser.dispatchEvent(new Event("change"));
  opening = true; // the pane grows with its first lines, and must then be brought into view again
  reveal();
  chooser.focus({ preventScroll: true });
}

function reveal() {
  find("#logs").scrollIntoView({ block: "nearest" });
}

export function closeLog(why = "") {
  problem = why;
  chooser.value = "";
  clearLog();
}

export function clearLog() {
  pane.replaceChildren();
}

export function showLogChoices({ models, admin }) {
  const names = admin ? models.filter((model) => model.source !== "url").map((model) => model.id) : [];
  if (!offer(chooser, "Choose a model", names)) closeLog();
  chooser.disabled = !admin;
  const note = chooser.value ? "It has printed nothing yet." : "Choose a model to follow what its worker prints.";
  setText(find("#log-note"), admin ? problem || note : "Logs need an admin key.");
}

export function addLogLines({ model, lines }) {
  if (model !== chooser.value) return;
  const following = pane.scrollHeight - pane.scrollTop - pane.clientHeight < NEAR_END_PIXELS;
  pane.append(...lines.map((line) => Object.assign(document.createElement("div"), { textContent: line })));
  for (let extra = pane.childElementCount - LINES_KEPT; extra > 0; extra--) pane.firstElementChild.remove();
  if (following) pane.scrollTop = pane.scrollHeight;
  if (opening && document.activeElement === chooser) reveal();
  opening = false;
}
