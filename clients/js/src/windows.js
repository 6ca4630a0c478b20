// Which tokens of a long text the network reads, and in which calls. The rules are Python's.

/** @import { Settings, Template } from "./bundle.js" */
/** @import { Token } from "./tokens.js" */

/**
 * @typedef {object} Window The tokens from `start` to `stop` of the last text.
 * @property {number} start
 * @property {number} stop
 * @property {number} ownedFrom Windows overlap. From this token on, this one gives most context.
 * @property {number} shift Added to a token's index, this gives its position in the window.
 */

/**
 * Keeps what `long_text` names of one text or a pair. With windows, only a pair's first is cut.
 * @param {Token[][]} texts
 * @param {Settings} settings
 * @param {Template} template
 */
export function keepTokens(texts, settings, template) {
  const budget = roomForText(settings, template, texts.length);
  const half = Math.floor(budget / 2);
  const [first, second = 0] = texts.map((tokens) => tokens.length);
  const keep = settings.options.long_text;
  if (keep === "windows") {
    if (texts.length === 1) return texts;
    return [texts[0].slice(0, Math.max(half, budget - second)), texts[1]];
  }
  // The longer text of a pair is cut first.
  const shorter = Math.min(first, second, half);
  const lengths = first <= second ? [shorter, budget - shorter] : [budget - shorter, shorter];
  return texts.map((tokens, index) => {
    const length = Math.min(lengths[index], tokens.length);
    const head = { head: length, tail: 0, both: Math.floor(length / 4) }[keep];
    return tokens.slice(0, head).concat(tokens.slice(tokens.length - length + head));
  });
}

/**
 * Covers the last text. Of a pair, the first is repeated in every window.
 * @param {Token[][]} texts
 * @param {Settings} settings
 * @param {Template} template
 * @returns {Window[]}
 */
export function slide(texts, settings, template) {
  const isPair = texts.length === 2;
  const lead = isPair ? texts[0].length : 0;
  const { length } = texts[texts.length - 1];
  const room = roomForText(settings, template, texts.length) - lead;
  const usual = Math.min(128, Math.floor(settings.maxLength / 3));
  const overlap = Math.min(settings.options.window_overlap ?? usual, Math.floor(room / 2));
  const step = Math.max(room - overlap, 1);
  const before = template.start.length + (isPair ? lead + template.middle.length : 0);
  const count = Math.ceil(Math.max(length - overlap, 1) / step);
  return Array.from({ length: count }, (_, number) => {
    const start = number * step;
    const ownedFrom = number === 0 ? 0 : start + Math.floor(overlap / 2);
    return { start, stop: Math.min(start + room, length), ownedFrom, shift: before - start };
  });
}

/**
 * @param {Settings} settings
 * @param {Template} template
 * @param {number} textCount
 */
function roomForText({ maxLength }, { start, middle, end }, textCount) {
  return maxLength - start.length - end.length - (textCount === 2 ? middle.length : 0);
}
