// Checks a file, and reads the settings in the zip archive at its end.

const FORMAT_VERSION = 4;
const SETTINGS_FILE = "bert_blocks.json";
const USUAL_THRESHOLD = Math.fround(0.05);
// Each of the archive's records starts with a signature, and has fields at fixed offsets.
const END_RECORD = 0x06054b50;
const END_RECORD_SIZE = 22;
const LONGEST_COMMENT = 0xffff;

/**
 * @typedef {object} Tag A column of a tagger's logits.
 * @property {"B" | "I" | "E" | "S" | "O"} role Begins, inside, ends, a single word, or outside.
 * @property {number} type The number of an entity type, or -1.
 * @property {boolean} needs_open Whether it can only continue an entity of its type.
 * @property {boolean} stays_open Whether the next tag must continue its entity.
 *
 * @typedef {object} Options
 * @property {"head" | "tail" | "both" | "windows"} long_text
 * @property {number | null} [window_overlap]
 * @property {"word" | "token" | null} [tag_unit]
 * @property {"sequence" | "independent"} [decoding]
 * @property {string | null} [none_label]
 * @property {number} [max_answer_length]
 * @property {boolean | null} [allow_no_answer]
 * @property {Record<string, string> | null} [prompts]
 *
 * @typedef {{ start: number[], middle: number[], end: number[] }} Template The special tokens.
 *
 * @typedef {object} Settings
 * @property {import("./index.js").Task} task
 * @property {Options} options
 * @property {number} maxLength The most tokens in one call, special ones included.
 * @property {Template | null} template Null in format 2, which cannot read a text in parts.
 * @property {string[]} labels
 * @property {string[]} entityTypes
 * @property {Tag[] | null} tags
 * @property {number} threshold The least familiarity that is accepted.
 * @property {boolean} rejectsByClass Whether the output `familiarity` is only a stand-in for it.
 * @property {Map<string, string>} synonyms
 * @property {Map<string, string[]>} slotsOfIntents
 */

/**
 * @param {Uint8Array} content
 * @param {string} name What errors call the file.
 * @returns {Settings}
 */
export function readSettings(content, name) {
  if (decode(content.subarray(4, 8)) !== "TFL3") {
    const isPage = /^\s*</.test(decode(content.subarray(0, 64)));
    throw new Error(`${name} is ${isPage ? "a web page, " : ""}not a TFLite file.`);
  }
  const files = blaming(name, () => unzip(content));
  const json = files.get(SETTINGS_FILE);
  if (!json) {
    throw new Error(
      `${name} has been cut short, or was not written by keras_bert_blocks. ` +
        "Copy or export it again.",
    );
  }
  const record = blaming(name, () => JSON.parse(json));
  if (record.format_version > FORMAT_VERSION) {
    throw new Error(
      `${name} has format version ${record.format_version}, and this package reads up to ` +
        `${FORMAT_VERSION}. Upgrade the package bert-blocks.`,
    );
  }
  if (!record.max_bytes) {
    throw new Error(`${name} takes token ids. Export it again with inputs="text" (--inputs text).`);
  }
  return blaming(name, () => {
    // LiteRT would run altered weights without a word.
    if (crc32(content.subarray(0, record.graph_size)) !== record.graph_crc32) {
      throw new Error("the graph's checksum is wrong");
    }
    /** @type {string[]} */
    const labels = record.labels?.intents ?? record.labels ?? [];
    const hasScores = files.has("labels.txt");
    return {
      task: record.task,
      options: record.options,
      maxLength: record.max_length,
      template: record.template ?? null,
      labels: hasScores ? labels.filter((label) => label !== record.options.none_label) : [],
      entityTypes:
        record.entity_types ?? files.get("entity_types.txt")?.split("\n").slice(0, -1) ?? [],
      tags: record.tags ?? null,
      threshold: record.threshold ?? USUAL_THRESHOLD,
      rejectsByClass: record.rejects_by_class ?? false,
      synonyms: new Map(Object.entries(record.synonyms ?? {})),
      slotsOfIntents: new Map(Object.entries(record.intent_slots ?? {})),
    };
  });
}

/**
 * Turns any error of `action` into one that blames the file.
 * @template T
 * @param {string} name
 * @param {() => T} action
 */
function blaming(name, action) {
  try {
    return action();
  } catch (cause) {
    const reason = cause instanceof Error ? cause.message : cause;
    throw new Error(`${name} is damaged (${reason}). Copy or export it again.`, { cause });
  }
}

/**
 * The text of each entry, or no entries if there is no archive. Exports compress nothing.
 * @param {Uint8Array} content
 */
function unzip(content) {
  const view = new DataView(content.buffer, content.byteOffset, content.byteLength);
  const uint16 = (/** @type {number} */ at) => view.getUint16(at, true);
  const uint32 = (/** @type {number} */ at) => view.getUint32(at, true);
  /** @type {Map<string, string>} */
  const files = new Map();

  let end = content.length - END_RECORD_SIZE;
  const earliest = Math.max(end - LONGEST_COMMENT, 0);
  while (end >= earliest && uint32(end) !== END_RECORD) end -= 1;
  if (end < earliest) return files;

  let entry = uint32(end + 16);
  for (let left = uint16(end + 10); left > 0; left -= 1) {
    const nameEnd = entry + 46 + uint16(entry + 28);
    const name = decode(content.subarray(entry + 46, nameEnd));
    const header = uint32(entry + 42);
    const start = header + 30 + uint16(header + 26) + uint16(header + 28);
    const data = content.subarray(start, start + uint32(entry + 20));
    if (crc32(data) !== uint32(entry + 16)) throw new Error("its archive's checksum is wrong");
    files.set(name, decode(data));
    entry = nameEnd + uint16(entry + 30) + uint16(entry + 32);
  }
  return files;
}

/** @param {Uint8Array} bytes */
function decode(bytes) {
  return new TextDecoder().decode(bytes);
}

const CRC_OF_BYTES = Int32Array.from({ length: 256 }, (_, byte) => {
  let crc = byte;
  for (let bit = 0; bit < 8; bit += 1) crc = crc & 1 ? 0xedb88320 ^ (crc >>> 1) : crc >>> 1;
  return crc;
});

/** @param {Uint8Array} bytes */
function crc32(bytes) {
  let crc = -1;
  for (let at = 0; at < bytes.length; at += 1) {
    crc = CRC_OF_BYTES[(crc ^ bytes[at]) & 0xff] ^ (crc >>> 8);
  }
  return ~crc >>> 0;
}
