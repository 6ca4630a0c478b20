// The package as Node imports it.
import { readFile } from "node:fs/promises";
import { createRequire } from "node:module";
import { dirname, join } from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";
import { compileFunction } from "node:vm";

import { download, open } from "./loading.js";
import { startLiteRt } from "./runtime.js";

export { RuntimeUnavailableError } from "./runtime.js";

const require = createRequire(import.meta.url);

/** @type {typeof import("./index.js").load} */
export async function load(source, { runtime } = {}) {
  const folder = runtime ?? join(dirname(require.resolve("@litertjs/core")), "..", "wasm");
  return open(source, read, startLiteRt(asUrl(folder), runScript));
}

/** @param {string | URL} place */
function asUrl(place) {
  const isPath = typeof place === "string" && !/^(https?|file):/i.test(place);
  return isPath ? pathToFileURL(place) : new URL(place);
}

/** @param {string | URL} place */
function read(place) {
  const url = asUrl(place);
  return url.protocol === "file:" ? readFile(url) : download(url);
}

/**
 * The script is CommonJS in a package of ES modules, so Node can neither import nor require it.
 * @type {import("./runtime.js").ScriptLoader}
 */
async function runScript(url) {
  const filename = fileURLToPath(url);
  const code = `${await readFile(filename, "utf8")}\nreturn ModuleFactory;`;
  return compileFunction(code, ["require", "__dirname"], { filename })(require, dirname(filename));
}
