import { byId, element, formatBytes } from "./common.js";
import { showVersions } from "./versions.js";

const MAX_ROWS = 50;
const USES = [["kv", "kv_bytes"], ["cached", "cached_bytes"], ["adapters", "adapter_bytes"]];

function bar(parts, total) {
  const pieces = parts.filter(([, bytes]) => bytes > 0).map(([use, bytes]) => {
    const piece = element("span", use);
    piece.style.width = `${(100 * bytes) / total}%`;
    piece.title = formatBytes(bytes);
    return piece;
  });
  return element("div", "bar", ...pieces);
}

function meter(title, note, parts, total) {
  const used = parts.reduce((bytes, part) => bytes + part[1], 0);
  const size = element("span", "muted end", `${formatBytes(used)} of ${formatBytes(total)}`);
  const line = element("div", "line", element("span", "", title), element("span", "muted", note), size);
  return element("div", "meter", line, bar(parts, total));
}

function workerMeter(worker) {
  const note = `${worker.running} running · ${worker.waiting} waiting${worker.progressing ? "" : " · stalled"}`;
  const parts = USES.map(([use, key]) => [use, worker.pool[key]]);
  return meter(`${worker.device} pool`, note, parts, worker.pool.total_bytes);
}

function nodeRow(node) {
  const roles = [node.head && "scheduler", node.head && "store", node.front && "front"].filter(Boolean).join(" · ");
  const state = element("span", `pill ${node.state === "ready" ? "good" : "bad"}`, node.state);
  const about = element("div", "", element("div", "line", element("b", "", node.name), state), element("span", "muted", node.host));
  const meters = node.workers.map(workerMeter);
  if (meters.length > 0) {
    const cache = node.host_cache;
    const fetched = `${formatBytes(node.adapter_bytes_fetched)} fetched`;
    meters.push(meter("RAM cache", fetched, [["adapters", cache.used_bytes]], cache.budget_bytes));
    meters.at(-1).classList.add("thin");
  }
  return element("div", "node", about, element("div", "", element("div", "muted", roles), ...meters));
}

export function drawNodes(status) {
  byId("nodes").replaceChildren(...status.nodes.map(nodeRow));
}

function placesByFingerprint(status) {
  const places = new Map();
  const note = (held, kind, label) => {
    for (const { fingerprint } of held) places.set(fingerprint, [...(places.get(fingerprint) ?? []), { kind, label }]);
  };
  for (const node of status.nodes) {
    for (const worker of node.workers) note(worker.adapters, "pool", `${node.name} ${worker.device}`);
    note(node.host_cache.adapters, "ram", `${node.name} RAM`);
  }
  return places;
}

function adapterRow({ name, version, fingerprint, bytes, traffic, places }) {
  const tags = [...places, { kind: "store", label: "store" }].map(({ kind, label }) => element("span", `tag ${kind}`, label));
  const link = Object.assign(element("button", "link", name), { title: "Show its versions", onclick: () => showVersions(name) });
  const state = traffic === 1 ? [] : [" ", element("span", "pill", traffic > 0 ? "split" : "staged")];
  const current = element("td", "", `${version} `, element("code", "muted", fingerprint.slice(0, 7)), ...state);
  return element("tr", "", element("td", "name", link), current, element("td", "", formatBytes(bytes)), element("td", "where", ...tags));
}

let drawn = "";

export function drawAdapters(status, adapters) {
  const places = placesByFingerprint(status);
  const placed = adapters.map((adapter) => ({ ...adapter, places: places.get(adapter.fingerprint) ?? [] }));
  const shown = placed.sort((a, b) => b.places.length - a.places.length).slice(0, MAX_ROWS);
  // New rows would take the focus from a name, or lose a click on it.
  if (drawn !== JSON.stringify(shown)) byId("adapters").replaceChildren(...shown.map(adapterRow));
  drawn = JSON.stringify(shown);
  byId("adapter-count").textContent =
    adapters.length > MAX_ROWS ? `${MAX_ROWS} of ${adapters.length}, most widely held first` : `${adapters.length} registered`;
}
