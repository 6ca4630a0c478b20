// Draws a model and its results. Nothing here is read as HTML.

const MOST_BARS = 5;
const MOST_VALUES = 12;
const MOST_NAMES = 100;
/** The least typical quarter of the texts in scope have a lower familiarity than this. */
const USUAL_FAMILIARITY = 0.25;
/** Under this probability, a label or a span is shown as doubtful. */
const SURE = 0.75;

/** For each task, what it does, and what to type in each box. */
const ABOUT = {
  intent_slots: ["Type a request. The model picks its intent, and marks its slots.", "A request"],
  classification: ["Type a text, and the model picks one of these labels.", "A text"],
  multi_label: ["Type a text, and the model picks any of these labels that apply.", "A text"],
  token_classification: ["Type a text, and the model marks these things in it.", "A text"],
  question_answering: [
    "Type a question and a passage. The model marks the answer in the passage.",
    "A question",
    "A passage that holds the answer",
  ],
  embedding: ["Type a text, and the model turns it into a vector.", "A text"],
  regression: ["Type a text, and the model gives it a number.", "A text"],
  custom: ["Type a text to see the model's outputs.", "A text"],
};

const byId = (id) => document.getElementById(id);
const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
let entityTypes = [];

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

/** Gives each kind of entity a colour. The golden angle keeps the hues apart. */
function hued(node, label) {
  node.classList.add("hued");
  node.style.setProperty("--hue", 45 + 137.5 * Math.max(entityTypes.indexOf(label), 0));
  return node;
}

function notify(message) {
  byId("notice").textContent = message;
  byId("notice").hidden = !message;
}

export function showWaiting() {
  byId("no-runtime").hidden = false;
}

export function showFailure(id, cause = "") {
  byId("no-runtime").hidden = true;
  byId(id).hidden = false;
  byId("cause").textContent = cause;
  byId("status").textContent = "";
  return null;
}

/** Says what the model knows, and returns the boxes to type in. */
export function showModel(model) {
  ({ entityTypes } = model);
  const [purpose, first, second = "A second text, to compare with it"] = ABOUT[model.task];
  const isAssistant = model.task === "intent_slots";
  byId("no-runtime").hidden = true;
  byId("purpose").textContent = purpose;
  listNames("labels", isAssistant ? "Intents" : "Labels", model.labels, (item) => item);
  listNames("kinds", isAssistant ? "Kinds of slot" : "Kinds of entity", entityTypes, hued);
  byId("text").placeholder = first;
  byId("text_pair").placeholder = second;
  const boxes = [byId("text"), byId("text_pair")].slice(0, model.takesPairs ? 2 : 1);
  for (const box of boxes) box.hidden = false;
  return boxes;
}

function listNames(id, heading, names, decorate) {
  const items = names.slice(0, MOST_NAMES).map((name) => decorate(element("li", name), name));
  if (names.length > MOST_NAMES) items.push(element("li", `and ${names.length - MOST_NAMES} more`));
  byId(id).querySelector("h2").textContent = heading;
  byId(id)
    .querySelector("ul")
    .replaceChildren(...items);
  byId(id).hidden = !names.length;
}

export function showNothing(message = "") {
  for (const id of ["classes", "spans", "numbers"]) byId(id).hidden = true;
  byId("about").hidden = false;
  byId("status").textContent = "";
  notify(message);
}

/** `unread` is null if the text was cut at an unknown place. */
export function showResult({ best, applying, spans, values }, texts, unread, milliseconds) {
  const isCut = unread?.some(Boolean);
  const isTurnedAway = best?.accepted === false;
  if (!unread) notify("The text is too long, so it was cut. The model read only a part of it.");
  else if (isCut) notify("The text is too long. The model did not read what is struck out below.");
  else notify("");
  byId("classes").hidden = !(best || applying);
  byId("spans").hidden = !(spans || isCut);
  byId("numbers").hidden = !values;
  byId("about").hidden = !isTurnedAway;
  byId("status").textContent = `${milliseconds.toFixed(1)} ms on this device`;
  if (best) showScores(best.scores, isTurnedAway ? [] : [best.label], doubtAbout(best));
  if (applying) {
    const none = ["None of these.", "No label is more likely than not."];
    showScores(applying.scores, applying.labels, applying.labels.length ? null : none);
  }
  if (spans || isCut) showTexts(texts, spans, unread ?? [], isTurnedAway);
  if (values) byId("values").replaceChildren(...Object.entries(values).map(listOfValues));
}

