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

async function call(method, path, query, signal, body) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  if (typeof body === "string") headers["Content-Type"] = "application/json";
  const address = `${path}?${new URLSearchParams(query)}`.replace(/\?$/, "");
  const response = await fetch(address, { method, headers, body, signal, cache: "no-store" });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw new Refusal(response.status, answer?.error?.message ?? `The router answered with status ${response.status}.`);
}

// Neither waits for its outcome, which the status tells: a browser allows only six connections to one host.
export const load = (model) => call("POST", "/v1/models", { model_name: model, wait: false });

export const unload = (model, force) => call("DELETE", "/v1/models", { model_name: model, force, wait: false });

export async function speak(model, input, signal) {
  const body = JSON.stringify({ model, input, response_format: "mp3" });
  return (await call("POST", "/v1/audio/speech", {}, signal, body)).blob();
}

export async function transcribe(model, file, signal) {
  const form = new FormData();
  form.set("model", model);
  form.set("response_format", "json");
  form.set("file", file);
  return (await (await call("POST", "/v1/audio/transcriptions", {}, signal, form)).json()).text;
}

/** Yields the chunks of a chat completion. */
export async function* chat(model, messages, signal) {
  const body = JSON.stringify({ model, messages, stream: true, stream_options: { include_usage: true } });
  for await (const batch of readEvents(await call("POST", "/v1/chat/completions", {}, signal, body))) {
    for (const [, data] of batch) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Refusal(502, chunk.error.message ?? String(chunk.error));
      yield chunk;
    }
  }
  throw new Refusal(502, "The answer broke off.");
}

/** Yields a list of [name, text] for each piece of a stream that arrives. */
async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const blocks = (unfinished + chunk.value).split(/\r?\n\r?\n/);
    unfinished = blocks.pop();
    const found = blocks.map((block) => /^(?:event: ?(\w+)\r?\n)?data: ?(.*)$/s.exec(block)).filter(Boolean);
    yield found.map(([, name, data]) => [name, data]);
  }
}

/** Yields the events as they arrive, in lists of [name, data]. */
export async function* events(logModel, signal) {
  const stop = new AbortController();
  const abort = () => stop.abort();
  signal.addEventListener("abort", abort);
  let watchdog = setTimeout(abort, SILENCE_MS);
  try {
    const response = await call("GET", "/api/events", logModel ? { logs: logModel } : {}, stop.signal);
    for await (const batch of readEvents(response)) {
      if (signal.aborted) return;
      clearTimeout(watchdog);
      watchdog = setTimeout(abort, SILENCE_MS);
      yield batch.map(([name, data]) => [name, JSON.parse(data)]);
    }
  } finally {
    clearTimeout(watchdog);
    signal.removeEventListener("abort", abort);
    abort();
  }
}
