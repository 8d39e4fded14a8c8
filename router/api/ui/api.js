// Calls to the router. The key travels in a header, which rules out EventSource but keeps it out of URLs and logs.

const SILENCE_MS = 10_000; // a status comes every second, so a stream this quiet has died unnoticed
const LONGEST_ERROR = 2000;

export class Refusal extends Error {
  constructor(status, message, requestId) {
    super(message);
    Object.assign(this, { status, requestId });
  }
}

/** Another server's error is passed on in whatever shape it has. */
function errorText(body) {
  let said = body;
  try {
    const { error, detail, message } = JSON.parse(body);
    said = error?.message ?? error ?? detail ?? message ?? body;
  } catch {
    // It is plain text.
  }
  return (typeof said === "string" ? said : JSON.stringify(said)).trim().slice(0, LONGEST_ERROR);
}

export class Api {
  #key;
  #signal;

  /** `signal` ends every call that is under way. */
  constructor(key, signal) {
    [this.#key, this.#signal, this.hasKey] = [key, signal, key !== ""];
  }

  async #call(method, path, query, signal, body) {
    const headers = this.#key ? { Authorization: `Bearer ${this.#key}` } : {};
    if (typeof body === "string") headers["Content-Type"] = "application/json";
    const address = `${path}?${new URLSearchParams(query)}`.replace(/\?$/, "");
    signal = AbortSignal.any([this.#signal, signal ?? this.#signal]);
    const response = await fetch(address, { method, headers, body, signal, cache: "no-store" });
    if (response.ok) return response;
    const message = errorText(await response.text()) || `The answer had status ${response.status}.`;
    throw new Refusal(response.status, message, response.headers.get("X-Request-Id"));
  }

  // Neither waits for its outcome, which the status tells: a browser allows only six connections to one host.
  load = (model) => this.#call("POST", "/v1/models", { model_name: model, wait: false });

  unload = (model, force) => this.#call("DELETE", "/v1/models", { model_name: model, force, wait: false });

  async speak(model, input, signal) {
    const body = JSON.stringify({ model, input, response_format: "mp3" });
    return (await this.#call("POST", "/v1/audio/speech", {}, signal, body)).blob();
  }

  async transcribe(model, file, signal) {
    const form = new FormData();
    form.set("model", model);
    form.set("response_format", "json");
    form.set("file", file);
    return (await (await this.#call("POST", "/v1/audio/transcriptions", {}, signal, form)).json()).text;
  }

  /** Yields the chunks of a chat completion as they arrive, in lists. */
  async *chat(model, messages, signal) {
    const body = JSON.stringify({ model, messages, stream: true, stream_options: { include_usage: true } });
    const response = await this.#call("POST", "/v1/chat/completions", {}, signal, body);
    const refusal = (message) => new Refusal(502, message, response.headers.get("X-Request-Id"));
    for await (const batch of readEvents(response)) {
      const texts = batch.map(([, data]) => data);
      const chunks = texts.filter((text) => text !== "[DONE]").map((text) => JSON.parse(text));
      yield chunks;
      const failure = chunks.find((chunk) => chunk.error);
      if (failure) throw refusal(errorText(JSON.stringify(failure)));
      if (texts.includes("[DONE]")) return;
    }
    throw refusal("The answer broke off.");
  }

  /** Yields the events as they arrive, in lists of [name, data]. */
  async *events(logModel, signal) {
    const stop = new AbortController();
    const abort = () => stop.abort();
    let watchdog = setTimeout(abort, SILENCE_MS);
    try {
      const query = logModel ? { logs: logModel } : {};
      const response = await this.#call("GET", "/api/events", query, AbortSignal.any([signal, stop.signal]));
      for await (const batch of readEvents(response)) {
        if (signal.aborted) return;
        clearTimeout(watchdog);
        watchdog = setTimeout(abort, SILENCE_MS);
        yield batch.map(([name, data]) => [name, JSON.parse(data)]);
      }
    } finally {
      clearTimeout(watchdog);
      abort();
    }
  }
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
