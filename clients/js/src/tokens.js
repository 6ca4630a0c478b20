// Has the file tokenize a text of any length, part by part, as Python's `FileTokenizer` does.
import { request } from "./graph.js";

/**
 * A token as one call lists it, and then with its word's number in the whole text. Offsets count
 * code points.
 * @typedef {{ id: number, start: number, end: number, beginsWord: boolean }} Listed
 * @typedef {Listed & { word: number }} Token
 */

/** The most tokens that one call lists. */
const LISTED_TOKENS = 256;
/** A longer part would mostly be tokenized in vain, beyond `LISTED_TOKENS`. */
const MOST_BYTES_TO_LIST = 2048;

/**
 * The parts overlap, because the tokens next to a cut may differ from the whole text's.
 * @param {import("./graph.js").Graph} graph
 * @param {string[]} characters The text's code points.
 * @param {number} enough With this many tokens, the rest of the text may be left out.
 * @returns {Promise<Token[]>}
 */
export async function tokenize(graph, characters, enough) {
  const size = Math.min(graph.maxBytes - request([]).length - 1, MOST_BYTES_TO_LIST);
  const buffer = new Uint8Array(size);
  /** @type {Listed[]} No later part can change these, so they are not searched for the overlap. */
  const settled = [];
  /** @type {Listed[]} */
  let recent = [];
  let begin = 0;
  while (settled.length < enough) {
    const candidate = characters.slice(begin, begin + size).join("");
    const { read, written } = new TextEncoder().encodeInto(candidate, buffer);
    const end = begin + Array.from(candidate.slice(0, read)).length;
    const found = await listTokens(graph, buffer.subarray(0, written), begin);
    recent = splice(recent, found, begin);

    const isFull = found.length === LISTED_TOKENS;
    if (!isFull && end === characters.length) {
      settled.push(...recent);
      break;
    }
    begin = nextBegin(found, begin, isFull ? found[LISTED_TOKENS - 1].end : end);
    const count = countUntil(recent, (token) => token.end >= begin);
    settled.push(...recent.splice(0, count));
  }
  let word = -1;
  return settled.map((token) => ({ ...token, word: (word += Number(token.beginsWord)) }));
}

/**
 * @param {import("./graph.js").Graph} graph
 * @param {Uint8Array} part
 * @param {number} begin Where the part begins in its text.
 * @returns {Promise<Listed[]>}
 */
async function listTokens(graph, part, begin) {
  const inputs = [request([], part), request([])].slice(0, graph.inputCount);
  const table = (await graph.run(inputs)).text_tokens;
  const [ids, starts, ends, words] = [0, 1, 2, 3].map((row) =>
    table.subarray(row * LISTED_TOKENS, (row + 1) * LISTED_TOKENS),
  );
  return Array.from(ids, (id, at) => ({
    id,
    start: begin + starts[at],
    end: begin + ends[at],
    beginsWord: words[at] !== words[at - 1],
  })).filter((token) => token.id >= 0);
}

/**
 * Three quarters of the way from `begin` to `reach`, moved back to the start of its word. In a word
 * that fills the part, as a Chinese paragraph may, it is moved back only to the start of its token.
 * @param {Listed[]} tokens
 * @param {number} begin
 * @param {number} reach
 */
function nextBegin(tokens, begin, reach) {
  const target = begin + Math.max(Math.floor(((reach - begin) * 3) / 4), 1);
  const count = countUntil(tokens, (token) => token.start > target);
  const before = tokens.slice(0, count);
  const last = before.at(-1);
  const wordGoesOn = count < tokens.length && !tokens[count].beginsWord;
  if (!last || (last.end <= target && !wordGoesOn)) return target;
  const wordStart = before.findLast((token) => token.beginsWord)?.start ?? begin;
  return [wordStart, last.start].find((place) => place > begin) ?? target;
}

/**
 * Joins the tokens of two overlapping parts, of which the later begins at `begin`.
 * @param {Listed[]} earlier
 * @param {Listed[]} later
 * @param {number} begin
 */
function splice(earlier, later, begin) {
  const [earlierRows, laterRows] = [earlier, later].map(
    (tokens) => new Map(tokens.map(({ id, start, end }, row) => [`${id} ${start} ${end}`, row])),
  );
  const shared = [...laterRows].flatMap(([key, laterRow]) => {
    const earlierRow = earlierRows.get(key);
    return earlierRow === undefined ? [] : [{ earlierRow, laterRow }];
  });
  if (shared.length) {
    const middle = shared[Math.floor(shared.length / 2)]; // The farthest from both cuts.
    return [...earlier.slice(0, middle.earlierRow + 1), ...later.slice(middle.laterRow + 1)];
  }
  const kept = earlier.filter((token) => token.start < begin);
  const last = kept.pop();
  if (!last) return later;
  // One token runs through the overlap, such as a very long unknown word.
  const inside = later.filter((token) => token.start < last.end);
  const end = Math.max(last.end, ...inside.map((token) => token.end));
  return [...kept, { ...last, end }, ...later.slice(inside.length)];
}

/**
 * @param {Listed[]} tokens
 * @param {(token: Listed) => boolean} stops
 */
function countUntil(tokens, stops) {
  const index = tokens.findIndex(stops);
  return index < 0 ? tokens.length : index;
}
