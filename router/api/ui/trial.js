// The panel for trying a model: chat, speech from text, and text from speech. What a model says is only ever text.

import * as api from "./api.js";
import { find, offer, setText } from "./dom.js";
import { joined } from "./format.js";

const USES = { chat: "chat", vlm: "chat", tts: "speak", stt: "transcribe" };
const NEAR_END_PIXELS = 48;

const chooser = find("#try-model");
const pane = find("#conversation");
const [form, text, file, record, send] = ["form", "text", "file", "record", "send"].map((part) => find(`#try-${part}`));
const uses = new Map();
let messages = [];
let running = null;
let recorder = null;

export function showTrialChoices({ models }) {
  uses.clear();
  // Another server, or a model that is yet to be downloaded, has no known kind. Most of those chat.
  for (const { id, kind } of models) if (USES[kind ?? "chat"]) uses.set(id, USES[kind ?? "chat"]);
  if (!offer(chooser, "Choose a model", [...uses.keys()])) clear();
  showForm();
}

function showForm() {
  const use = uses.get(chooser.value);
  const hears = use === "transcribe";
  form.hidden = !use;
  find("#try-note").hidden = Boolean(use);
  text.hidden = hears;
  text.placeholder = use === "speak" ? "What it should say" : "Your message";
  file.hidden = !hears;
  record.hidden = !hears || !navigator.mediaDevices; // a browser offers the microphone only on localhost or over TLS
  setText(record, recorder ? "Done" : "Record");
  setText(send, running ? "Stop" : { speak: "Speak", transcribe: "Transcribe" }[use] ?? "Send");
}

function clear() {
  running?.abort();
  recorder?.stop();
  recorder = null;
  messages = [];
  for (const audio of pane.querySelectorAll("audio[src]")) URL.revokeObjectURL(audio.src);
  pane.replaceChildren();
}

function say(who, words = "") {
  const said = find("#message-template").content.firstElementChild.cloneNode(true);
  said.dataset.who = who;
  setText(find(".text", said), words);
  pane.append(said);
  pane.scrollTop = pane.scrollHeight;
  return said;
}

const seconds = (milliseconds) => `${(milliseconds / 1000).toFixed(2)} s`;

async function chat(model, question, said, signal) {
  const began = performance.now();
  const asked = [...messages, { role: "user", content: question }];
  const reply = { role: "assistant", content: "" };
  let [firstAt, lastAt, tokens, cutShort] = [0, 0, 0, false];
  for await (const { choices, usage } of api.chat(model, asked, signal)) {
    const { content, reasoning_content: reasoning } = choices?.[0]?.delta ?? {};
    const following = pane.scrollHeight - pane.scrollTop - pane.clientHeight < NEAR_END_PIXELS;
    if (content || reasoning) {
      lastAt = performance.now();
      firstAt ||= lastAt;
      tokens += 1; // until the last chunk has the true count
      reply.content += content ?? "";
      messages = [...asked, reply];
      find(".text", said).append(content ?? "");
      if (reasoning) find(".reasoning", said).append(reasoning);
    }
    tokens = usage?.completion_tokens ?? tokens;
    cutShort ||= choices?.[0]?.finish_reason === "length";
    const rate = lastAt > firstAt && `${((1000 * (tokens - 1)) / (lastAt - firstAt)).toFixed(1)} tokens a second`;
    const figures = joined(firstAt && `first token in ${seconds(firstAt - began)}`, rate, cutShort && "stopped at its limit");
    setText(find(".figures", said), figures);
    if (following) pane.scrollTop = pane.scrollHeight;
  }
}

async function speak(model, words, said, signal) {
  const audio = find("audio", said);
  Object.assign(audio, { src: URL.createObjectURL(await api.speak(model, words, signal)), hidden: false });
  audio.play().catch(() => {}); // a browser may insist on a press of the player's own button
}

async function transcribe(model, recording, said, signal) {
  setText(find(".text", said), (await api.transcribe(model, recording, signal)) || "(no speech)");
}

async function ask(input) {
  const [model, use, began] = [chooser.value, uses.get(chooser.value), performance.now()];
  say("you", input.name ?? input);
  const said = say("model");
  const figures = find(".figures", said);
  const { signal } = (running = new AbortController());
  setText(figures, "Waiting…");
  showForm();
  try {
    await { chat, speak, transcribe }[use](model, input, said, signal);
    if (use !== "chat") setText(figures, `took ${seconds(performance.now() - began)}`);
  } catch (error) {
    figures.classList.toggle("problem", !signal.aborted);
    setText(figures, signal.aborted ? "Stopped." : error instanceof api.Refusal ? error.message : "The connection broke.");
  }
  running = null;
  pane.scrollTop = pane.scrollHeight;
  showForm();
}

async function startRecording() {
  record.disabled = true; // or a second press, while the browser asks for permission, would open the microphone twice
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: true }).finally(() => (record.disabled = false));
  const own = (recorder = new MediaRecorder(microphone));
  own.ondataavailable = ({ data }) => {
    for (const track of microphone.getTracks()) track.stop();
    if (recorder === own) { // and not cleared
      recorder = null;
      if (!running) ask(new File([data], "Your recording", { type: data.type }));
    }
    showForm();
  };
  own.start();
  if (uses.get(chooser.value) !== "transcribe") clear(); // another model was chosen while the browser asked
  showForm();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const input = text.hidden ? file.files[0] : text.value.trim();
  if (!input) return (text.hidden ? file : text).focus();
  form.reset();
  ask(input);
});
text.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) form.requestSubmit();
});
send.addEventListener("click", (event) => event.detail > 1 && event.preventDefault()); // or a double click would stop it
record.addEventListener("click", (event) => {
  if (event.detail > 1) return;
  if (recorder) recorder.stop();
  else startRecording().catch((error) => say("model", `The microphone can't be used: ${error.message}`));
});
find("#try-clear").addEventListener("click", clear);
chooser.addEventListener("change", () => {
  clear();
  showForm();
});
