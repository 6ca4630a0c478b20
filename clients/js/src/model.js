// The methods of a loaded file: they check their arguments, and name what the reader found.
import { argmax } from "./numbers.js";
import { Reader } from "./reader.js";
import { SPACE } from "./words.js";

/** @import * as api from "./index.js" */
/** @import { Reading } from "./reader.js" */

/** @type {Record<api.Task, string[]>} */
export const METHODS = {
  classification: ["classify"],
  multi_label: ["classify"],
  intent_slots: ["parse", "classify", "tag"],
  token_classification: ["tag"],
  question_answering: ["answer"],
  embedding: ["embed"],
  regression: ["predict"],
  custom: ["predict"],
};
const LONGEST_TEXT = 2_000_000;

/** @implements {api.Model} */
export class TextModel {
  #graph;
  #settings;
  #reader;

  /**
   * @param {import("./graph.js").Graph} graph
   * @param {import("./bundle.js").Settings} settings
   */
  constructor(graph, settings) {
    this.#graph = graph;
    this.#settings = settings;
    this.#reader = new Reader(graph, settings);
    this.task = settings.task;
    this.labels = Object.freeze(settings.labels);
    this.entityTypes = Object.freeze(settings.entityTypes);
    this.takesPairs = graph.inputCount === 2;
  }

  /**
   * @template {api.Classification | api.MultiLabelClassification} Result
   * @param {string} text
   * @param {api.PairOption & { threshold?: number | null }} [options]
   */
  async classify(text, { pair, threshold = null } = {}) {
    const isMultiLabel = this.task === "multi_label";
    if (threshold !== null && !(isMultiLabel && threshold >= 0 && threshold <= 1)) {
      throw new RangeError("`threshold` is for multi_label files, and must be from 0 to 1.");
    }
    const { values } = await this.#read("classify", text, pair);
    const result = isMultiLabel ? this.#applying(values, threshold ?? 0.5) : this.#best(values);
    return /** @type {Result} */ (result);
  }

  /** @param {string} text */
  async parse(text) {
    const { values, spans } = await this.#read("parse", text);
    return { ...this.#best(values), entities: this.#entities(text, spans) };
  }

  /** @param {string} text */
  async tag(text) {
    return this.#entities(text, (await this.#read("tag", text)).spans);
  }

  /**
   * @param {string} question
   * @param {string} context
   */
  async answer(question, context) {
    const [{ start, end, score }] = (await this.#read("answer", question, context)).spans;
    return { text: context.slice(start, end), start, end, score };
  }

  /**
   * @param {string} text
   * @param {{ promptName?: string | null }} [options]
   */
  async embed(text, { promptName = null } = {}) {
    const prompts = this.#settings.options.prompts ?? {};
    if (promptName !== null && !Object.hasOwn(prompts, promptName)) {
      const names = JSON.stringify(Object.keys(prompts));
      throw new RangeError(`\`promptName\` must be one of ${names}. Received: ${promptName}`);
    }
    const prompt = promptName === null ? "" : prompts[promptName];
    const { values } = await this.#read("embed", prompt + checkedText(text));
    return Float32Array.from(values.embedding);
  }

  /**
   * @param {string} text
   * @param {api.PairOption} [options]
   */
  async predict(text, { pair } = {}) {
    return (await this.#read("predict", text, pair)).values;
  }

  /**
   * @param {string} text
   * @param {api.PairOption} [options]
   */
  async unread(text, { pair } = {}) {
    return this.#reader.unread(this.#checkedTexts(text, pair));
  }

  close() {
    this.#graph.close();
  }

  /**
   * @param {string} method
   * @param {string} text
   * @param {string | null} [pair]
   */
  #read(method, text, pair) {
    const methods = METHODS[this.task];
    if (!methods.includes(method)) {
      throw new TypeError(`This file's task is ${this.task}. Call ${methods[0]}, not ${method}.`);
    }
    return this.#reader.read(this.#checkedTexts(text, pair));
  }

  /**
   * @param {string} text
   * @param {string | null} [pair]
   */
  #checkedTexts(text, pair = null) {
    this.#graph.checkOpen();
    if (this.takesPairs !== (pair !== null)) {
      const second = this.task === "question_answering" ? "a context" : "the option `pair`";
      throw new TypeError(
        this.takesPairs
          ? `This file takes two texts. Pass ${second} too.`
          : "This file takes single texts. For pairs, export it again with pairs as samples.",
      );
    }
    return (pair === null ? [text] : [text, pair]).map(checkedText);
  }

  /** @param {number[]} scores */
  #named(scores) {
    return Object.fromEntries(this.labels.map((label, index) => [label, scores[index]]));
  }

  /**
   * @param {Reading["values"]} values
   * @returns {api.Classification}
   */
  #best(values) {
    const best = argmax(values.scores);
    const familiarity = values.familiarity?.[0] ?? null;
    return {
      label: this.labels[best],
      score: values.scores[best],
      scores: this.#named(values.scores),
      familiarity: this.#settings.rejectsByClass ? null : familiarity,
      accepted: familiarity === null || Math.fround(familiarity) >= this.#settings.threshold,
    };
  }

  /**
   * @param {Reading["values"]} values
   * @param {number} threshold
   * @returns {api.MultiLabelClassification}
   */
  #applying({ scores }, threshold) {
    const labels = [...scores.keys()]
      .filter((index) => scores[index] > threshold)
      .toSorted((first, second) => scores[second] - scores[first])
      .map((index) => this.labels[index]);
    return { labels, scores: this.#named(scores) };
  }

  /**
   * @param {string} whole
   * @param {Reading["spans"]} spans
   * @returns {api.Entity[]}
   */
  #entities(whole, spans) {
    return spans.map(({ start, end, type, score }) => {
      const text = whole.slice(start, end);
      const key = text.toLowerCase().split(SPACE).filter(Boolean).join(" ");
      const value = this.#settings.synonyms.get(key) ?? text;
      return { text, label: this.entityTypes[type], start, end, score, value };
    });
  }
}

/** @param {unknown} text */
function checkedText(text) {
  if (Array.isArray(text)) throw new TypeError("Pass one text at a time, not an array.");
  if (typeof text !== "string") {
    throw new TypeError(`A text must be a string. Received: ${text === null ? text : typeof text}`);
  }
  if (text.length > LONGEST_TEXT) {
    throw new RangeError(
      `The text's length is ${text.length}, and the limit is ${LONGEST_TEXT}. Split it up.`,
    );
  }
  return text;
}
