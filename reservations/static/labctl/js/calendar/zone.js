// Wall clocks of one time zone, by the browser's Intl. An instant is milliseconds since 1970, a day is "2027-03-01".

export const MINUTE = 60_000;
export const HOUR = 60 * MINUTE;
export const DAY = 24 * HOUR;

/** @param {number} wall A wall clock's reading, counted as if it were UTC. */
const dayText = (wall) => new Date(wall).toISOString().slice(0, 10);

/** @param {string} day @param {number} count */
export const addDays = (day, count) => dayText(Date.parse(day) + count * DAY);

/** The same date in another month, or that month's last day. @param {string} day @param {number} count */
export function addMonths(day, count) {
  const date = new Date(day);
  const [year, month] = [date.getUTCFullYear(), date.getUTCMonth() + count];
  return dayText(Math.min(Date.UTC(year, month, date.getUTCDate()), Date.UTC(year, month + 1, 0)));
}

const WEEKDAYS = ["Sun", "Mon", "Tue", "Wed", "Thu", "Fri", "Sat"];
const MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];

/** The words for a day, spelt as the server spells them. @param {string} day */
export function dayWords(day) {
  const date = new Date(day);
  return {
    weekday: WEEKDAYS[date.getUTCDay()],
    date: date.getUTCDate(),
    month: MONTHS[date.getUTCMonth()],
    year: date.getUTCFullYear(),
    weekend: date.getUTCDay() % 6 === 0,
  };
}

/** Such as "45 min", "4 h 30 min" or "2 d 3 h". @param {number} length */
export function durationText(length) {
  const minutes = Math.max(1, Math.round(length / MINUTE));
  const hours = Math.round(minutes / 60);
  const parts =
    minutes < 48 * 60
      ? [`${Math.floor(minutes / 60)} h`, `${minutes % 60} min`]
      : [`${Math.floor(hours / 24)} d`, `${hours % 24} h`];
  return parts.filter((part) => !part.startsWith("0 ")).join(" ");
}

export class Zone {
  /** @param {string} name @throws {RangeError} If the browser does not know it. */
  constructor(name) {
    this.name = name;
    const [timeZone, numeric] = [name, /** @type {const} */ ("numeric")];
    const fields = { year: numeric, month: numeric, day: numeric, hour: numeric, minute: numeric };
    this.reader = new Intl.DateTimeFormat("en-US", { timeZone, hourCycle: "h23", ...fields });
    /** @type {Map<number, number>} */
    this.offsets = new Map();
    /** @type {Map<number, string>} */
    this.abbreviations = new Map();
  }

  /** How far the clocks are ahead of UTC. @param {number} instant */
  offset(instant) {
    // Intl is slow, and clocks change only on a quarter of an hour.
    const quarter = Math.floor(instant / (15 * MINUTE)) * 15 * MINUTE;
    let offset = this.offsets.get(quarter);
    if (offset === undefined) {
      const at = Object.fromEntries(this.reader.formatToParts(quarter).map((part) => [part.type, +part.value]));
      offset = Date.UTC(at.year, at.month - 1, at.day, at.hour, at.minute) - quarter;
      this.offsets.set(quarter, offset);
    }
    return offset;
  }

  /** @param {number} instant */
  day(instant) {
    return dayText(instant + this.offset(instant));
  }

  /** Such as "09:30". @param {number} instant */
  clock(instant) {
    return new Date(instant + this.offset(instant)).toISOString().slice(11, 16);
  }

  /** The first instant of a day, which is not midnight where a change skips midnight. @param {string} day */
  startOf(day) {
    const wall = Date.parse(day);
    const readings = [wall - DAY, wall + DAY].map((near) => wall - this.offset(near));
    return readings.sort((a, b) => a - b).find((instant) => this.day(instant) >= day) ?? wall;
  }

  /** Such as "CET". @param {number} instant */
  abbreviation(instant) {
    const offset = this.offset(instant);
    let name = this.abbreviations.get(offset);
    if (!name) {
      name = "";
      // Each locale knows the abbreviations of its own part of the world, and gives an offset for the rest.
      for (const locale of ["en-US", "en-GB", "en-AU", "en-IN"]) {
        const namer = new Intl.DateTimeFormat(locale, { timeZone: this.name, timeZoneName: "short" });
        name = (namer.formatToParts(instant).at(-1)?.value ?? "").replace(/GMT(?=[+-])/, "UTC");
        if (!/[+-]/.test(name)) break;
      }
      this.abbreviations.set(offset, name);
    }
    return name;
  }

  /** Such as "Mon 1 Mar 09:00", with the year unless it is this one. @param {number} instant */
  dated(instant) {
    const [{ weekday, date, month, year }, today] = [instant, Date.now()].map((at) => dayWords(this.day(at)));
    return `${weekday} ${date} ${month}${year === today.year ? "" : ` ${year}`} ${this.clock(instant)}`;
  }

  /** Such as "Mon 1 Mar 09:00 – 13:00 CET". @param {number} start @param {number} end */
  span(start, end) {
    const [first, last] = [this.abbreviation(start), this.abbreviation(end)];
    const until = this.day(start) === this.day(end) ? this.clock(end) : this.dated(end);
    return `${this.dated(start)}${first === last ? "" : ` ${first}`} – ${until} ${last}`;
  }
}
