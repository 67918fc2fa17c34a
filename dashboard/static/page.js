// Draws the lab's page, whenever the lab, the filter or the clock has moved.

import { deviceTables, labelsOf, stateOf } from "./devices.js";
import { age, byId, count, groupBy, inOrder, setText } from "./dom.js";
import { Lab } from "./lab.js";
import { keyRows, queueRows, totals, tuneRows } from "./panels.js";
import { Timeline, leaseRows } from "./timeline.js";

const LANES = 16, LATEST_LEASES = 100;
// Above this many devices, the browser is told to skip the rows that are out of sight.
const LARGE_LAB = 200;

const lab = new Lab();
const lists = {
  totals: totals(byId("totals")),
  keys: keyRows(byId("keys")),
  tunes: tuneRows(byId("tunes"), lab),
  queue: queueRows(byId("queue"), lab),
  leases: leaseRows(byId("leases"), lab),
  devices: deviceTables(byId("devices"), lab),
};
const timeline = new Timeline(byId("timeline"), byId("axis"));

function draw() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matching = (items, texts) => (words.length ? items.filter((item) => {
    const text = texts(item).join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  }) : items);
  const all = lab.sortedDevices;
  const devices = matching(all, (each) => [each.name, each.key, stateOf(each), each.holder, each.host, labelsOf(each)]);
  const byKey = [...groupBy(devices, (device) => device.key)].sort(([one], [other]) => inOrder(one, other));
  const now = lab.now, start = Math.max(now - byId("period").value, Math.min(lab.historyStart ?? now, now - 1));
  const leases = lab.leasesSince(start);

  drawLink();
  drawTotals(all);
  drawKeys(byKey, leases, start, now);
  lists.tunes.show(matching([...lab.tunes.values()], (each) => [each.name, each.key, each.holder]));
  lists.queue.show(matching(lab.queue, (each) => [each.wants, each.key, each.holder]));
  drawHistory(matching(leases, (each) => [each.device, each.key, each.holder]), start, now);
  byId("devices").classList.toggle("large", devices.length > LARGE_LAB);
  lists.devices.show(byKey);
  const none = lab.link === "live" ? "none yet: start one with kernelfarm device" : "";
  setText(byId("devices-note"), !all.length ? none : words.length ? `${devices.length} of ${all.length} match the filter` : "");
}

function drawLink() {
  const isLive = lab.link === "live";
  setText(byId("link"), lab.link);
  byId("link").className = `badge ${isLive ? "live" : lab.trouble ? "away" : ""}`;
  const outlook = lab.link === "tracker away" ? " This page shows the lab as it last was, and keeps trying." : "";
  setText(byId("trouble"), lab.trouble && lab.trouble + outlook);
  byId("trouble").hidden = !lab.trouble;
  document.body.classList.toggle("stale", !isLive);
  document.body.classList.toggle("can-steer", isLive && lab.isAdmin);
}

function drawTotals(devices) {
  const states = groupBy(devices, (device) => device.state);
  const counts = ["idle", "leased", "offline", "quarantined"].map((state) => [state, states.get(state)?.length ?? 0]);
  lists.totals.show([...counts, ["waiting", lab.queue.length], ["tuning", lab.tunes.size]]);
}

// A key's busy share is the time that its devices were leased, over the time that they could have been.
function drawKeys(byKey, leases, start, now) {
  const held = new Map(), hasHistory = lab.historyStart !== null;
  for (const { device, began, ended } of leases) held.set(device, (held.get(device) ?? 0) + ended - Math.max(began, start));
  const share = (device) => (hasHistory ? (held.get(device.name) ?? 0) / (now - start) : Number(device.state === "leased"));
  lists.keys.show(byKey.map(([key, devices]) => (
    { key, devices, busy: Math.min(1, devices.reduce((sum, device) => sum + share(device), 0) / devices.length) }
  )));
  setText(byId("busy-period"), hasHistory ? `over the last ${age(now - start + 0.5)}` : "");
}

function drawHistory(leases, start, now) {
  const lanes = timeline.show(leases, start, now, LANES);
  let note = lanes > LANES ? `${LANES} of ${count(lanes, "device")}: filter to see the others` : "";
  if (!lanes && lab.link === "live") {
    note = lab.historyStart === null ? "this tracker is too old to tell of past leases and tunes" : "no lease in this period";
  }
  setText(byId("timeline-note"), note);
  if (byId("latest").open) lists.leases.show(leases.filter((lease) => lease.reason).slice(-LATEST_LEASES).reverse());
}

// A page that is out of sight gets no frames, and so costs nothing to draw.
let isDrawDue = false;
function drawSoon() {
  if (isDrawDue) return;
  isDrawDue = true;
  requestAnimationFrame(() => {
    isDrawDue = false;
    draw();
  });
}

byId("filter").oninput = byId("period").onchange = byId("latest").ontoggle = drawSoon;
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.closest("input, select")) {
    event.preventDefault();
    byId("filter").focus();
  }
});
setInterval(drawSoon, 1000);
lab.follow(drawSoon);
