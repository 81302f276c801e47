// Writes numbers with their units.

export const UNKNOWN = "–";

/** @param {number[]} values */
export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** @param {number} value */
export const count = (value) => (Math.round(value) || 0).toLocaleString("en");

/** @param {number} value @param {string} noun */
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** Shortens a count of millions, which would not fit a phone. @param {number} value */
export function shortCount(value) {
  const options = { notation: "compact", maximumSignificantDigits: 3 };
  return Math.abs(value) < 1e6 ? count(value) : value.toLocaleString("en", options);
}

/** @param {number} part @param {number} whole */
export const percent = (part, whole = 1) =>
  whole ? `${+((100 * part) / whole).toFixed(1)}%` : UNKNOWN;

/** @param {number} amount */
export function dollars(amount) {
  const usd = Math.abs(amount) < 0.00005 ? 0 : amount;
  const digits = usd !== 0 && Math.abs(usd) < 0.1 ? 4 : 2;
  return usd.toLocaleString("en", {
    style: "currency",
    currency: "USD",
    minimumFractionDigits: digits,
  });
}

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  const length = Math.abs(seconds);
  if (length < 1) return `${count(1000 * seconds)} ms`;
  if (length < 120) return `${seconds.toFixed(1)} s`;
  if (length < 7200) return `${count(seconds / 60)} min`;
  return `${(seconds / 3600).toFixed(1)} h`;
}

/** Adds the date unless it is today's. @param {number} seconds Since 1970. */
export function clockTime(seconds) {
  const time = new Date(1000 * seconds);
  const isToday = time.toDateString() === new Date().toDateString();
  return isToday ? time.toLocaleTimeString() : time.toLocaleString();
}

/** @param {number | null} value @param {(value: number) => string} format */
export const ifKnown = (value, format) => (value === null ? UNKNOWN : format(value));
