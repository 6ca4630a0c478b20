// Reads a text or a pair of any length: in one call if that is enough, and otherwise in parts.
import { request } from "./graph.js";
import { argmax, columnMeans, softmax } from "./numbers.js";
import { findAnswer, findEntities } from "./spans.js";
import { tokenize } from "./tokens.js";
import { keepTokens, slide } from "./windows.js";

/** @import { Graph, Outputs } from "./graph.js" */
/** @import { Range } from "./index.js" */
/** @import { Passage, Span } from "./spans.js" */

/**
 * @typedef {object} Reading
 * @property {Record<string, number[]>} values The network's outputs for the whole text, by name.
 * @property {Span[]} spans In UTF-16 units of the last text. "No answer" is an empty span.
 */

const SPAN_TASKS = ["token_classification", "intent_slots", "question_answering"];
/** What a file gives beside its network's outputs, and what it adds to those where it has spans. */
const ADDED_OUTPUTS = ["spans", "span_scores", "truncated", "text_tokens"];
const TOKEN_OUTPUTS = ["logits", "start_logits", "end_logits"];
const TOO_OLD =
  "The text is too long for one call, and this file is from an earlier keras_bert_blocks, so it " +
  "cannot be read in parts. Export the model again, or shorten the text.";

export class Reader {
  #graph;
  #settings;
  #hasSpans;

  /**
   * @param {Graph} graph
   * @param {import("./bundle.js").Settings} settings
   */
  constructor(graph, settings) {
    this.#graph = graph;
    this.#settings = settings;
    this.#hasSpans = SPAN_TASKS.includes(settings.task);
  }