/** A verdict and its reason, or null for an answer that can be trusted. */
function doubtAbout({ accepted, familiarity, score }) {
  if (!accepted) return ["None of these.", "It is unlike what the model has learnt."];
  if (familiarity !== null && familiarity < USUAL_FAMILIARITY) {
    return ["Unsure.", `This is unusual for the model (familiarity ${familiarity.toFixed(2)}).`];
  }
  return score < SURE ? ["Unsure.", "Another answer is likely too."] : null;
}

function showScores(scores, chosen, doubt) {
  byId("doubt").hidden = !doubt;
  if (doubt) byId("doubt").replaceChildren(element("b", doubt[0]), ` ${doubt[1]}`);
  const ranked = Object.entries(scores).toSorted((first, second) => second[1] - first[1]);
  const bars = ranked.slice(0, Math.max(MOST_BARS, chosen.length)).map(([label, score]) => {
    const bar = element("div", element("span", label), element("output", percent(score, 1)));
    bar.className = chosen.includes(label) ? "bar chosen" : "bar";
    bar.style.setProperty("--share", percent(score, 1));
    return bar;
  });
  byId("bars").replaceChildren(...bars);
}

/** The spans lie in the last text. The first of a pair is shown only if some of it is unread. */
function showTexts(texts, spans, unread, isTurnedAway) {
  const heading = spans?.length ? "Found in the text" : "Nothing found in the text";
  byId("spans").querySelector("h2").textContent = spans ? heading : "What the model read";
  byId("marked_first").hidden = !(texts.length === 2 && unread[0]);
  if (!byId("marked_first").hidden) {
    byId("marked_first").replaceChildren(...struck(texts[0], 0, texts[0].length, unread[0]));
  }
  const part = (start, end) => struck(texts.at(-1), start, end, unread.at(-1));
  const marked = document.createDocumentFragment();
  let shown = 0;
  for (const span of spans ?? []) {
    marked.append(...part(shown, span.start), mark(span, part(span.start, span.end), isTurnedAway));
    shown = span.end;
  }
  marked.append(...part(shown, texts.at(-1).length));
  byId("marked").replaceChildren(marked);
}

/** The text from `start` to `end`, with whatever lies in `unread` struck out. */
function struck(text, start, end, unread) {
  const [from, to] = unread ? [Math.max(start, unread.start), Math.min(end, unread.end)] : [0, 0];
  if (from >= to) return [text.slice(start, end)];
  return [text.slice(start, from), element("s", text.slice(from, to)), text.slice(to, end)];
}

/** An answer has neither `label` nor `value`. */
function mark({ text, label = "", score, value = text }, content, isTurnedAway) {
  const node = hued(element("mark", ...content), label);
  const isUnsure = score < SURE;
  const note = [label, value === text ? "" : `= ${value}`, isUnsure ? `${percent(score)}?` : ""];
  node.dataset.label = label;
  node.dataset.note = note.filter(Boolean).join(" ");
  node.classList.toggle("doubtful", isUnsure || isTurnedAway);
  if (/\p{L}/u.test(text)) node.dir = "auto";
  return node;
}

function listOfValues([name, values]) {
  const first = values.slice(0, MOST_VALUES).map((value) => value.toFixed(3));
  const rest = values.length > MOST_VALUES ? ` and ${values.length - MOST_VALUES} more` : "";
  return element("div", element("b", name), ` ${first.join(", ")}${rest}`);
}
