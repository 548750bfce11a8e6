// The cards about jobs, workers and variables.

import { sparkline } from "./charts.js";
import { badge, card, hint, html } from "./dom.js";
import * as format from "./format.js";

export const RATES_KEPT = 60;
/** How long a worker that is gone stays in the table. */
const MOURNING_SECONDS = 600;

export const isActive = (job) => job.status === "running" || job.status === "queued";

const progress = (job) => html("progress", { class: job.status, value: job.progress, "aria-label": "progress" });

/** Each column is a heading, a class, and what a row shows in it. */
function table(columns, rows) {
  const headings = columns.map(([heading, style]) => html("th", { class: style }, heading));
  const cells = (row) => columns.map(([heading, style, show]) => html("td", { class: style, "data-label": heading }, show(row)));
  const body = html("tbody", {}, rows.map((row) => html("tr", {}, cells(row))));
  return html("div", { class: "scroll" }, html("table", {}, html("thead", {}, html("tr", {}, headings)), body));
}

const more = (total, shown) => total > shown.length && hint(`${format.count(total - shown.length)} more are not shown.`);

function timeLeft({ pace }) {
  const seconds = pace?.seconds_left;
  return seconds == null ? "–" : `${pace.may_stop ? "≤ " : ""}${format.duration(Math.max(1, seconds))}`;
}

export function summary(job) {
  const { pace } = job;
  const fact = (label, value, note) =>
    html("div", {}, html("dt", {}, label), html("dd", {}, value, note && html("small", {}, note)));
  const [phase, epoch] = pace?.pass ?? [];
  const facts = [
    fact("Progress", format.share(job.progress)),
    isActive(job) && fact("Time left", timeLeft(job)),
    pace?.pass && fact("Epoch", format.count(epoch + 1), ` of ${format.count(pace.epochs)}`),
    pace?.pass && isActive(job) && fact("Phase", phase),
    fact("Steps", format.count(job.step)),
    pace && fact("Rows a second", format.rate(isActive(job) ? pace.rows_per_second : pace.rows / pace.seconds)),
    pace && fact("Time worked", format.duration(pace.seconds || null)),
    pace && fact("Recoveries", format.count(pace.recoveries)),
  ];
  return html(
    "section",
    { id: "job", class: "card" },
    html(
      "div",
      { class: "title" },
      html("h1", {}, format.jobName(job)),
      badge(job.status),
      html("span", {}, html("code", { title: job.id }, format.shortId(job.id))),
    ),
    progress(job),
    html("dl", {}, facts),
    job.error && html("p", { class: "error" }, job.error),
  );
}

export function jobList({ jobs, job_counts, chosen }) {
  const item = (job) =>
    html(
      "a",
      { href: `#job=${encodeURIComponent(job.id)}`, "aria-current": job.id === chosen ? "true" : null },
      html("b", {}, format.jobName(job)),
      badge(job.status),
      progress(job),
      html("code", {}, format.shortId(job.id)),
      html("span", {}, job.pace?.seconds_left == null ? format.share(job.progress) : `${timeLeft(job)} left`),
    );
  const total = Object.values(job_counts).reduce((sum, count) => sum + count, 0);
  return card("jobs", "Jobs", format.count(total), html("nav", { class: "scroll" }, jobs.map(item)), more(total, jobs));
}

export const noJob = () =>
  html(
    "section",
    { id: "job", class: "card notice" },
    html("h1", {}, "No job yet"),
    hint("Its progress and curves will appear here."),
    html("pre", {}, "croton submit job.toml --cluster cluster.json"),
  );

export function workers({ workers: all, now }, rates) {
  const members = all.filter((worker) => worker.left === null);
  const names = new Set(members.map((worker) => worker.name));
  const missed = all.filter((worker) => !names.has(worker.name) && now - worker.left < MOURNING_SECONDS);
  const rows = [...members, ...new Map(missed.map((worker) => [worker.name, worker])).values()];
  rows.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  const living = (show) => (worker) => (worker.left === null ? show(worker) : "–");
  const columns = [
    ["Worker", "name", (worker) => worker.name],
    ["Status", "status", (worker) => badge(worker.status)],
    ["Device", "device", (worker) => worker.device],
    ["Placement", "placement", (worker) => worker.placement ?? "–"],
    ["Memory", "number", living((worker) => format.bytes(worker.memory_bytes))],
    ["Variables", "number", living((worker) => format.bytes(worker.variable_bytes))],
    ["Rows a second", "number", living((worker) => [sparkline(rates.get(worker.name) ?? [], RATES_KEPT), html("span", { class: "rate" }, format.rate(worker.rows_per_second))])],
  ];
  const none = hint("There is none. Start one with ", html("code", {}, "croton worker --cluster cluster.json"), ".");
  return card("workers", "Workers", format.count(members.length), rows.length > 0 && table(columns, rows), members.length === 0 && none);
}

export function variables({ variables: shown, variable_count, variable_bytes, optimizer_bytes }) {
  const columns = [
    ["Name", "name", (variable) => variable.name],
    ["Type", "type", (variable) => variable.holds],
    ["Size", "number", (variable) => format.bytes(variable.bytes)],
  ];
  const note = format.bytes(variable_bytes) + (optimizer_bytes ? `, and ${format.bytes(optimizer_bytes)} for the optimizer` : "");
  return variable_count > 0 && card("variables", "Variables", note, table(columns, shown), more(variable_count, shown));
}

export function shared({ shared: shown, shared_count }) {
  const columns = [
    ["Name", "name", (variable) => variable.name],
    ["Holds", "type", (variable) => variable.holds],
    ["Value", "number", (variable) => (variable.value === null ? "–" : format.number(variable.value))],
    ["Version", "number", (variable) => format.count(variable.version)],
  ];
  return shared_count > 0 && card("shared", "Shared variables", format.count(shared_count), table(columns, shown), more(shared_count, shown));
}
