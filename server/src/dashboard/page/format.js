// Numbers, sizes and times, for people.

const NOTHING = "–";
const grouped = new Intl.NumberFormat("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const timeOfDay = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });
const date = new Intl.DateTimeFormat("en", { month: "short", day: "numeric" });

export const count = (value) => grouped.format(value);

export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const rate = (value) => (value ? compact.format(value) : NOTHING);

export const share = (fraction) => `${Math.floor(100 * fraction)}%`;

/** JSON has no NaN or infinity, so those arrive as null. */
export function number(value) {
  if (value === null) return "not finite";
  const size = Math.abs(value);
  if (size < 1e12 && (Number.isInteger(value) || size >= 1e4)) return count(Math.round(value));
  return size >= 1e-3 && size < 1e4 ? value.toPrecision(4) : value.toExponential(3);
}

/** With as many digits as tell it from a neighbour `step` away. */
export function tick(value, step) {
  if (Math.abs(value) < step / 1e6) return "0";
  const size = Math.abs(value);
  const digits = Math.min(15, Math.max(1, Math.floor(Math.log10(size) + 1e-9) - Math.floor(Math.log10(step) + 1e-9) + 1));
  if (size >= 1e4 && size < 1e15 && digits <= 3) return compact.format(value);
  return size < 1e-3 || size >= 1e7 ? value.toExponential(digits - 1) : String(Number(value.toPrecision(digits)));
}

export function bytes(value) {
  if (!value) return NOTHING;
  const power = Math.min(4, Math.floor(Math.log10(value) / 3));
  return `${Number((value / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function duration(seconds) {
  if (seconds == null) return NOTHING;
  if (seconds < 1) return `${Math.max(1, Math.round(1000 * seconds))} ms`;
  const whole = Math.round(seconds);
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const first = units.findIndex(([length]) => whole >= length);
  const [[large, name], [small, lesser] = []] = units.slice(first);
  const [many, rest] = [Math.floor(whole / large), Math.floor((whole % large) / small)];
  return `${count(many)} ${name}${rest && many < 10 ? ` ${rest} ${lesser}` : ""}`;
}

export const clock = (seconds) => timeOfDay.format(1000 * seconds);

/** With its date, unless that is today's. */
export function moment(seconds, now) {
  const [day, today] = [seconds, now].map((moment) => date.format(1000 * moment));
  return day === today ? clock(seconds) : `${day}, ${clock(seconds).slice(0, 5)}`;
}

export const shortId = (id) => id.slice(0, 12);

export const jobName = (job) => job.name || `job ${shortId(job.id)}`;