  /**
   * @param {string[]} texts
   * @returns {Promise<Reading>}
   */
  async read(texts) {
    const { options, template } = this.#settings;
    // Format 2 records "head" in place of "windows", which is the default for spans.
    const slides = options.long_text === (template || !this.#hasSpans ? "windows" : "head");
    const outputs = await this.#callOnce(texts);
    if (outputs && !(slides && outputs.truncated[0])) {
      const spans = this.#hasSpans ? this.#spansOfFile(texts[texts.length - 1], outputs) : [];
      return { values: this.#combine([outputs]), spans };
    }
    const passage = await this.#readInWindows(texts);
    const values = this.#combine(passage.windows.map((window) => window.outputs));
    const spans = this.#hasSpans ? this.#spansOfWindows(passage, values) : [];
    return { values, spans: inUtf16(passage.characters, spans) };
  }

  /**
   * @param {string[]} texts
   * @returns {Promise<(Range | null)[]>}
   */
  async unread(texts) {
    const outputs = await this.#callOnce(texts);
    if (outputs && !outputs.truncated[0]) return texts.map(() => null);
    const { characters, tokens, kept } = await this.#tokenize(texts);
    return tokens.map((all, index) => {
      const isKept = new Set(kept[index]);
      const first = all.findIndex((token) => !isKept.has(token));
      if (first < 0) return null;
      const next = all.slice(first).find((token) => isKept.has(token));
      const range = { start: all[first].start, end: next?.start ?? characters[index].length };
      return inUtf16(characters[index], [range])[0];
    });
  }

  /**
   * The file's outputs for the texts themselves, or null if one overflows its input.
   * @param {string[]} texts
   */
  async #callOnce(texts) {
    // The encoder writes U+FFFD for a lone surrogate. Each is one UTF-16 unit, so offsets hold.
    const contents = texts.map((text) => new TextEncoder().encode(text));
    const fits = contents.every((content) => content.length < this.#graph.maxBytes);
    return fits ? this.#graph.run(contents) : null;
  }

  /** @param {string[]} texts */
  async #tokenize(texts) {
    const { template, options, maxLength } = this.#settings;
    if (!template) throw new RangeError(TOO_OLD);
    const characters = texts.map((text) => Array.from(text));
    const enough = options.long_text === "head" && texts.length === 1 ? maxLength + 1 : Infinity;
    const tokens = [];
    for (const each of characters) tokens.push(await tokenize(this.#graph, each, enough));
    return { template, characters, tokens, kept: keepTokens(tokens, this.#settings, template) };
  }

  /**
   * @param {string[]} texts
   * @returns {Promise<Passage>}
   */
  async #readInWindows(texts) {
    const { template, characters, kept } = await this.#tokenize(texts);
    const last = texts.length - 1;
    const windows = [];
    for (const window of slide(kept, this.#settings, template)) {
      const parts = [...kept.slice(0, last), kept[last].slice(window.start, window.stop)];
      const requests = parts.map((tokens) => request(tokens.map((token) => token.id)));
      windows.push({ ...window, outputs: await this.#graph.run(requests) });
    }
    return { characters: characters[last], tokens: kept[last], windows };
  }

  /**
   * Averages the windows' outputs. Probabilities are averaged as the logits that they came from.
   * @param {Outputs[]} windows
   */
  #combine(windows) {
    const skipped = this.#hasSpans ? [...ADDED_OUTPUTS, ...TOKEN_OUTPUTS] : ADDED_OUTPUTS;
    const names = Object.keys(windows[0]).filter((name) => !skipped.includes(name));
    return Object.fromEntries(
      names.map((name) => {
        const rows = windows.map((outputs) => outputs[name]);
        if (name !== "scores" || rows.length === 1) return [name, columnMeans(rows)];
        const isMultiLabel = this.#settings.task === "multi_label";
        return [name, isMultiLabel ? meanOfSigmoids(rows) : meanOfSoftmaxes(rows)];
      }),
    );
  }

  /**
   * @param {string} text
   * @param {Outputs} outputs
   */
  #spansOfFile(text, { spans, span_scores: scores }) {
    if (this.#settings.task === "question_answering" && spans[0] < 0) {
      return [{ start: 0, end: 0, type: 0, score: scores[0] }];
    }
    const bytes = new TextEncoder().encode(text);
    const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
    const units = (/** @type {number} */ end) => decoder.decode(bytes.subarray(0, end)).length;
    const found = [];
    for (let row = 0; row < scores.length && spans[3 * row] >= 0; row += 1) {
      const [start, end, type] = spans.subarray(3 * row, 3 * row + 3);
      found.push({ start: units(start), end: units(end), type, score: scores[row] });
    }
    return found;
  }

  /**
   * @param {Passage} passage
   * @param {Reading["values"]} values
   */
  #spansOfWindows(passage, { scores }) {
    const { task, tags, labels, entityTypes, slotsOfIntents } = this.#settings;
    if (task === "question_answering") return [findAnswer(passage, this.#settings)];
    if (!tags) throw new RangeError(TOO_OLD);
    const slots = scores && slotsOfIntents.get(labels[argmax(scores)]);
    return findEntities(passage, this.#settings, tags, slots ?? entityTypes);
  }
}

/** @param {ArrayLike<number>[]} rows */
function meanOfSoftmaxes(rows) {
  return softmax(columnMeans(rows, (chance) => Math.log(Math.max(chance, 2 ** -126))));
}

/** @param {ArrayLike<number>[]} rows */
function meanOfSigmoids(rows) {
  const logits = columnMeans(rows, (rounded) => {
    const chance = Math.min(Math.max(rounded, 1e-30), 1 - 2 ** -24); // Float32 may give 0 or 1.
    return Math.log(chance / (1 - chance));
  });
  return logits.map((logit) => 1 / (1 + Math.exp(-logit)));
}

/**
 * Turns ranges of code points into ranges of UTF-16 units.
 * @template {Range} T
 * @param {string[]} characters
 * @param {T[]} ranges
 */
function inUtf16(characters, ranges) {
  const offsets = new Int32Array(characters.length + 1);
  characters.forEach((character, at) => (offsets[at + 1] = offsets[at] + character.length));
  return ranges.map((range) => ({
    ...range,
    start: offsets[range.start],
    end: offsets[range.end],
  }));
}
