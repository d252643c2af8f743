// Amounts and times, as the command line words them.

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 3 });
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const money = (amount) => amount.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 4 });

export function bytes(size) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(size || 1) / 10), units.length - 1);
  return `${Number((size / 1024 ** power).toFixed(1))} ${units[power]}`;
}

export const RESOURCES = [
  { key: "cpus", name: "CPU", show: number },
  { key: "memory", name: "Memory", show: bytes },
  { key: "gpus", name: "GPU", show: number },
];

export function room({ cpus, memory, gpus }) {
  const parts = [cpus && `${number(cpus)} CPU`, memory && bytes(memory), gpus && `${number(gpus)} GPU`];
  return parts.filter(Boolean).join(", ");
}

export function age(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]].find(
    ([size]) => seconds >= 2 * size || size === 1,
  );
  return `${Math.floor(seconds / size)} ${unit}`;
}

export function moment(date) {
  const today = date.toDateString() === new Date().toDateString();
  return today ? date.toLocaleTimeString() : date.toLocaleString();
}
