// The panel for trying a model. What a model says is only ever text.

import { Conversation } from "./conversation.js";
import { find, offer, setText, syncList } from "./dom.js";
import { joined, seconds, size } from "./format.js";

const USES = { chat: "chat", vlm: "chat", tts: "speak", stt: "transcribe" };
const NEAR_END_PIXELS = 48;

export function mountTrial(view) {
  const [chooser, useChooser, form, text, file, record, send] = ["model", "use", "form", "text", "file", "record", "send"]
    .map((part) => find(`#try-${part}`));
  const pane = find("#conversation");
  let recorder = null;
  let isDrawDue = false;

  const current = () => view.conversations.get(chooser.value);

  /** Another server, or a model that is yet to be downloaded, may have no known kind. Most of those chat. */
  function useOf(name) {
    const model = view.model(name);
    return model && (model.kind ? USES[model.kind] : current()?.use ?? USES[model.likely_kind] ?? "chat");
  }

  /** Once for each frame, however many pieces of an answer have come. */
  function drawSoon() {
    if (isDrawDue) return;
    isDrawDue = true;
    requestAnimationFrame(() => {
      isDrawDue = false;
      if (!view.signal.aborted) drawConversation();
    });
  }

  function drawConversation() {
    const [conversation, use] = [current(), useOf(chooser.value)];
    const hears = use === "transcribe";
    form.hidden = !use;
    find("#try-note").hidden = Boolean(use);
    useChooser.hidden = !use || Boolean(view.model(chooser.value).kind);
    if (use && useChooser.value !== use) useChooser.value = use;
    text.hidden = hears;
    text.placeholder = use === "speak" ? "What it should say" : "Your message";
    file.hidden = !hears;
    record.hidden = !hears || !navigator.mediaDevices; // a browser offers the microphone only on localhost or over TLS
    record.disabled = Boolean(recorder?.isStarting || (conversation?.isRunning && !recorder));
    setText(record, recorder?.state === "recording" ? "Done" : "Record");
    setText(send, conversation?.isRunning ? "Stop" : { speak: "Speak", transcribe: "Transcribe" }[use] ?? "Send");

    const following = pane.scrollHeight - pane.scrollTop - pane.clientHeight < NEAR_END_PIXELS;
    const items = (conversation?.turns ?? []).flatMap((turn) => [[turn, [turn]], [turn.reply, [turn, turn.reply]]]);
    syncList(pane, "#message-template", items, (said, [turn, reply]) => {
      if (reply) return showReply(said, conversation, turn, view.model(chooser.value));
      said.dataset.who = "you";
      setText(find(".text", said), turn.input.name ?? turn.input);
      showAudio(said, turn.address);
    });
    if (following) pane.scrollTop = pane.scrollHeight;
  }

  function ask(conversation, use, input) {
    conversation.ask(use, input);
    drawConversation();
    pane.scrollTop = pane.scrollHeight;
  }

  async function startRecording(conversation) {
    const own = (recorder = { isStarting: true }); // or a second press would open the microphone twice
    drawConversation();
    const microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
    const release = () => microphone.getTracks().forEach((track) => track.stop());
    if (recorder !== own) return release();
    const started = (recorder = new MediaRecorder(microphone));
    started.ondataavailable = ({ data }) => {
      release();
      if (started.isDiscarded) return;
      recorder = null;
      ask(conversation, "transcribe", new File([data], "Your recording", { type: data.type }));
    };
    started.start();
    drawConversation();
  }

  function discardRecording() {
    Object.assign(recorder ?? {}, { isDiscarded: true }).stop?.();
    recorder = null;
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (current().isRunning) return current().stop();
    const input = text.hidden ? file.files[0] : text.value.trim();
    if (!input) return (text.hidden ? file : text).focus();
    form.reset();
    current().draft = "";
    ask(current(), useOf(chooser.value), input);
  });
  text.addEventListener("input", () => (current().draft = text.value));
  text.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!current().isRunning) form.requestSubmit();
  });
  send.addEventListener("click", (event) => event.detail > 1 && event.preventDefault()); // or a double click would stop it
  record.addEventListener("click", (event) => {
    if (event.detail > 1) return;
    if (recorder) return recorder.stop();
    startRecording(current()).catch((error) => {
      recorder = null;
      drawConversation();
      file.setCustomValidity(`The microphone can't be used: ${error.message}`);
      file.reportValidity();
      setTimeout(() => file.setCustomValidity(""), 5000);
    });
  });
  find("#try-clear").addEventListener("click", () => {
    discardRecording();
    current().clear();
    drawConversation();
  });
  useChooser.addEventListener("change", () => {
    current().use = useChooser.value;
    drawConversation();
  });
  chooser.addEventListener("change", () => {
    if (recorder?.isStarting) discardRecording();
    recorder?.stop(); // it goes to the model that it was made for
    if (chooser.value && !current()) view.conversations.set(chooser.value, new Conversation(view.api, chooser.value, drawSoon));
    text.value = current()?.draft ?? "";
    drawConversation();
    pane.scrollTop = pane.scrollHeight;
  });
  view.signal.addEventListener("abort", () => {
    discardRecording();
    for (const conversation of view.conversations.values()) conversation.clear();
  });

  return () => {
    const triable = view.status.models.filter(({ kind }) => !kind || USES[kind]);
    offer(chooser, "Choose a model", triable.flatMap(({ id, usable, aliases }) => [...(usable ? [id] : []), ...aliases]));
    drawConversation();
  };
}

