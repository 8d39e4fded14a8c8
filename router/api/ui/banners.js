// What is wrong with the router as a whole, and what came of the last button that failed.

import { find, setText, syncList } from "./dom.js";
import { size } from "./format.js";

let standing = [];
let failure = null;

export function showWarnings({ registry, memory, models, shutting_down: shuttingDown }) {
  const restart = registry.needs_restart.join(" and ");
  standing = [
    shuttingDown && "The router is shutting down once its running requests have ended.",
    registry.error && `The registry file can't be used, so the running one stays in force.\n${registry.error}`,
    restart && `The change of ${restart} takes effect when the router is restarted.`,
    memory.pressure && "The machine is short of memory, so idle workers are being evicted.",
    ...models
      .filter((model) => model.not_returned_bytes)
      .map((model) => `${size(model.not_returned_bytes)} of wired memory has not come back since ${model.id} exited.`),
  ].filter(Boolean);
  render();
}

export function showFailure(message) {
  failure = message;
  render();
}

export function clearBanners() {
  standing = [];
  showFailure(null);
}

function render() {
  const items = standing.map((text) => [text, { text, failed: false }]);
  if (failure) items.push([null, { text: failure, failed: true }]);
  syncList(find("#banners"), "#banner-template", items, (banner, { text, failed }) => {
    setText(find(".text", banner), text);
    banner.classList.toggle("failure", failed);
    find("button", banner).hidden = !failed;
    find("button", banner).onclick = () => showFailure(null);
  });
}
