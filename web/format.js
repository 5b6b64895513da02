const MISSING = "–";
const whole = new Intl.NumberFormat("en-US");
const rough = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (number, noun) => `${whole.format(number)} ${noun}${number === 1 ? "" : "s"}`;

export const amount = (number) => compact.format(number);

export const relativeError = (error) => (error == null ? MISSING : error === 0 ? "0" : error.toExponential(1));

export const times = (ratio) => `${ratio < 999.5 ? ratio.toPrecision(ratio < 1 ? 2 : 3) : Math.round(ratio)}×`;

export function duration(us) {
  if (us == null) return MISSING;
  return us < 999.5 ? `${rough.format(us)} µs` : `${rough.format(us / 1000)} ms`;
}

export function seconds(value) {
  if (value == null) return MISSING;
  return value < 0.9995 ? duration(value * 1e6) : `${value < 999.5 ? rough.format(value) : whole.format(Math.round(value))} s`;
}

export const memory = (bytes) => (bytes == null ? MISSING : `${(bytes / 2 ** 30).toFixed(1)} GiB`);

/** In the decimal units of download pages. */
export function fileSize(bytes) {
  const power = [1e3, 1e6, 1e9, 1e12].filter((unit) => bytes >= unit).length;
  return power ? `${(bytes / 1000 ** power).toFixed(1)} ${"kMGT"[power - 1]}B` : `${bytes} B`;
}

/** Python gives causes and remedies as clauses. */
export function sentence(clause) {
  return clause ? clause[0].toUpperCase() + clause.slice(1) + (/[.!?]$/.test(clause) ? "" : ".") : "";
}
