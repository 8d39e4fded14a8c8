// When each model was in memory, and the router's own account of each load and eviction.

import { find, setText, showTime, syncList } from "./dom.js";
import { duration, percent } from "./format.js";

const MOST_LANES = 12;
const ENDINGS = ["evicted", "crashed", "stopped", "load_failed"];
const TAGS = { load_failed: "failed", reload_failed: "failed", prefetching: "prefetch" };

export function mountTimeline(view) {
  find("#span").addEventListener("change", view.draw);
  return () => draw(view);
}

function draw(view) {
  const { happenings } = view;
  showLanes(view);
  // A load's end says all that its start did.
  const told = happenings.filter((each) => each.type !== "loading").reverse();
  const items = told.map((each) => [`${each.id} ${each.time}`, each]);
  syncList(find("#happenings"), "#happening-template", items, (item, { type, reason, message, time }) => {
    if (item.dataset.type) return; // a happening never changes
    item.dataset.type = type;
    showTime(find("time", item), time);
    setText(find(".tag", item), type === "evicted" ? reason : (TAGS[type] ?? type));
    setText(find(".message", item), message);
  });
}

/** Each model's stays in memory. One whose start has left the router's history begins at the oldest happening. */
function findStays({ models, time: now }, happenings) {
  const stays = new Map();
  const oldest = happenings[0]?.time ?? now;
  for (const { id, type, model, time, message } of happenings) {
    const isEnding = ENDINGS.includes(type);
    if (!model || !(isEnding || ["loading", "prefetching", "loaded"].includes(type))) continue;
    if (!stays.has(model)) {
      stays.set(model, isEnding && type !== "load_failed" ? [{ id: 0, type: "loaded", from: oldest }] : []);
    }
    const last = stays.get(model).at(-1);
    if (last && !last.to) Object.assign(last, { to: time, ending: type, message });
    if (!isEnding) stays.get(model).push({ id, type, from: time, message });
  }
  for (const { id, pid } of models) {
    if (pid !== null && !stays.has(id)) stays.set(id, [{ id: 0, type: "loaded", from: oldest }]);
  }
  return stays;
}

function showLanes({ status, happenings, paint }) {
  const span = Number(find("#span").value);
  const now = status.time;
  const start = now - span;
  const end = (stay) => stay.to ?? now;
  const lanes = [...findStays(status, happenings)]
    .map(([model, stays]) => ({ model, stays: stays.filter((stay) => end(stay) > start) }))
    .filter(({ stays }) => stays.length)
    .sort((a, b) => end(b.stays.at(-1)) - end(a.stays.at(-1)))
    .slice(0, MOST_LANES)
    .sort((a, b) => a.model.localeCompare(b.model));
  find("#chart").hidden = !lanes.length;
  setText(find("#axis-start"), `${duration(span)} ago`);
  setText(find("#axis-middle"), `${duration(span / 2)} ago`);
  const items = lanes.map((lane) => [lane.model, lane]);
  syncList(find("#lanes"), "#lane-template", items, (lane, { model, stays }) => {
    paint(lane, model);
    setText(find(".name", lane), model);
    const bars = stays.map((stay) => [stay.id, stay]);
    syncList(find(".track", lane), "#stay-template", bars, (bar, stay) => {
      Object.assign(bar.dataset, { type: stay.type, ending: stay.ending ?? "" });
      bar.style.right = percent((now - end(stay)) / span);
      bar.style.width = percent((end(stay) - Math.max(start, stay.from)) / span);
      bar.title = stay.message ?? model;
    });
  });
}
