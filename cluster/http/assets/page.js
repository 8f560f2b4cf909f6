import { drawAdapters, drawNodes } from "./cluster.js";
import { byId, getJson } from "./common.js";
import { offerModels } from "./playground.js";
import { drawRates } from "./rates.js";
import { drawTraffic } from "./traffic.js";

const POLL_MS = 1000;
const ADAPTERS_MS = 3000;

let adapters = [];
let adaptersRead = -Infinity;

function showHealth(text, good) {
  byId("health").textContent = text;
  byId("health").className = `pill ${good ? "good" : "bad"}`;
}

async function refresh() {
  const [status, traffic] = await Promise.all([getJson("v1/status"), getJson("v1/traffic")]);
  if (performance.now() - adaptersRead > ADAPTERS_MS) {
    // While the head is away the list can't be had, and the nodes are still worth drawing.
    adapters = (await getJson("v1/adapters?limit=10000").catch(() => ({ adapters }))).adapters;
    adaptersRead = performance.now();
  }
  byId("sign-in").hidden = true;
  document.querySelector("main").hidden = false;
  byId("model").textContent = status.model;
  showHealth(status.healthy ? "serving" : "no worker makes progress", status.healthy);
  drawRates(status);
  drawTraffic(traffic);
  drawNodes(status);
  drawAdapters(status, adapters);
  offerModels(status.model, adapters.filter((adapter) => adapter.traffic > 0).map((adapter) => adapter.name));
}

function askForKey() {
  showHealth("needs a key", false);
  document.querySelector("main").hidden = true;
  byId("sign-in").hidden = false;
  byId("sign-in-note").textContent = sessionStorage.getItem("key") ? "That key is not valid." : "It stays in this tab.";
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } catch (error) {
    if (error.status === 401) return askForKey();
    showHealth(error.status ? error.message : "no connection", false);
  }
  setTimeout(poll, POLL_MS);
}

document.addEventListener("adapters-changed", () => (adaptersRead = -Infinity));

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("sign-in").hidden = true;
  poll();
});

poll();
