// The budget and who is charged for it, and a front's machines.

import { find, setText, syncList } from "./dom.js";
import { count, percent, size } from "./format.js";

const COLOURS = 8; // more can't be told apart, so only the largest models get one

export const mountMemory = (view) => () => {
  draw(view);
  showMachines(view.status.machines ?? []);
};

function draw(view) {
  const { memory, models, max_resident_models: cap } = view.status;
  const budget = memory.budget_bytes;
  const resident = models.filter((model) => model.pid !== null);
  const total = (field) => models.reduce((sum, model) => sum + model[field], 0);
  const systemUse = 1 - memory.system_available_bytes / memory.system_total_bytes || 0;
  setText(find("#charged"), size(memory.charged_bytes));
  setText(find("#budget"), budget === null ? "charged, with no budget" : `charged, of a ${size(budget)} budget`);
  setText(find("#resident"), cap ? `${resident.length} of ${cap}` : resident.length);
  setText(find("#running"), total("in_flight"));
  setText(find("#waiting"), total("queued"));
  setText(find("#system"), `${Math.round(100 * systemUse)}% of ${size(memory.system_total_bytes)}`);

  dealColours(view.colours, resident);
  const named = resident.filter((model) => view.colours.has(model.id));
  // Numbers as keys can't clash with a model's name.
  const parts = named.map(({ id, charged_bytes: bytes, state }) => [id, { name: id, bytes, state }]);
  // The rest also holds the models that this key may not see.
  const rest = memory.charged_bytes - memory.spare_bytes - parts.reduce((sum, [, part]) => sum + part.bytes, 0);
  const isWhole = total("charged_bytes") + memory.spare_bytes >= memory.charged_bytes;
  const others = isWhole ? count(resident.length - named.length, "other model") : "other models";
  if (rest > 0) parts.push([0, { name: others, bytes: rest, state: "others" }]);
  if (memory.spare_bytes) parts.push([1, { name: "spare", bytes: memory.spare_bytes, state: "spare" }]);
  const scale = Math.max(budget ?? memory.system_total_bytes, memory.charged_bytes);
  const mark = (element, part) => {
    element.dataset.state = part.state;
    view.paint(element, ["others", "spare", "free"].includes(part.state) ? null : part.name);
  };
  syncList(find("#bar"), "#segment-template", parts, (segment, part) => {
    mark(segment, part);
    segment.style.width = percent(part.bytes / scale);
    segment.title = `${part.name}: ${size(part.bytes)}`;
  });

  const free = budget - memory.charged_bytes;
  if (budget !== null) parts.push([2, { name: free < 0 ? "over budget" : "free", bytes: Math.abs(free), state: "free" }]);
  syncList(find("#legend"), "#legend-template", parts, (item, part) => {
    mark(item, part);
    setText(find(".name", item), part.name);
    setText(find(".size", item), size(part.bytes));
  });
}

/** A model keeps its colour for as long as it is among the largest. */
function dealColours(colours, resident) {
  const largest = resident.toSorted((a, b) => b.charged_bytes - a.charged_bytes).slice(0, COLOURS).map(({ id }) => id);
  for (const id of colours.keys()) if (!largest.includes(id)) colours.delete(id);
  const free = [...Array(COLOURS).keys()].filter((colour) => ![...colours.values()].includes(colour));
  for (const id of largest) if (!colours.has(id)) colours.set(id, free.shift());
}

function showMachines(machines) {
  find("#machines").hidden = !machines.length;
  const items = machines.map((machine) => [machine.name, machine]);
  syncList(find("#machines ul"), "#machine-template", items, (item, { name, state, error, memory }) => {
    const budget = memory?.budget_bytes ? ` of ${size(memory.budget_bytes)}` : "";
    item.dataset.state = state;
    setText(find(".name", item), name);
    setText(find(".pill", item), state);
    setText(find(".about", item), memory ? `${size(memory.charged_bytes)}${budget} charged` : (error ?? ""));
  });
}
