// The devices, in a table for each key.

import { actionButton } from "./actions.js";
import { List, age, count, element, groupBy, setText, twoLines } from "./dom.js";

const HEADINGS = ["Device", "State", "Holder", "Agent", "Last error"];

// The tracker's four states, with the cases that an admin treats differently told apart.
export function stateOf(device) {
  if (device.draining) return device.state === "leased" ? "draining" : "drained";
  return device.set_aside && device.state === "idle" ? "set aside" : device.state;
}

export const labelsOf = (device) => Object.entries(device.labels).map((pair) => pair.join("=")).sort().join(" ");

export function deviceTables(parent, lab) {
  return new List(parent, ([key]) => key, ([key]) => {
    const note = element("span", "faint"), body = element("tbody");
    const headings = [...HEADINGS, element("span", "unseen", "Actions")].map((text) => element("th", "", text));
    const table = element("table", "", element("thead", "", element("tr", "", ...headings)), body);
    const details = element("details", "", element("summary", "", key, " ", note), table);
    const rows = new List(body, (device) => device.name, () => deviceRow(lab));
    details.open = true;
    return [details, ([, devices]) => {
      const states = [...groupBy(devices, stateOf)].map(([state, group]) => `${group.length} ${state}`).sort();
      const targets = new Set(devices.map((device) => device.target).filter(Boolean));
      setText(note, [`${count(devices.length, "device")}: ${states.join(", ")}`, ...targets].join(" · "));
      rows.show(devices);
    }];
  });
}

function deviceRow(lab) {
  let device = null;
  const badge = element("span");
  const [[name, setName], [holder, setHolder], [agent, setAgent], [error, setError]] = [1, 2, 3, 4].map(() => twoLines());
  const [drain, showDrain] = actionButton(() => (
    { verb: device.draining ? "resume" : "drain", subject: device.name, name: device.name }
  ));
  const [end, showEnd] = actionButton(() => (device.holder
    ? { verb: "release", subject: `${device.name} from ${device.holder}`, name: device.name, request: device.request }
    : { verb: "forget", subject: device.name, name: device.name }
  ));
  const row = element("tr", "", name, element("td", "", badge), holder, agent, error, element("td", "", end, drain));

  function describe() {
    const state = stateOf(device), { drained_by, drain_reason } = device;
    row.dataset.name = device.name;
    badge.className = `badge ${state}`;
    setText(badge, state);
    setName(device.name, labelsOf(device));
    setError(device.last_error, drained_by && `drained by ${drained_by}${drain_reason ? `: ${drain_reason}` : ""}`);
    error.classList.toggle("fault", device.state === "quarantined" || device.set_aside);
    showDrain(true);
    showEnd(Boolean(device.holder) || (device.state === "offline" && device.last_seen !== 0));
  }

  return [row, (latest) => {
    if (device !== latest) {
      device = latest;
      describe();
    }
    const seen = device.left_at !== null && `last seen ${age(lab.now - device.left_at)} ago`;
    setHolder(device.holder, device.leased_at === null ? "" : `for ${age(lab.now - device.leased_at)}`);
    setAgent(device.host, [seen, device.version, device.token && `token ${device.token}`].filter(Boolean).join(" · "));
  }];
}
