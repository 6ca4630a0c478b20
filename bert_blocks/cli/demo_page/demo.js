// Runs a file that takes text, and shows whichever outputs it has. Nothing here is read as HTML.
import { loadAndCompile, loadLiteRt, Tensor } from "@litertjs/core";

const MOST_BARS = 5;
const MOST_VALUES = 12;
const LEAST_FAMILIARITY = 0.05;

const byId = (id) => document.getElementById(id);
const encode = (text) => new TextEncoder().encode(text);
const decode = (bytes) => new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// Where to start reading so that a text's end fits in `size` bytes: at the start of a character.
function startOfTail(bytes, size) {
  let start = Math.max(0, bytes.length - size);
  while ((bytes[start] & 0xc0) === 0x80) start += 1;
  return start;
}

async function run(model, texts, readsTail) {
  const inputs = {};
  const starts = {};
  for (const { name, shape } of model.getInputDetails()) {
    const buffer = new Uint8Array(shape[0]);
    starts[name] = readsTail ? startOfTail(texts[name], buffer.length) : 0;
    buffer.set(texts[name].subarray(starts[name], starts[name] + buffer.length));
    inputs[name] = new Tensor(buffer, shape);
  }
  const tensors = await model.run(inputs);
  const outputs = Object.entries(tensors).map(([name, x]) => [name, [...x.toTypedArray()]]);
  for (const tensor of Object.values({ ...inputs, ...tensors })) tensor.delete();
  const found = Object.fromEntries(outputs);
  // A span is a start, an end and a type. Its offsets count from where the reading began.
  const skipped = starts.text_pair ?? starts.text;
  found.spans = found.spans?.map((x, at) => (x < 0 || at % 3 === 2 ? x : x + skipped));
  if (Object.values(starts).some(Boolean)) found.truncated = [1];
  return found;
}

function bars(scores, labels) {
  const best = [...scores.keys()].sort((a, b) => scores[b] - scores[a]).slice(0, MOST_BARS);
  return best.map((index) => {
    const share = `${(100 * scores[index]).toFixed(1)}%`;
    const bar = element("div", element("span", labels[index]), element("output", share));
    bar.className = "bar";
    bar.style.setProperty("--share", share);
    return bar;
  });
}

function marked(bytes, spans, types) {
  const parts = [];
  let shown = 0;
  for (let row = 0; row < spans.length && spans[row] >= 0; row += 3) {
    const [start, end, type] = spans.slice(row, row + 3);
    const mark = element("mark", decode(bytes.subarray(start, end)));
    if (types) mark.dataset.label = types[type];
    mark.style.setProperty("--hue", 45 + 137.5 * type); // The golden angle keeps hues apart.
    parts.push(decode(bytes.subarray(shown, start)), mark);
    shown = end;
  }
  return [...parts, decode(bytes.subarray(shown))];
}

function show(outputs, texts, names) {
  const { scores, familiarity, spans, truncated } = outputs;
  const values = outputs.values ?? outputs.embedding;
  const isEmpty = !Object.values(texts).some((bytes) => bytes.length);
  byId("classes").hidden = isEmpty || !scores;
  byId("spans").hidden = isEmpty || !spans;
  byId("numbers").hidden = isEmpty || !values;
  byId("unfamiliar").hidden = !(familiarity?.[0] < LEAST_FAMILIARITY);
  notify(truncated[0] ? "The text is too long, so the model read only part of it." : "");
  if (scores) byId("bars").replaceChildren(...bars(scores, names.labels));
  if (spans) {
    const bytes = texts.text_pair ?? texts.text;
    byId("marked").replaceChildren(...marked(bytes, spans, names.entity_types));
  }
  if (values) {
    const first = values.slice(0, MOST_VALUES).map((value) => value.toFixed(3));
    const rest = values.length > MOST_VALUES ? ` and ${values.length - MOST_VALUES} more` : "";
    byId("values").textContent = first.join(", ") + rest;
  }
}

function notify(message) {
  byId("notice").textContent = message;
  byId("notice").hidden = !message;
}

async function start() {
  await loadLiteRt(new URL("../wasm/", import.meta.resolve("@litertjs/core")).href);
  const names = await (await fetch("model.labels.json")).json();
  const model = await loadAndCompile("model.tflite", { accelerator: "wasm" });
  const boxes = model.getInputDetails().map(({ name }) => byId(name));
  let waiting;

  async function update() {
    const texts = Object.fromEntries(boxes.map((box) => [box.id, encode(box.value)]));
    const began = performance.now();
    const outputs = await run(model, texts, names.long_text === "tail");
    byId("status").textContent = `${(performance.now() - began).toFixed(1)} ms on this device`;
    show(outputs, texts, names);
    document.body.ariaBusy = "false";
  }

  for (const box of boxes) {
    box.hidden = box.disabled = false;
    box.addEventListener("input", () => {
      // Keys that were pressed while a slow model ran are read together.
      document.body.ariaBusy = "true";
      clearTimeout(waiting);
      waiting = setTimeout(() => update().catch(fail));
    });
  }
  await update();
  boxes[0].focus();
}

function fail(error) {
  notify(`The model could not be run: ${error.message ?? "LiteRT.js did not load."}`);
}

start().catch(fail);
