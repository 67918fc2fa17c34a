// The short lists at the top of the page: totals, keys, running tunes and the queue.

import { actionButton } from "./actions.js";
import { List, age, element, setText, twoLines } from "./dom.js";

export const numberCells = (length) => Array.from({ length }, () => element("td", "number"));

export function totals(parent) {
  return new List(parent, ([what]) => what, ([what]) => {
    const figure = element("dd");
    return [element("div", "", element("dt", "", what), figure), ([, number]) => setText(figure, number.toLocaleString("en"))];
  });
}

export function keyRows(parent) {
  return new List(parent, ({ key }) => key, ({ key }) => {
    const [leased] = numberCells(1), meter = element("meter"), share = element("span");
    meter.ariaHidden = "true";
    const gauge = element("td", "", element("div", "gauge", meter, share));
    return [element("tr", "", element("td", "wide", key), leased, gauge), ({ devices, busy }) => {
      setText(leased, `${devices.filter((device) => device.state === "leased").length} of ${devices.length}`);
      setText(share, `${Math.round(100 * busy)}%`);
      meter.value = busy;
    }];
  });
}

export function tuneRows(parent, lab) {
  return new List(parent, (tune) => tune.id, () => {
    const [what, setWhat] = twoLines("wide"), [running, trials, best] = numberCells(3);
    return [element("tr", "", what, running, trials, best), (tune) => {
      setWhat(`${tune.name} on ${tune.key}`, tune.holder);
      setText(running, age(lab.now - tune.since));
      setText(trials, tune.trials.toLocaleString("en"));
      setText(best, tune.best ?? "none yet");
    }];
  });
}

export function queueRows(parent, lab) {
  // A tracker of the first release does not number its requests.
  return new List(parent, (waiter) => waiter.id ?? waiter, ({ id, holder, wants, priority }) => {
    const [what, setWhat] = twoLines("wide"), [number, waited] = numberCells(2);
    const [cancel, showCancel] = actionButton(() => ({ verb: "cancel", subject: `request ${id} of ${holder}`, request: id }));
    setText(number, id);
    setWhat(priority ? `${wants}, at priority ${priority}` : wants, holder);
    showCancel(id !== null);
    const row = element("tr", "", number, what, waited, element("td", "number", cancel));
    return [row, (waiter) => setText(waited, age(lab.now - waiter.since))];
  });
}
