// Numbers and lists, as the terminal writes them.

const NUMBER_FORMATS = [0, 1, 2, 3].map(
  (digits) => new Intl.NumberFormat("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits }),
);

/** Three or four digits. A figure too small for three decimals keeps two digits. */
function figure(value) {
  if (value == null) return "";
  const size = Math.abs(value);
  if (size && size < 0.01) return value.toLocaleString("en-US", { maximumSignificantDigits: 2 });
  return NUMBER_FORMATS[[10, 100, 1000].filter((limit) => size < limit).length].format(value);
}

const whole = (value) => NUMBER_FORMATS[0].format(value);
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const counted = (count, noun, plural = `${noun}s`) => `${whole(count)} ${count === 1 ? noun : plural}`;
const listed = (words) => new Intl.ListFormat("en-GB").format(words);
const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const sentences = (...texts) => texts.filter(Boolean).join(" ");
const sum = (values) => values.reduce((total, value) => total + value, 0);

/** The least and the greatest. Spreading a long list into Math.max would overflow the stack. */
function extent(values) {
  return values.reduce(([least, most], one) => [Math.min(least, one), Math.max(most, one)], [Infinity, -Infinity]);
}
