// The requests that have ended, with where each one's time went and how much of its prompt was reused.

import { find, setText, showTime, syncList } from "./dom.js";
import { joined, seconds } from "./format.js";

const NOTABLE_SECONDS = 0.005;

export const mountRequests = (view) => () => {
  const newest = view.requests.toSorted((a, b) => b.time - a.time);
  const items = new Map(newest.map((request) => [`${request.serial} ${request.time}`, request]));
  syncList(find("#requests"), "#request-template", [...items], (item, request) => {
    if (item.dataset.state) return; // a record never changes
    const { status, code, key, model, alias, route, machine } = request;
    item.dataset.state = status >= 400 || code ? "failed" : "ready";
    showTime(find("time", item), request.time);
    setText(find(".outcome", item), joined(status, status === 499 ? "client left" : code));
    const name = alias ? `${alias} (${model})` : model;
    setText(find(".what", item), joined(name, route, key && `key ${key}`, machine && `on ${machine}`));
    setText(find(".figures", item), joined(times(request), amounts(request), `id ${request.request_id}`));
  });
};

function times({ total_seconds: total, first_byte_seconds: first, ...request }) {
  if (total === null) return "";
  const parts = { queue: request.queue_seconds, download: request.download_seconds, load: request.load_seconds };
  const waited = Object.values(parts).reduce((sum, part) => sum + part, 0);
  if (first !== null) Object.assign(parts, { "first byte": first - waited, "the rest": total - first });
  const notable = Object.entries(parts).filter(([, part]) => part >= NOTABLE_SECONDS);
  const shares = notable.map(([name, part]) => `${name} ${seconds(part)}`).join(", ");
  return seconds(total) + (shares && `: ${shares}`);
}

function amounts({ prompt_tokens: prompt, cached_tokens: cached, generated_tokens: generated, audio_seconds: audio }) {
  const reuse = prompt && `${prompt} tokens of prompt, ${Math.floor((100 * cached) / prompt)}% reused`;
  return joined(reuse, generated && `${generated} generated`, audio && `${audio.toFixed(1)} s of audio`);
}
