// Calls to the router. The key travels in a header, which rules out EventSource but keeps it out of URLs and logs.

const KEY_NAME = "mlx-swap-key";
const SILENCE_MS = 10_000; // a status comes every second, so a stream this quiet has died unnoticed

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

let key = "";
try {
  key = sessionStorage.getItem(KEY_NAME) ?? "";
} catch {
  // With storage blocked, the key lasts until the page is reloaded.
}

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  try {
    sessionStorage.setItem(KEY_NAME, value);
  } catch {
    // As above.
  }
}

async function call(method, path, query, signal) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, { method, headers, signal, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? `The router answered with status ${response.status}.`);
}

export const load = (model) => call("POST", "/v1/models", { model_name: model });

export const unload = (model, force) => call("DELETE", "/v1/models", { model_name: model, force });

/** Yields the events as they arrive, in lists of [name, data]. */
export async function* events(logModel, signal) {
  const stop = new AbortController();
  const abort = () => stop.abort();
  signal.addEventListener("abort", abort);
  let watchdog = setTimeout(abort, SILENCE_MS);
  try {
    const response = await call("GET", "/api/events", logModel ? { logs: logModel } : {}, stop.signal);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (let chunk = await reader.read(); !chunk.done && !signal.aborted; chunk = await reader.read()) {
      clearTimeout(watchdog);
      watchdog = setTimeout(abort, SILENCE_MS);
      const blocks = (unfinished + chunk.value).split("\n\n");
      unfinished = blocks.pop();
      const found = blocks.map((block) => /^event: (\w+)\ndata: (.*)$/s.exec(block)).filter(Boolean);
      yield found.map(([, name, data]) => [name, JSON.parse(data)]);
    }
  } finally {
    clearTimeout(watchdog);
    signal.removeEventListener("abort", abort);
    abort();
  }
}
