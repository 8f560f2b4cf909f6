import { byId, element } from "./common.js";

const MAX_ROWS = 12;

const formatSeconds = (seconds) => (seconds < 1 ? `${Math.round(1000 * seconds)} ms` : `${seconds.toFixed(1)} s`);
const percentiles = (times) => (times ? `${formatSeconds(times.p50)} / ${formatSeconds(times.p99)}` : "–");
const count = (number, className = "") => element("td", number > 0 ? className : "muted", number.toLocaleString());

function trafficRow(name, tally) {
  return element(
    "tr",
    "",
    element("td", "name", name),
    count(tally.requests),
    count(tally.generated_tokens),
    element("td", "", tally.tokens_per_step?.toFixed(1) ?? "–"),
    count(tally.refused, "bad"),
    count(tally.failed, "bad"),
    count(tally.abandoned),
    element("td", "", percentiles(tally.first_token_seconds)),
    element("td", "", percentiles(tally.seconds)),
  );
}

export function drawTraffic(traffic) {
  const rows = (tallies) => tallies.slice(0, MAX_ROWS).map((tally) => trafficRow(tally.name || "(no key)", tally));
  const heading = (text) => element("tr", "", Object.assign(element("th", "", text), { colSpan: 9 }));
  byId("traffic-all").replaceChildren(trafficRow("All", traffic.all));
  byId("traffic-tenants").replaceChildren(heading("By tenant"), ...rows(traffic.tenants));
  byId("traffic-adapters").replaceChildren(heading("By adapter"), ...rows(traffic.adapters));
  byId("traffic-window").textContent = `Through this front, in the last ${Math.ceil(traffic.window_seconds / 60)} min`;
}
