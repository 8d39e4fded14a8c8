// One model's output. The choice of model is part of the event stream's address, so changing it reconnects.

import { find, offer, setText, syncList } from "./dom.js";

const NEAR_END_PIXELS = 24;

export function mountLogs(view) {
  const [chooser, pane, { log }] = [find("#log-model"), find("#log"), view];
  const reveal = () => find("#logs").scrollIntoView({ block: "nearest" });

  function choose(model) {
    Object.assign(log, { model, lines: [], problem: "" });
    view.draw();
    view.reconnect();
  }

  chooser.addEventListener("change", () => choose(chooser.value));
  view.openLog = (model) => {
    choose(model);
    reveal();
    chooser.focus({ preventScroll: true });
  };

  return () => {
    const { models, admin } = view.status;
    const names = admin ? models.filter((model) => model.source !== "url").map((model) => model.id) : [];
    if (!names.includes(log.model)) Object.assign(log, { model: "", lines: [] });
    offer(chooser, "Choose a model", names);
    if (chooser.value !== log.model) chooser.value = log.model;
    chooser.disabled = !admin;
    const note = log.model ? "It has printed nothing yet." : "Choose a model to follow what its worker prints.";
    setText(find("#log-note"), admin ? log.problem || note : "Logs need an admin key.");

    const wasEmpty = !pane.childElementCount;
    const following = pane.scrollHeight - pane.scrollTop - pane.clientHeight < NEAR_END_PIXELS;
    syncList(pane, "#line-template", log.lines, setText);
    if (following) pane.scrollTop = pane.scrollHeight;
    if (wasEmpty && log.lines.length && document.activeElement === chooser) reveal(); // it has grown
  };
}
