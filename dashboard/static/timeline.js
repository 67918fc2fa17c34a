// Who held what: a lane for each device, with a bar for each lease, and the same as a table.

import { List, age, element, groupBy, inOrder, setText } from "./dom.js";
import { numberCells } from "./panels.js";

// Leases of one holder that are closer than this share of a lane make one bar.
const GRAIN = 1 / 400;

export class Timeline {
  #start = 0;
  #length = 1;

  constructor(parent, axis) {
    this.lanes = new List(parent, ([name]) => name, ([name]) => this.#lane(name));
    this.ticks = [0, 1, 2, 3, 4].map(() => axis.appendChild(element("span")));
  }

  // Returns how many devices had leases. Only the first `most` by name get a lane.
  show(leases, start, now, most) {
    [this.#start, this.#length] = [start, now - start];
    const lanes = [...groupBy(leases, (lease) => lease.device)].sort(([one], [other]) => inOrder(one, other));
    this.lanes.show(lanes.slice(0, most));
    this.ticks.forEach((tick, place) => setText(tick, place === 4 ? "now" : `${before(this.#length * (1 - place / 4))} ago`));
    this.ticks[0].parentNode.hidden = !lanes.length;
    return lanes.length;
  }

  #lane(name) {
    const label = element("span", "", name), track = element("div", "track");
    const bars = new List(track, (bar) => bar.began, ({ holder }) => this.#bar(holder));
    label.title = name;
    return [element("div", "lane", label, track), ([, leases]) => bars.show(merged(leases, GRAIN * this.#length))];
  }

  #bar(holder) {
    const bar = element("div", "bar", holder);
    bar.style.setProperty("--hue", hue(holder));
    return [bar, ({ began, ended }) => {
      const from = Math.max(began, this.#start);
      bar.style.right = `${(100 * (this.#start + this.#length - ended)) / this.#length}%`;
      bar.style.width = `${(100 * (ended - from)) / this.#length}%`;
      bar.title = `${holder}, for ${age(ended - began)}`;
    }];
  }
}

const before = (seconds) => (seconds >= 120 ? `${+(seconds / 60).toFixed(1)} min` : `${Math.round(seconds)} s`);

// However many leases a lane has, it gets no more bars than can be told apart.
function merged(leases, grain) {
  const bars = [];
  for (const { holder, began, ended } of leases) {
    const last = bars.at(-1);
    if (last?.holder === holder && began - last.ended < grain) last.ended = ended;
    else if (!last || ended - last.began >= grain) bars.push({ holder, began, ended });
  }
  return bars;
}

// Each new holder is a golden angle from the last, so that the first few are far apart.
const hues = new Map();
function hue(holder) {
  if (!hues.has(holder)) hues.set(holder, (255 + 137.5 * hues.size) % 360);
  return hues.get(holder);
}

export function leaseRows(parent, lab) {
  return new List(parent, (lease) => lease, ({ device, holder, began, ended, reason }) => {
    const [ago, length] = numberCells(2);
    setText(length, ended - began < 10 ? `${(ended - began).toFixed(2)} s` : age(ended - began));
    const cells = [element("td", "", device), element("td", "wide", holder), ago, length, element("td", "", reason.replaceAll("_", " "))];
    return [element("tr", "", ...cells), () => setText(ago, `${age(lab.now - ended)} ago`)];
  });
}
