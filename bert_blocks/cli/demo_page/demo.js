// Loads the model with the JavaScript client, and runs it on each change of the text.
import * as view from "./view.js";

/** After this long without LiteRT.js, the page says what to do, though it goes on waiting. */
const PATIENCE_MS = 15_000;
const BLANK = /^[\p{White_Space}\p{Cc}\p{Cf}]*$/u;

/** What the page shows of each task's result. */
const RUN = {
  classification: async (model, text, pair) => ({ best: await model.classify(text, { pair }) }),
  multi_label: async (model, text, pair) => ({ applying: await model.classify(text, { pair }) }),
  async intent_slots(model, text) {
    const best = await model.parse(text);
    return { best, spans: best.entities };
  },
  token_classification: async (model, text) => ({ spans: await model.tag(text) }),
  async question_answering(model, question, context) {
    const answer = await model.answer(question, context);
    return { spans: answer.text ? [answer] : [] };
  },
  embedding: async (model, text) => ({ values: { embedding: [...(await model.embed(text))] } }),
  regression: async (model, text, pair) => ({ values: await model.predict(text, { pair }) }),
  custom: async (model, text, pair) => ({ values: await model.predict(text, { pair }) }),
};

/** The model, or null once the page has said why there is none. */
async function open() {
  // Each part is loaded by itself, since a failed import does not say which file it lacked.
  const litert = await import("@litertjs/core").catch(() => null);
  if (!litert) return view.showFailure("no-runtime");
  const client = await import("./client/web.js").catch(() => null);
  if (!client) return view.showFailure("incomplete", "A script in client/ could not be loaded.");
  try {
    const runtime = new URL("../wasm/", import.meta.resolve("@litertjs/core"));
    return await client.load("model.tflite", { runtime });
  } catch (error) {
    if (error instanceof client.RuntimeUnavailableError) return view.showFailure("no-runtime");
    return view.showFailure("incomplete", error.message);
  }
}

/** What the model skipped of each text, or null if it cut one but is too old to say where. */
async function unreadParts(model, text, pair) {
  try {
    return await model.unread(text, { pair });
  } catch (error) {
    if (error instanceof RangeError) return null;
    throw error;
  }
}

async function update(model, boxes) {
  const texts = boxes.map((box) => box.value);
  const [text, pair] = texts;
  try {
    if (texts.some((each) => BLANK.test(each))) {
      view.showNothing();
    } else {
      const began = performance.now();
      const result = await RUN[model.task](model, text, pair);
      const milliseconds = performance.now() - began;
      view.showResult(result, texts, await unreadParts(model, text, pair), milliseconds);
    }
  } catch (error) {
    view.showNothing(error.message);
  }
  document.body.ariaBusy = "false";
}

async function start() {
  const impatience = setTimeout(view.showWaiting, PATIENCE_MS);
  const model = await open();
  clearTimeout(impatience);
  if (!model) return;
  const boxes = view.showModel(model);
  let waiting;
  for (const box of boxes) {
    box.addEventListener("input", () => {
      // Keys that were pressed while a slow model ran are read together.
      document.body.ariaBusy = "true";
      clearTimeout(waiting);
      waiting = setTimeout(() => update(model, boxes));
    });
  }
  await update(model, boxes);
  boxes[0].focus();
}

await start();
