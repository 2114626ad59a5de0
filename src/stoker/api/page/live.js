// Draws the dashboard from a reply of GET /status, whose keys are written in api/health.py.

import { byId, element, formatCount, formatDuration, formatNumber, setText } from "./dom.js";

const STATES = {
  loading: "Loading the model",
  ready: "Ready",
  recovering: "Recovering",
  paused: "Paused",
  stopping: "Stopping",
  offline: "Unreachable",
  locked: "Locked",
};
const FAILURES = {
  killed: "was killed",
  crash: "crashed",
  exception: "raised an exception",
  refusal: "could not go on",
  hang: "hung",
  frozen: "was frozen",
  "out of memory": "ran out of memory",
};
const TIER_STATES = { starting: "loading", ok: "ready", "read-only": "recovering", "set aside": "offline" };
const RECOVERY_SHOWN_SECONDS = 15;
const GAP_SECONDS = 2.5; // A longer gap between the one-second samples means that the server was idle.

const show = (id, text) => setText(byId(id), text);

export function showState(state, text = STATES[state]) {
  show("state", text);
  byId("state").dataset.state = state;
  byId("live").classList.toggle("stale", state === "offline" || state === "locked");
}

// Shows the server's state. Most recoveries end between two polls, so one stays shown for a while.
function showHeader({ state, workers, last_recovery: recovery }) {
  const down = workers.filter((worker) => !worker.up).length;
  if (state !== "ready") showState(state);
  else if (down) showState("recovering", `Recovering ${down} of ${workers.length}`);
  else if (recovery?.age < RECOVERY_SHOWN_SECONDS) showState("recovered", `Recovered in ${formatDuration(recovery.seconds)}`);
  else showState(state);
}

export function showStatus(status) {
  const { plan, pooling, load, history, requests } = status;
  showHeader(status);
  const slash = status.model.lastIndexOf("/") + 1;
  show("maker", status.model.slice(0, slash));
  show("name", status.model.slice(slash));

  const latest = history.at(-1)?.age < GAP_SECONDS ? history.at(-1) : { generated: 0, prompt: 0, finished: 0 };
  for (const figures of document.querySelectorAll(".for-pooling")) figures.hidden = !pooling;
  for (const figures of document.querySelectorAll(".for-generation")) figures.hidden = Boolean(pooling);
  if (pooling) showPoolingFigures(status, latest);
  else showGenerationFigures(status, latest);

  show("running", formatNumber(load.running));
  show("waiting", formatNumber(load.waiting));
  const failed = requests.error ? `, ${formatNumber(requests.error)} failed` : "";
  show("ended", `${formatNumber((requests.stop ?? 0) + (requests.length ?? 0))} finished${failed}`);
  drawChart("queue", status, ["waiting", "running"], "Requests running and waiting");

  byId("cache").hidden = Boolean(pooling?.is_encoder);
  showFraction("usage", load.cache_usage);
  showFraction("hits", status.hit_rate);
  show("cache-size", plan ? formatCount(status.cache_tokens, "token") : "");
  showStore(status.store, status.store_hit_rate);
  show("device", plan ? `${plan.quantization ?? plan.dtype}, context ${formatNumber(plan.max_len)}` : "");
  showList("workers", status.workers.map((worker) => workerRow(worker, status)), "None yet.");
  show("restarts", formatCount(status.restarts, "restart"));
  showList("incidents", status.incidents.map(incidentRow), "No worker has failed.");
}

function showGenerationFigures(status, latest) {
  show("generated", formatNumber(latest.generated));
  show("prompt", formatNumber(latest.prompt));
  drawChart("throughput", status, ["generated"], "Generated tokens a second");
  showLatency("first-token", status.first_token);
  showLatency("between-tokens", status.between_tokens);
}

function showPoolingFigures(status, latest) {
  show("inputs", formatNumber(latest.finished));
  show("input-tokens", formatNumber(latest.prompt));
  drawChart("throughput", status, ["finished"], "Inputs a second");
  showLatency("latency", status.first_token); // An input's first output is its only one.
  showLatency("queue-time", status.queue_time);
}

function showLatency(id, percentiles) {
  show(id, percentiles ? formatDuration(percentiles.p50) : "–");
  show(`${id}-p95`, percentiles ? `p95 ${formatDuration(percentiles.p95)}` : "");
}

