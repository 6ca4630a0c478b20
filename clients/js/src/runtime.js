// Starts LiteRT.js, which by itself starts only in a page.
import { Environment, getGlobalLiteRtPromise, loadLiteRt } from "@litertjs/core";

/** @typedef {(settings: object) => Promise<object>} Factory Makes the WebAssembly module. */
/** @typedef {(url: string) => Promise<Factory>} ScriptLoader Runs the script beside a `.wasm`. */

export class RuntimeUnavailableError extends Error {
  name = "RuntimeUnavailableError";
}

/**
 * Starts LiteRT.js, unless the app or an earlier call has done so.
 * @param {URL} folder
 * @param {ScriptLoader} [loadScript] Not given in a page, where LiteRT.js adds a script element.
 */
export async function startLiteRt(folder, loadScript) {
  try {
    await (getGlobalLiteRtPromise() ?? start(folder.href, loadScript));
  } catch (cause) {
    // A script element that fails gives an event, which says nothing of why.
    const reason = cause instanceof Error ? `: ${cause.message}` : "";
    throw new RuntimeUnavailableError(
      `LiteRT.js could not be loaded from ${folder.href}${reason}. Set the option \`runtime\` to ` +
        "a copy of the folder node_modules/@litertjs/core/wasm.",
      { cause },
    );
  }
}

/**
 * @param {string} folder
 * @param {ScriptLoader} [loadScript]
 */
function start(folder, loadScript) {
  const hooks = loadScript ? hooksWithoutPage(loadScript) : { Module: { printErr } };
  // LiteRT.js would wake the GPU, or warn that there is none, though these files run on the CPU.
  const { create } = Environment;
  const withoutGpu = { create: () => create({ webGpuDevice: null }) };
  return whileSet(globalThis, hooks, () =>
    whileSet(Environment, withoutGpu, () => loadLiteRt(folder)),
  );
}

/**
 * The globals that LiteRT.js uses: it passes the script that suits this engine to `importScripts`,
 * and then calls `self.ModuleFactory`.
 * @param {ScriptLoader} loadScript
 */
function hooksWithoutPage(loadScript) {
  let script = "";
  const locateFile = (/** @type {string} */ name) => new URL(name, script).href;
  return {
    self: globalThis,
    importScripts: (/** @type {string} */ url) => (script = url),
    ModuleFactory: async () => (await loadScript(script))({ locateFile, printErr }),
    Module: undefined,
  };
}

/**
 * LiteRT logs each step of its start as an error. Only what is worse than a warning is shown.
 * @param {string} line
 */
function printErr(line) {
  if (!/^(VERBOSE|INFO|WARNING):/.test(line)) console.error(line);
}

/**
 * Gives `target` these properties until `action` has settled, and then its own again.
 * @template T
 * @param {object} target
 * @param {Record<string, unknown>} properties
 * @param {() => Promise<T>} action
 */
export async function whileSet(target, properties, action) {
  const before = Object.keys(properties).map((name) => ({
    name,
    own: Object.getOwnPropertyDescriptor(target, name),
  }));
  for (const [name, value] of Object.entries(properties)) {
    Reflect.defineProperty(target, name, { value, writable: true, configurable: true });
  }
  try {
    return await action();
  } finally {
    for (const { name, own } of before) {
      if (own) Reflect.defineProperty(target, name, own);
      else Reflect.deleteProperty(target, name);
    }
  }
}
