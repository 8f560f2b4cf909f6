import { byId, element, sum } from "./common.js";

const HISTORY = 40;
const SVG = "http://www.w3.org/2000/svg";

const TILES = [
  { label: "Generated tokens / s", counter: "generated_tokens" },
  { label: "Prompt tokens / s", counter: "prompt_tokens" },
  { label: "Answers / s", counter: "completed" },
  { label: "Running", gauge: "running" },
  { label: "Waiting", gauge: "waiting" },
].map((tile) => ({ ...tile, values: Array(HISTORY).fill(0) }));

let previous = { time: -Infinity, workers: new Map() };

function sparkline(values) {
  const top = Math.max(1, ...values);
  const line = values.map((value, i) => `${i},${29 - (27 * value) / top}`).join(" ");
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", `0 0 ${HISTORY - 1} 30`);
  svg.setAttribute("preserveAspectRatio", "none");
  for (const [shape, points] of [["polygon", `0,30 ${line} ${HISTORY - 1},30`], ["polyline", line]]) {
    svg.appendChild(document.createElementNS(SVG, shape)).setAttribute("points", points);
  }
  return svg;
}

export function drawRates(status) {
  const time = performance.now() / 1000;
  const workers = status.nodes.flatMap((node) => node.workers.map((worker, i) => [`${i} ${node.name}`, worker]));
  // Worker by worker, so that one that joins or restarts makes no spike.
  const growth = (counter) =>
    sum(workers, ([id, worker]) => Math.max(0, worker[counter] - (previous.workers.get(id) ?? worker)[counter]));

  const tiles = TILES.map(({ label, counter, gauge, values }) => {
    const value = gauge ? sum(workers, ([, worker]) => worker[gauge]) : growth(counter) / (time - previous.time);
    values.shift();
    values.push(value);
    const figure = value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
    return element("div", "card tile", element("span", "muted", label), element("b", "", figure), sparkline(values));
  });
  byId("rates").replaceChildren(...tiles);
  previous = { time, workers: new Map(workers) };
}
