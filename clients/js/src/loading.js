// From an address or some bytes to a model.
import { loadAndCompile } from "@litertjs/core";

import { readSettings } from "./bundle.js";
import { Graph } from "./graph.js";
import { METHODS, TextModel } from "./model.js";

/**
 * @param {import("./index.js").Source} source
 * @param {(place: string | URL) => Promise<Uint8Array>} read
 * @param {Promise<void>} runtime Settles when LiteRT.js has started.
 */
export async function open(source, read, runtime) {
  const [{ name, content, settings }] = await Promise.all([checked(source, read), runtime]);
  try {
    const compiled = await loadAndCompile(content, { accelerator: "wasm" });
    return new TextModel(new Graph(compiled), settings);
  } catch (cause) {
    throw new Error(`LiteRT.js cannot run ${name}: ${cause}`, { cause });
  }
}

/**
 * @param {import("./index.js").Source} source
 * @param {(place: string | URL) => Promise<Uint8Array>} read
 */
async function checked(source, read) {
  const isPlace = typeof source === "string" || source instanceof URL;
  if (!(isPlace || source instanceof ArrayBuffer || source instanceof Uint8Array)) {
    throw new TypeError("`load` takes a .tflite file's address, or an ArrayBuffer or Uint8Array.");
  }
  const name = isPlace ? String(source) : "The file";
  const content = isPlace ? await read(source) : new Uint8Array(source);
  const settings = readSettings(content, name);
  if (!Object.hasOwn(METHODS, settings.task)) {
    throw new Error(`${name} has the task "${settings.task}". Upgrade the package bert-blocks.`);
  }
  return { name, content, settings };
}

/** @param {string | URL} url */
export async function download(url) {
  try {
    const response = await fetch(url);
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    return new Uint8Array(await response.arrayBuffer());
  } catch (cause) {
    const reason = cause instanceof Error ? cause.message : cause;
    throw new Error(`${url} could not be fetched: ${reason}.`, { cause });
  }
}
