// Makes the calls of a cases.json, wherever it is imported.
import { load } from "bert-blocks";

/** Returns `{ result }` or `{ error }` for each case. `folder` ends with a slash. */
export async function runCases(cases, folder, loadOptions) {
  const models = new Map();
  const results = [];
  for (const { file, method, texts, options } of cases) {
    try {
      if (!models.has(file)) models.set(file, await load(folder + file, loadOptions));
      const model = models.get(file);
      if (options.closed) {
        model.close();
        model.close();
        models.delete(file);
      }
      const [text, pair] = texts;
      const result = await model[method](text, method === "answer" ? pair : { ...options, pair });
      results.push({ result: result instanceof Float32Array ? [...result] : result });
    } catch (error) {
      results.push({ error: error.message });
    }
  }
  return results;
}
