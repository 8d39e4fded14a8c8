// What is wrong with the router as a whole. Each status replaces the banners, so none outlasts its cause.

import { find, setText, syncList } from "./dom.js";
import { size } from "./format.js";

export function showWarnings({ registry, memory, models, machines = [], shutting_down: shuttingDown }) {
  const restart = registry.needs_restart.join(" and ");
  showBanners(
    shuttingDown && "The router is shutting down once its running requests have ended.",
    registry.error && `The registry file can't be used, so the running one stays in force.\n${registry.error}`,
    restart && `The change of ${restart} takes effect when the router is restarted.`,
    memory.pressure && "The machine is short of memory, so idle workers are being evicted.",
    ...machines.filter((each) => each.state === "down").map((each) => `${each.name} is down: ${each.error}.`),
    ...models
      .filter((model) => model.not_returned_bytes)
      .map((model) => `${size(model.not_returned_bytes)} of wired memory has not come back since ${model.id} exited.`),
  );
}

export function showBanners(...texts) {
  const items = texts.filter(Boolean).map((text) => [text, text]);
  syncList(find("#banners"), "#banner-template", items, (banner, text) => setText(find(".text", banner), text));
}
