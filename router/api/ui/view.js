// All that the page knows, as one key may see it. The parts draw from it and keep nothing of their own, and it is thrown
// away with its key, together with its elements and its requests.

import { Api } from "./api.js";
import { showBanners, showWarnings } from "./banners.js";
import { copyOf, find, keepingPlace } from "./dom.js";
import { mountLogs } from "./logs.js";
import { mountMemory } from "./memory.js";
import { mountModels } from "./models.js";
import { mountQueue } from "./queue.js";
import { mountRequests } from "./requests.js";
import { mountTimeline } from "./timeline.js";
import { mountTrial } from "./trial.js";

const HAPPENINGS_KEPT = 500;
const REQUESTS_KEPT = 100;
const LOG_LINES_KEPT = 1000;
// Memory is first, since it deals the colours.
const PARTS = [mountMemory, mountModels, mountQueue, mountRequests, mountTimeline, mountLogs, mountTrial];

export class View {
  // What the router has told.
  status = null;
  statusCount = 0;
  happenings = [];
  requests = [];
  log = { model: "", lines: [], count: 0, problem: "" };
  // What the person has done.
  conversations = new Map(); // by the name that was tried
  resting = new Set(); // the models whose button was just pressed
  refusals = new Map(); // what a press was answered with
  forcing = null; // the model that the dialog asks about
  colours = new Map();

  #life = new AbortController();
  #drawers;

  /** `reconnect` opens the event stream anew, whose address names the model whose log is shown. */
  constructor(key, reconnect) {
    this.signal = this.#life.signal;
    this.api = new Api(key, this.signal);
    this.reconnect = reconnect;
    find("#view").replaceChildren(copyOf("#dashboard-template"));
    this.#drawers = PARTS.map((mount) => mount(this));
  }

  close() {
    this.#life.abort();
    find("#view").replaceChildren();
    showBanners();
  }

  /** Each stream begins with all the history that the router has, which replaces what the last one told. */
  restart() {
    this.happenings = [];
    this.requests = [];
    this.log.lines = [];
  }

  take(events) {
    for (const [name, data] of events) {
      if (name === "status") [this.status, this.statusCount] = [data, this.statusCount + 1];
      if (name === "happening") this.happenings.push(data);
      if (name === "request") this.requests.push(data);
      if (name === "log" && data.model === this.log.model) {
        this.log.lines.push(...data.lines.map((line) => [this.log.count++, line]));
      }
    }
    this.happenings = this.happenings.slice(-HAPPENINGS_KEPT);
    this.requests = this.requests.slice(-REQUESTS_KEPT);
    this.log.lines = this.log.lines.slice(-LOG_LINES_KEPT);
  }

  model = (name) => this.status.models.find((model) => model.id === name || model.aliases.includes(name));

  draw = () => {
    if (!this.status || this.signal.aborted) return;
    keepingPlace(() => {
      find("#dashboard").hidden = false;
      find("#read-only").hidden = this.status.admin;
      showWarnings(this.status);
      for (const draw of this.#drawers) draw();
    });
  };

  paint = (element, model) => {
    const colour = this.colours.get(model);
    element.style.setProperty("--colour", colour === undefined ? "" : `var(--model-${colour})`);
  };
}
