/** The likeliest label of a text. Act on it only if it is `accepted`. */
export interface Classification {
  label: string;
  /** The probability of `label`. */
  score: number;
  /** The probability of every label. */
  scores: Record<string, number>;
  /** The share of texts in scope that look less like the training data, if the model learnt it. */
  familiarity: number | null;
  /** False where the model turns the text away, as none of its labels. */
  accepted: boolean;
}

/** The labels that apply, likeliest first, and the probability of every label. */
export interface MultiLabelClassification {
  labels: string[];
  scores: Record<string, number>;
}

/** Offsets in UTF-16 units, as `String.prototype.slice` takes them. */
export interface Range {
  start: number;
  end: number;
}

export interface Entity extends Range {
  text: string;
  label: string;
  /** The mean probability of its words' tags. */
  score: number;
  /** The canonical value if `text` is a known synonym, and otherwise `text`. */
  value: string;
}

/** An intent, and the entities in its slots. */
export interface Parse extends Classification {
  entities: Entity[];
}

/** `text` is empty if the context holds no answer. */
export interface Answer extends Range {
  text: string;
  score: number;
}

export interface PairOption {
  /** The second text, for a file that takes pairs. */
  pair?: string | null;
}

export type Task =
  | "classification"
  | "multi_label"
  | "intent_slots"
  | "token_classification"
  | "question_answering"
  | "embedding"
  | "regression"
  | "custom";

/** A loaded file. A method that does not suit its task rejects, and names the one that does. */
export interface Model {
  readonly task: Task;
  /** The classes or intents that have a score. */
  readonly labels: readonly string[];
  /** The kinds of entity or slot. */
  readonly entityTypes: readonly string[];
  readonly takesPairs: boolean;

  /**
   * For a `multi_label` file, call it as `classify<MultiLabelClassification>(text)`. The labels
   * that apply are then those above `threshold`, which is 0.5 by default.
   */
  classify<Result extends Classification | MultiLabelClassification = Classification>(
    text: string,
    options?: PairOption & { threshold?: number | null },
  ): Promise<Result>;
  parse(text: string): Promise<Parse>;
  tag(text: string): Promise<Entity[]>;
  answer(question: string, context: string): Promise<Answer>;
  /** `promptName` picks one of the model's prompts to put before the text. */
  embed(text: string, options?: { promptName?: string | null }): Promise<Float32Array>;
  /** The flat outputs of a regressor (`values`) or of a model of your own, by name. */
  predict(text: string, options?: PairOption): Promise<Record<string, number[]>>;
  /**
   * The part of the text, and of any `pair`, that the model skips for its length, or null. Where a
   * file from version 0.1 skips a part, it cannot say which, and this rejects with a `RangeError`.
   */
  unread(text: string, options?: PairOption): Promise<(Range | null)[]>;
  /** Frees the model's memory. Unfinished and later calls reject. */
  close(): void;
}

export interface LoadOptions {
  /**
   * The address of a copy of the folder `@litertjs/core/wasm`. By default a browser fetches it from
   * the jsDelivr CDN, and Node reads the installed one. Only the first load that succeeds uses it.
   */
  runtime?: string | URL;
}

/** An address, in Node also a path, or the content of a file. */
export type Source = string | URL | ArrayBuffer | Uint8Array;

/** Opens a `.tflite` file that was exported with `inputs="text"`. */
export function load(source: Source, options?: LoadOptions): Promise<Model>;

/** What `load` rejects with if LiteRT.js cannot be fetched or started. It may be tried again. */
export class RuntimeUnavailableError extends Error {}
