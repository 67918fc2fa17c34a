// The page's copy of the lab, kept current from the messages that live.py sends.

import { inOrder } from "./dom.js";

const RETRY_MILLISECONDS = 1000;

export class Lab {
  devices = new Map();
  tunes = new Map();
  queue = [];
  history = [];
  // From when the history is complete. It is null if the tracker is too old to keep one.
  historyStart = null;
  isAdmin = false;
  // "connecting", "live", "tracker away", "refused" or "dashboard away", and the cause of the last three.
  link = "connecting";
  trouble = null;

  #names = [];
  #clockOffset = 0;
  #stoppedAt = null;

  // On the server's clock. It stands still while nothing is known, so that no lease seems to go on.
  get now() {
    return this.#stoppedAt ?? performance.now() / 1000 + this.#clockOffset;
  }

  get sortedDevices() {
    this.#names ??= [...this.devices.keys()].sort(inOrder);
    return this.#names.map((name) => this.devices.get(name));
  }

  follow(onChange) {
    const socket = new WebSocket(new URL("changes", location.href).href.replace(/^http/, "ws").split("#")[0]);
    socket.onmessage = (event) => {
      this.#apply(JSON.parse(event.data));
      onChange();
    };
    socket.onclose = () => {
      this.#setLink("dashboard away", "kernelfarm dashboard does not answer. If it was restarted, open its new URL.");
      onChange();
      setTimeout(() => this.follow(onChange), RETRY_MILLISECONDS);
    };
  }

  #apply(message) {
    this.#clockOffset = message.now - performance.now() / 1000;
    if (message.whole) [this.devices, this.tunes, this.history, this.#names] = [new Map(), new Map(), [], null];
    if (message.devices.some(([name, device]) => !device || !this.devices.has(name))) this.#names = null;
    for (const [table, changes] of [[this.devices, message.devices], [this.tunes, message.tunes]]) {
      for (const [name, value] of changes) value ? table.set(name, value) : table.delete(name);
    }
    this.queue = message.queue ?? this.queue;
    this.historyStart = message.history_start;
    this.history = this.history.concat(message.history).filter((lease) => lease.ended > this.historyStart);
    this.isAdmin = message.is_admin;
    this.#setLink(message.refused ? "refused" : message.trouble ? "tracker away" : "live", message.trouble);
  }

  #setLink(link, trouble) {
    this.#stoppedAt = trouble ? this.now : null;
    Object.assign(this, { link, trouble });
  }

  // The leases that were held at some time since `start`, oldest first. Those still held end now.
  leasesSince(start) {
    const leases = this.history.filter((lease) => lease.ended > start), ended = this.now;
    for (const { name, key, holder, leased_at } of this.devices.values()) {
      if (leased_at !== null) leases.push({ device: name, key, holder, began: leased_at, ended });
    }
    return leases;
  }
}
