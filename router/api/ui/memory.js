// The budget, and who is charged for it.

import { find, paint, setText, syncList } from "./dom.js";
import { percent, size } from "./format.js";

export function showMemory({ memory, models, max_resident_models: cap }) {
  const budget = memory.budget_bytes;
  const resident = models.filter((model) => model.pid !== null);
  const total = (field) => models.reduce((sum, model) => sum + model[field], 0);
  const systemUse = 1 - memory.system_available_bytes / memory.system_total_bytes;
  setText(find("#charged"), size(memory.charged_bytes));
  setText(find("#budget"), budget === null ? "charged, with no budget" : `charged, of a ${size(budget)} budget`);
  setText(find("#resident"), cap ? `${resident.length} of ${cap}` : resident.length);
  setText(find("#running"), total("in_flight"));
  setText(find("#waiting"), total("queued"));
  setText(find("#system"), `${Math.round(100 * systemUse)}% of ${size(memory.system_total_bytes)}`);

  // Numbers as keys can't clash with a model's name.
  const parts = resident.map(({ id, charged_bytes: bytes, state }) => [id, { name: id, bytes, state }]);
  if (memory.spare_bytes) parts.push([0, { name: "spare", bytes: memory.spare_bytes, state: "spare" }]);
  const scale = Math.max(budget ?? memory.system_total_bytes, memory.charged_bytes);
  syncList(find("#bar"), "#segment-template", parts, (segment, part) => {
    mark(segment, part);
    segment.style.width = percent(part.bytes / scale);
    segment.title = `${part.name}: ${size(part.bytes)}`;
  });

  const free = budget - memory.charged_bytes;
  if (budget !== null) parts.push([1, { name: free < 0 ? "over budget" : "free", bytes: Math.abs(free), state: "free" }]);
  syncList(find("#legend"), "#legend-template", parts, (item, part) => {
    mark(item, part);
    setText(find(".name", item), part.name);
    setText(find(".size", item), size(part.bytes));
  });
}

function mark(element, { name, state }) {
  element.dataset.state = state;
  if (state !== "spare" && state !== "free") paint(element, name);
}