function showFraction(id, fraction) {
  show(id, `${formatNumber(100 * fraction)}%`);
  byId(`${id}-bar`).value = fraction;
}

function showList(id, rows, emptyText) {
  if (!rows.length) rows = [element("li", {}, element("p", {}, emptyText))];
  if (byId(id).textContent !== rows.map((each) => each.textContent).join("")) byId(id).replaceChildren(...rows);
}

function row(state, title, aside, detail) {
  const parts = [element("span", {}, title), element("span", {}, aside), element("p", {}, detail)];
  return element("li", { "data-state": state }, ...parts);
}

function showStore(store, hitRate) {
  byId("store").hidden = !store;
  if (!store) return;
  show("store-hits", `${formatNumber(100 * hitRate)}% hits${store.late ? `, ${formatCount(store.late, "late load")}` : ""}`);
  showList("tiers", store.up ? store.tiers.map(tierRow) : [], "Not available. Prompts are recomputed.");
}

function tierRow({ name, state, used, capacity, read_bytes: read, written_bytes: written, corrupt, dropped }) {
  const details = [
    used !== null && `${formatSize(used)} of ${formatSize(capacity)}`,
    `${formatSize(read)} read`,
    `${formatSize(written)} written`,
    dropped > 0 && `${formatNumber(dropped)} dropped`,
    corrupt > 0 && `${formatNumber(corrupt)} corrupt`,
  ];
  return row(TIER_STATES[state], name === "memory" ? "Host memory" : name, state, details.filter(Boolean).join(" · "));
}

function formatSize(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power > 2 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function workerRow({ pid, rank, up, seconds }, { plan, workers }) {
  const aside = up ? `up ${formatDuration(Math.max(1, Math.round(seconds)))}` : "being replaced";
  const detail = workers.length > 1 ? `Rank ${rank}, ${plan.device}` : plan.device;
  return row(up ? "ready" : "recovering", `Worker ${pid}`, aside, detail);
}

function incidentRow({ time, kind, pid, resumed, convicted: rejectedPoison, recovery_seconds: seconds }) {
  const when = new Date(time * 1000);
  const today = when.toDateString() === new Date().toDateString();
  const details = [
    seconds === null ? "Recovering" : `Back in ${formatDuration(seconds)}`,
    resumed > 0 && `${formatCount(resumed, "request")} resumed`,
    rejectedPoison && "the poison request was rejected",
  ];
  return row(
    seconds === null ? "offline" : "recovered",
    `${pid === null ? "A new worker" : `Worker ${pid}`} ${FAILURES[kind] ?? kind}`,
    today ? when.toLocaleTimeString() : when.toLocaleString(),
    details.filter(Boolean).join(" · "),
  );
}

// Draws each named series of the history as an area, which drops to zero while the server was idle.
function drawChart(id, { history, history_seconds: span }, series, title) {
  const chart = byId(id);
  const peak = Math.max(0, ...series.flatMap((name) => history.map((sample) => sample[name])));
  const unit = 10 ** Math.floor(Math.log10(Math.max(peak, 1)));
  const top = Math.max(1, Math.ceil(peak / unit)) * unit;
  setText(chart.querySelector("span"), peak ? formatNumber(top) : "");
  chart.setAttribute("aria-label", `${title}, at most ${formatNumber(peak)} lately`);

  const x = (age) => 100 * (1 - Math.min(Math.max(age, 0), span) / span);
  chart.querySelectorAll("path").forEach((path, index) => {
    const points = ["0,100"];
    let previousAge = span + GAP_SECONDS; // The age of the previous sample.
    let y = 100;
    for (const sample of history) {
      if (previousAge - sample.age > GAP_SECONDS) points.push(`${x(previousAge - 1)},100`, `${x(sample.age + 1)},100`);
      previousAge = sample.age;
      y = 100 * (1 - sample[series[index]] / top);
      points.push(`${x(previousAge)},${y}`);
    }
    points.push(previousAge < GAP_SECONDS ? `100,${y}` : `${x(previousAge - 1)},100`, "100,100");
    path.setAttribute("d", `M${points.join(" ")}`);
  });
}
