import { byId, element, request } from "./common.js";

// A browser opens six connections to a server, and the page needs one to stay live.
const MAX_CHOSEN = 5;
const FIRST_CHOSEN = 4;
const MAX_OFFERED = 16;

let models = [];
let chosen = [];
let running = null;

export function offerModels(base, adapters) {
  const names = [base, ...adapters];
  if (JSON.stringify(names) === JSON.stringify(models)) return;
  chosen = models.length === 0 ? names.slice(0, FIRST_CHOSEN) : chosen.filter((name) => names.includes(name));
  models = names;
  drawChoices();
}

function toggle(name) {
  chosen = chosen.includes(name) ? chosen.filter((other) => other !== name) : [...chosen, name].slice(-MAX_CHOSEN);
  drawChoices();
}

function drawChoices() {
  const filter = byId("model-filter").value.toLowerCase();
  const offered = models.filter((name) => name.toLowerCase().includes(filter)).slice(0, MAX_OFFERED);
  const buttons = [...new Set([...offered, ...chosen])].map((name) => {
    const button = element("button", `choice voice-${chosen.indexOf(name)}`, name);
    button.setAttribute("aria-pressed", chosen.includes(name));
    button.addEventListener("click", () => toggle(name));
    return button;
  });
  byId("choices").replaceChildren(...buttons);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const blocks = (unread + piece.value).split("\n\n");
    unread = blocks.pop();
    for (const block of blocks) if (block.startsWith("data: {")) yield JSON.parse(block.slice("data: ".length));
  }
}

function ask(model, signal) {
  const prompt = byId("prompt").value;
  const chat = byId("form").value === "chat";
  const body = {
    model,
    ...(chat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    max_tokens: byId("max-tokens").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
  return request(chat ? "v1/chat/completions" : "v1/completions", { method: "POST", body: JSON.stringify(body), signal });
}

async function answer(model, voice, signal) {
  const text = element("p", "text");
  const note = element("span", "muted", "waiting");
  const title = element("h3", "", model === models[0] ? "base model" : model);
  const card = byId("answers").appendChild(element("article", `answer running voice-${voice}`, title, text, note));
  const began = performance.now();
  let first;
  try {
    for await (const event of events(await ask(model, signal))) {
      if (event.error) throw new Error(event.error.message);
      first ??= performance.now();
      for (const choice of event.choices) text.append(choice.text ?? choice.delta.content ?? "");
      const tokens = event.usage.completion_tokens;
      const rate = tokens > 1 ? ` · ${Math.round((1000 * (tokens - 1)) / Math.max(1, performance.now() - first))} / s` : "";
      note.textContent = `${tokens} tokens · first in ${Math.round(first - began)} ms${rate}`;
    }
  } catch (error) {
    note.textContent = signal.aborted ? "stopped" : error.message;
    note.classList.toggle("failed", !signal.aborted);
  }
  card.classList.remove("running");
}

byId("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  running = new AbortController();
  byId("run").textContent = "Stop";
  byId("answers").replaceChildren();
  await Promise.all(chosen.map((model, voice) => answer(model, voice, running.signal)));
  byId("run").textContent = "Run";
  running = null;
});

byId("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("ask").requestSubmit();
});
byId("model-filter").addEventListener("input", drawChoices);
