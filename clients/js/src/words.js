// Where the tokens and words of a long text lie, by the rules of Python's `text/words.py` and
// `text/graphemes.py`. For a text that fits one call, the file applies them itself.

/** @import { Range } from "./index.js" */
/** @import { Token } from "./tokens.js" */

// oxlint-disable no-misleading-character-class, no-control-regex -- These test single code points.
/** What Python takes for white space. */
export const SPACE = /[\p{White_Space}\x1c-\x1f]/u;
const KEYCAP = "\u20e3";
const ATTACHED = /(?!\u20e3)[\p{M}\p{Cf}]/u;
/** Punctuation, symbols, and the letters of Thai, Japanese and Chinese, are words by themselves. */
const STANDS_ALONE =
  /[\0-\x20\x7f\p{P}\p{S}\p{Cn}\p{Co}\p{Cs}\u20e3\u2139\u0e01-\u0e59\u3041-\u3096\u309d-\u30ff\u31f0-\u31ff\u3400-\u9fff\uf900-\ufad9\u{1aff0}-\u{1b167}\u{20000}-\u{323af}]/u;

/** Each character gets the first class that it matches, so that the rules can be patterns. */
const CLASSES = Object.entries({
  R: /\r/,
  N: /\n/,
  z: /\u200d/, // The zero-width joiner.
  j: /\u200c/, // The non-joiner, which extends a letter but prevents a conjunct.
  // Linkers, which make a conjunct of two consonants.
  k: /[\u094d\u09cd\u0acd\u0b4d\u0c4d\u0d4d\u1039\u17d2\u1a60\u1b44\u1bab\u1cf5\u1cf6\ua9c0\uaaf6\u{10a3f}\u{11133}\u{1193e}\u{11a3a}\u{11a47}\u{11a99}]/u,
  // Signs that belong to the next character.
  p: /[\u0600-\u0605\u06dd\u070f\u0890\u0891\u08e2\u0d4e\u{110bd}\u{110cd}\u{111c2}\u{111c3}\u{1193f}\u{11941}\u{11a84}-\u{11a89}\u{11d46}]/u,
  x: /[\p{M}\u0e33\u0eb3\uff9e\uff9f\u{1f3fb}-\u{1f3ff}\u{e0020}-\u{e007f}]/u, // Marks.
  r: /[\u{1f1e6}-\u{1f1ff}]/u, // Halves of flags.
  l: /[\u1100-\u115f\ua960-\ua97c]/, // Hangul's leading consonants,
  v: /[\u1160-\u11a7\ud7b0-\ud7c6]/, // vowels,
  t: /[\u11a8-\u11ff\ud7cb-\ud7fb]/, // trailing consonants
  h: /[\uac00-\ud7a3]/, // and whole syllables.
  s: /[\p{S}\p{Cn}\p{Cs}\u203c\u2049\u2139\u3030\u303d]/u, // Symbols and emoji.
  c: /\p{Lo}/u, // Letters without case.
  n: /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/u, // Controls.
});
// oxlint-enable no-misleading-character-class, no-control-regex

/** Patterns over the classes. The last character of each match is joined to the next. */
const JOINING_RULES = [
  /R(?=N)|[^nRN](?=[xkzj])|p(?=[^nRN])|z(?=s)|l(?=[lvh])|[hv](?=[vt])|t(?=t)/g,
  /k[xz]*(?=c)/g,
];

/**
 * Each token's code points, without spaces and widened to whole graphemes. A token that shows
 * nothing has an empty range.
 * @param {string[]} characters
 * @param {Token[]} tokens
 * @returns {Range[]}
 */
export function tokenRanges(characters, tokens) {
  const edges = graphemeEdges(characters);
  return tokens.map(({ start, end }) => {
    while (start < end && SPACE.test(characters[start])) start += 1;
    while (start < end && SPACE.test(characters[end - 1])) end -= 1;
    return start < end ? { start: edges.before[start], end: edges.after[end] } : { start, end };
  });
}

/**
 * Groups tokens into the units that get a tag. `token` is the index of a word's first token.
 * @param {string[]} characters
 * @param {Token[]} tokens
 * @param {boolean} byToken Whether each token is a word, unless it shares a grapheme.
 */
export function findWords(characters, tokens, byToken) {
  /** @type {(Range & { token: number })[]} */
  const words = [];
  for (const [index, { start, end }] of tokenRanges(characters, tokens).entries()) {
    if (start === end) continue;
    const word = words.at(-1);
    const continuesWord =
      word &&
      !byToken &&
      tokens[index].word === tokens[word.token].word &&
      !STANDS_ALONE.test(characters[start]) &&
      characters[end - 1] !== KEYCAP &&
      !STANDS_ALONE.test(lastBase(characters, word));
    if (word && (start < word.end || continuesWord)) word.end = Math.max(word.end, end);
    else words.push({ start, end, token: index });
  }
  return words;
}

/**
 * A range's last character, apart from marks and joiners.
 * @param {string[]} characters
 * @param {Range} range
 */
function lastBase(characters, { start, end }) {
  let last = end - 1;
  while (last > start && ATTACHED.test(characters[last])) last -= 1;
  return characters[last];
}

/**
 * For each offset, the nearest ones before and after it that are not inside a grapheme.
 * `Intl.Segmenter` has slightly other rules than the file, and takes quadratic time in Node 20.
 * @param {string[]} characters
 */
function graphemeEdges(characters) {
  const classOf = new Map(
    Array.from(new Set(characters), (character) => [
      character,
      CLASSES.find(([, members]) => members.test(character))?.[0] ?? ".",
    ]),
  );
  const classes = characters.map((character) => classOf.get(character)).join("");
  const isInside = new Uint8Array(characters.length + 1);
  for (const rule of JOINING_RULES) {
    for (const match of classes.matchAll(rule)) isInside[match.index + match[0].length] = 1;
  }
  for (const flag of classes.matchAll(/rr/g)) isInside[flag.index + 1] = 1;

  const before = new Int32Array(isInside.length);
  const after = new Int32Array(isInside.length);
  for (let at = 0; at < isInside.length; at += 1) before[at] = isInside[at] ? before[at - 1] : at;
  for (let at = isInside.length - 1; at >= 0; at -= 1)
    after[at] = isInside[at] ? after[at + 1] : at;
  return { before, after };
}
