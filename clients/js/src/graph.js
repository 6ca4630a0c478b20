// Single calls to a file's graph: bytes in, and arrays out. No tensor outlives its call.
import { Tensor } from "@litertjs/core";

/** @typedef {Record<string, Float32Array | Int32Array | Uint8Array>} Outputs Flat, by name. */

const INPUTS = ["text", "text_pair"];
/** The first bytes of a request. No text starts so, because UTF-8 never has the byte 255. */
const MARKER = [0xff, 0x69, 0x64, 0x73];

/**
 * An input that has the network read `ids`, and lists the tokens of `text`.
 * @param {number[]} ids
 * @param {Uint8Array} text
 */
export function request(ids, text = new Uint8Array()) {
  const numbers = [ids.length, ...ids];
  const textStart = MARKER.length + 4 * numbers.length;
  const bytes = new Uint8Array(textStart + text.length);
  const view = new DataView(bytes.buffer, MARKER.length);
  bytes.set(MARKER);
  numbers.forEach((number, index) => view.setInt32(4 * index, number, true));
  bytes.set(text, textStart);
  return bytes;
}

export class Graph {
  #compiled;
  #isClosed = false;
  #running = 0;

  /** @param {import("@litertjs/core").CompiledModel} compiled */
  constructor(compiled) {
    const inputs = compiled.getInputDetails();
    const further = inputs.find(({ name }) => !INPUTS.includes(name));
    if (further) {
      compiled.delete();
      throw new Error(`It also takes "${further.name}", and this package gives it only text.`);
    }
    this.#compiled = compiled;
    this.inputCount = inputs.length;
    this.maxBytes = inputs[0].shape[0];
  }

  checkOpen() {
    if (this.#isClosed) throw new Error("The model has been closed. Load it again.");
  }

  /**
   * @param {Uint8Array[]} contents One for each input, of at most `maxBytes`.
   * @returns {Promise<Outputs>}
   */
  async run(contents) {
    this.checkOpen();
    /** @type {Record<string, Tensor>} */
    const inputs = {};
    /** @type {Record<string, Tensor>} */
    let outputs = {};
    this.#running += 1;
    try {
      for (const [index, content] of contents.entries()) {
        const padded = new Uint8Array(this.maxBytes);
        padded.set(content);
        inputs[INPUTS[index]] = new Tensor(padded, [padded.length]);
      }
      outputs = await this.#compiled.run(inputs);
      this.checkOpen();
      return Object.fromEntries(
        Object.entries(outputs).map(([name, tensor]) => [name, tensor.toTypedArray()]),
      );
    } finally {
      for (const tensor of [...Object.values(inputs), ...Object.values(outputs)]) tensor.delete();
      this.#running -= 1;
      if (this.#isClosed) this.close();
    }
  }

  /** If LiteRT is in the middle of a call, the memory is freed when that returns. */
  close() {
    this.#isClosed = true;
    if (this.#running === 0) this.#compiled.delete();
  }
}
