// Entities and answers from the logits of a long text's windows, as Python decodes them. For a
// text that fits one call, the file does this itself.
import { argmax, softmax } from "./numbers.js";
import { findWords, tokenRanges } from "./words.js";

/** @import { Settings, Tag } from "./bundle.js" */
/** @import { Range } from "./index.js" */

/**
 * @typedef {Range & { type: number, score: number }} Span
 *
 * @typedef {object} Passage A text that has been read. Offsets into it count code points.
 * @property {string[]} characters
 * @property {import("./tokens.js").Token[]} tokens
 * @property {(import("./windows.js").Window & { outputs: import("./graph.js").Outputs })[]} windows
 */

const RULED_OUT = -1e9;

/**
 * @param {Passage} passage
 * @param {Settings} settings
 * @param {Tag[]} tags
 * @param {string[]} types The kinds of entity that the text may have.
 */
export function findEntities({ characters, tokens, windows }, settings, tags, types) {
  const words = findWords(characters, tokens, settings.options.tag_unit === "token");
  const isAllowed = tags.map(({ type }) => type < 0 || types.includes(settings.entityTypes[type]));
  let owner = 0;
  const logits = words.map(({ token }) => {
    while (owner + 1 < windows.length && windows[owner + 1].ownedFrom <= token) owner += 1;
    const { outputs, shift } = windows[owner];
    const row = (token + shift) * tags.length;
    return isAllowed.map((allowed, tag) => (allowed ? outputs.logits[row + tag] : RULED_OUT));
  });
  const isSequence = settings.options.decoding === "sequence";
  const path = isSequence ? bestPath(logits, tags) : logits.map(argmax);

  /** @type {(Range & { type: number, chances: number[] })[]} */
  const entities = [];
  let openType = -1;
  for (const [index, tag] of path.entries()) {
    const { role, type } = tags[tag];
    const { start, end } = words[index];
    // A tag that continues nothing begins an entity.
    const continues = "IE".includes(role) && type === openType;
    if (role !== "O") {
      if (!continues) entities.push({ start, end, type, chances: [] });
      const entity = entities[entities.length - 1];
      entity.end = end;
      entity.chances.push(softmax(logits[index])[tag]);
    }
    openType = "BI".includes(role) ? type : -1;
  }
  return entities.map(({ start, end, type, chances }) => {
    const score = chances.reduce((sum, chance) => sum + chance) / chances.length;
    return { start, end, type, score };
  });
}

/**
 * The valid sequence of tags with the highest sum of logits, by Viterbi's algorithm.
 * @param {number[][]} logits
 * @param {Tag[]} tags
 */
function bestPath(logits, tags) {
  if (!logits.length) return [];
  const predecessors = tags.map((next) =>
    [...tags.keys()].filter((index) => mayFollow(tags[index], next)),
  );
  let totals = logits[0].map((logit, tag) => (tags[tag].needs_open ? -Infinity : logit));
  /** @type {number[][]} For each word after the first, the best tag before each of its own. */
  const choices = [];
  for (const row of logits.slice(1)) {
    const chosen = predecessors.map((allowed) => allowed[argmax(allowed.map((at) => totals[at]))]);
    totals = row.map((logit, tag) => logit + totals[chosen[tag]]);
    choices.push(chosen);
  }
  const path = [argmax(totals.map((total, tag) => (tags[tag].stays_open ? -Infinity : total)))];
  for (const chosen of choices.toReversed()) path.push(chosen[path[path.length - 1]]);
  return path.toReversed();
}

/**
 * @param {Tag} previous
 * @param {Tag} next
 */
function mayFollow(previous, next) {
  if (!next.needs_open) return !previous.stays_open;
  return "BI".includes(previous.role) && previous.type === next.type;
}

/**
 * The span with the highest sum of logits in any window. It is empty if there is no answer.
 * @param {Passage} passage
 * @param {Settings} settings
 * @returns {Span}
 */
export function findAnswer({ characters, tokens, windows }, { options }) {
  const ranges = tokenRanges(characters, tokens);
  const longest = options.max_answer_length ?? Infinity;
  let best = { start: 0, end: 0, score: 1, total: -Infinity };
  let none = { ...best, total: Infinity };
  for (const { start, stop, shift, outputs } of windows) {
    const inside = ranges.slice(start, stop);
    const isVisible = inside.map((range) => range.start < range.end);
    // The window's first position stands for "no answer", and is put after the tokens' own.
    const [starts, ends] = [outputs.start_logits, outputs.end_logits].map((logits) => [
      ...logits.subarray(start + shift, stop + shift),
      logits[0],
    ]);
    const [startChances, endChances] = [starts, ends].map(softmax);
    const rate = (/** @type {number} */ first, /** @type {number} */ last) => ({
      score: startChances[first] * endChances[last],
      total: starts[first] + ends[last],
    });

    // Most windows lack the answer, so "no answer" is scored where it is least likely.
    const noneHere = rate(inside.length, inside.length);
    if (noneHere.total < none.total) none = { start: 0, end: 0, ...noneHere };
    for (let first = 0; first < inside.length; first += 1) {
      for (let last = first; last < Math.min(first + longest, inside.length); last += 1) {
        if (isVisible[first] && isVisible[last] && starts[first] + ends[last] > best.total) {
          best = { start: inside[first].start, end: inside[last].end, ...rate(first, last) };
        }
      }
    }
  }
  const { start, end, score } = options.allow_no_answer && none.total > best.total ? none : best;
  return { start, end, type: 0, score };
}
