// What has been asked of one model and what it answered: chat, speech from text, or text from speech. It draws nothing.

import { Refusal } from "./api.js";

// Chunks that came closer together than this say nothing of the model's speed.
const SHORTEST_SPAN_SECONDS = 0.05;

const now = () => performance.now() / 1000;

export class Conversation {
  turns = [];
  draft = "";
  use = null; // the person's own choice, for a model of unknown kind
  #running = null;

  constructor(api, model, onChange) {
    Object.assign(this, { api, model, onChange });
  }

  get isRunning() {
    return this.#running !== null;
  }

  stop() {
    this.#running?.abort();
  }

  clear() {
    this.stop();
    for (const { address, reply } of this.turns.splice(0)) {
      for (const each of [address, reply.address]) if (each) URL.revokeObjectURL(each);
    }
  }

  /** `input` is text or a file. It stays in the conversation whatever becomes of its request. */
  ask(use, input) {
    this.turns.push({ use, input, address: input instanceof Blob && URL.createObjectURL(input) });
    return this.send(this.turns.at(-1));
  }

  async send(turn) {
    const reply = (turn.reply = { text: [], reasoning: [], beganAt: now(), isOver: false });
    const { signal } = (this.#running = new AbortController());
    this.onChange();
    try {
      if (turn.use === "chat") await this.#chat(turn, signal);
      else if (turn.use === "speak") await this.#speak(turn, signal);
      else reply.text.push((await this.api.transcribe(this.model, turn.input, signal)) || "(no speech)");
      reply.seconds = now() - reply.beganAt;
    } catch (error) {
      const cause = error instanceof Refusal ? error.message : "The connection broke.";
      Object.assign(reply, signal.aborted ? { isStopped: true } : { problem: cause, requestId: error.requestId });
    }
    reply.isOver = true;
    this.#running = null;
    this.onChange();
  }

  async #chat(turn, signal) {
    const { reply } = turn;
    const messages = this.turns.slice(0, this.turns.indexOf(turn) + 1).filter(({ use }) => use === "chat").flatMap(
      (each) => [
        { role: "user", content: each.input },
        ...(each.reply.text.length ? [{ role: "assistant", content: each.reply.text.join("") }] : []),
      ],
    );
    for await (const chunks of this.api.chat(this.model, messages, signal)) {
      for (const { choices, usage } of chunks) {
        const { content, reasoning, reasoning_content: sameReasoning } = choices?.[0]?.delta ?? {};
        if (content) reply.text.push(content);
        if (reasoning || sameReasoning) reply.reasoning.push(reasoning || sameReasoning);
        if (content || reasoning || sameReasoning) reply.firstAt ??= now();
        reply.isCutShort ||= choices?.[0]?.finish_reason === "length";
        if (usage?.completion_tokens && reply.firstAt) reply.rate = rate(usage.completion_tokens, reply);
      }
      this.onChange();
    }
  }

  async #speak({ input, reply }, signal) {
    const address = URL.createObjectURL(await this.api.speak(this.model, input, signal));
    try {
      await new Promise((oncanplay, onerror) => Object.assign(new Audio(address), { onloadedmetadata: oncanplay, onerror }));
    } catch {
      URL.revokeObjectURL(address);
      throw new Refusal(502, "The answer is no audio that this browser can play.");
    }
    reply.address = address;
  }
}

/** A chunk may hold any number of tokens, so only `usage` can count them. */
function rate(tokens, { beganAt, firstAt }) {
  const span = now() - firstAt;
  return tokens > 1 && span > SHORTEST_SPAN_SECONDS ? (tokens - 1) / span : tokens / (now() - beganAt);
}
