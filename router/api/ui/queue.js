// What each model's requests are waiting for, the longest wait first.

import { find, setText, syncList } from "./dom.js";
import { count, duration, joined } from "./format.js";

export const mountQueue = (view) => () => draw(view);

function draw(view) {
  const { models } = view.status;
  const waiting = models.filter((model) => model.queued || model.waiting_for_memory);
  const items = waiting.sort((a, b) => b.oldest_wait_seconds - a.oldest_wait_seconds).map((model) => [model.id, model]);
  syncList(find("#queue"), "#waiter-template", items, (item, model) => {
    const priorities = Object.entries(model.queued_by_priority).filter(([, number]) => number);
    const forMemory = model.waiting_for_memory && `${count(model.waiting_for_memory, "request")} waiting for memory`;
    view.paint(item, model.id);
    setText(find(".who", item), model.id);
    setText(find(".age", item), model.queued ? `${count(model.queued, "request")}, for ${duration(model.oldest_wait_seconds)}` : "");
    setText(find(".priorities", item), joined(...priorities.map(([name, number]) => `${number} ${name}`)));
    setText(find(".why", item), joined(model.waiting_for, forMemory));
  });
}
