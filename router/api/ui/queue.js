// What each model's requests are waiting for, the longest wait first.

import { find, paint, setText, syncList } from "./dom.js";
import { count, duration } from "./format.js";

export function showQueue({ models }) {
  const waiting = models.filter((model) => model.queued).sort((a, b) => b.oldest_wait_seconds - a.oldest_wait_seconds);
  const items = waiting.map((model) => [model.id, model]);
  syncList(find("#queue"), "#waiter-template", items, (item, model) => {
    paint(item, model.id);
    setText(find(".who", item), model.id);
    setText(find(".age", item), `${count(model.queued, "request")}, for ${duration(model.oldest_wait_seconds)}`);
    setText(find(".why", item), model.waiting_for);
  });
}