function showReply(said, conversation, turn, model) {
  const [{ reply }, figures, retry] = [turn, find(".figures", said), find(".retry", said)];
  said.dataset.who = "model";
  addPieces(find(".text", said), reply.text);
  addPieces(find(".reasoning", said), reply.reasoning);
  // A browser may insist on a press of the player's own button.
  if (showAudio(said, reply.address) && !reply.wasPlayed) find("audio", said).play().catch(() => {});
  reply.wasPlayed ||= Boolean(reply.address);
  figures.classList.toggle("problem", Boolean(reply.problem));
  setText(figures, describe(turn, model));
  retry.hidden = !reply.problem || conversation.isRunning || (turn.use === "chat" && turn !== conversation.turns.at(-1));
  retry.onclick = () => conversation.send(turn);
}

/** Only what is new is added, so a long answer costs no more for each piece than a short one. */
function addPieces(element, pieces) {
  const shown = Number(element.dataset.pieces ?? 0);
  if (pieces.length === shown) return;
  element.append(pieces.slice(shown).join(""));
  element.dataset.pieces = pieces.length;
}

/** Returns whether the audio is new to this element. */
function showAudio(said, address) {
  const audio = find("audio", said);
  return Boolean(address && audio.hidden && Object.assign(audio, { src: address, hidden: false }));
}

function describe({ use, reply }, model) {
  if (reply.problem) return joined(reply.problem, reply.requestId && `request ${reply.requestId}`);
  if (reply.isStopped) return "Stopped.";
  if (!reply.isOver && !reply.firstAt) return whyWaiting(model);
  if (use !== "chat") return `took ${seconds(reply.seconds)}`;
  const first = reply.firstAt && `first token in ${seconds(reply.firstAt - reply.beganAt)}`;
  return joined(first, reply.rate && `${reply.rate.toFixed(1)} tokens a second`, reply.isCutShort && "stopped at its limit");
}

function whyWaiting({ download, waiting_for: cause, waiting_for_memory: isShort }) {
  if (download?.total_bytes) return `Downloading: ${size(download.done_bytes)} of ${size(download.total_bytes)}`;
  return cause ? `Waiting: ${cause}.` : isShort ? "Waiting for memory." : "Waiting…";
}
