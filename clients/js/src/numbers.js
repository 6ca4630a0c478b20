// Arithmetic on the arrays that a graph gives.

/** @typedef {ArrayLike<number>} Numbers */

/**
 * The index of the first of the highest values.
 * @param {Numbers} values
 */
export function argmax(values) {
  let best = 0;
  for (let at = 1; at < values.length; at += 1) if (values[at] > values[best]) best = at;
  return best;
}

/** @param {Numbers} logits */
export function softmax(logits) {
  const highest = logits[argmax(logits)];
  const powers = Array.from(logits, (logit) => Math.exp(logit - highest));
  const total = powers.reduce((sum, power) => sum + power);
  return powers.map((power) => power / total);
}

/**
 * The mean of each column, after `transform`.
 * @param {Numbers[]} rows
 * @param {(value: number) => number} transform
 */
export function columnMeans(rows, transform = (value) => value) {
  return Array.from(
    rows[0],
    (_, column) => rows.reduce((sum, row) => sum + transform(row[column]), 0) / rows.length,
  );
}
