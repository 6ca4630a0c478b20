// The package as a page or a Worker imports it.
import { download, open } from "./loading.js";
import { startLiteRt, whileSet } from "./runtime.js";

export { RuntimeUnavailableError } from "./runtime.js";

const PUBLISHED_RUNTIME = "https://cdn.jsdelivr.net/npm/@litertjs/core@2.5.3/wasm/";

/** @type {typeof import("./index.js").load} */
export async function load(source, { runtime = PUBLISHED_RUNTIME } = {}) {
  const isPage = typeof document !== "undefined";
  const folder = new URL(runtime, isPage ? document.baseURI : location.href);
  return open(source, download, startLiteRt(folder, isPage ? undefined : importScript));
}

/** @type {Map<string, import("./runtime.js").Factory>} A module runs only on its first import. */
const factories = new Map();

/**
 * A module Worker has no `importScripts`, and `eval` would break strict security policies. So the
 * script is imported as a module, and hands over its factory as it would to an AMD loader.
 * @type {import("./runtime.js").ScriptLoader}
 */
async function importScript(url) {
  const define = (/** @type {never[]} */ _, /** @type {() => never} */ getFactory) =>
    factories.set(url, getFactory());
  await whileSet(
    globalThis,
    { define: Object.assign(define, { amd: true }) },
    () => import(/* webpackIgnore: true */ /* @vite-ignore */ url),
  );
  const factory = factories.get(url);
  if (!factory) throw new Error(`${url} is not LiteRT's script`);
  return factory;
}
