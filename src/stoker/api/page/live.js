// The view of the server, drawn from one /status.

import { byId, duration, element, number, setText, some } from "./dom.js";

const STATES = {
  loading: "Loading the model",
  ready: "Ready",
  recovering: "Recovering",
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
const GAP_SECONDS = 2.5; // Samples come each second, and not at all from an idle server.

const show = (id, text) => setText(byId(id), text);

export function showState(state, text = STATES[state]) {
  show("state", text);
  byId("state").dataset.state = state;
  byId("live").classList.toggle("stale", state === "offline" || state === "locked");
}

// Most recoveries are over between two polls, so the header names one for a while afterwards.
function showHeader({ state, workers, last_recovery: recovery }) {
  const down = workers.filter((worker) => !worker.up).length;
  if (state !== "ready") showState(state);
  else if (down) showState("recovering", `Recovering ${down} of ${workers.length}`);
  else if (recovery?.age < RECOVERY_SHOWN_SECONDS) showState("recovered", `Recovered in ${duration(recovery.seconds)}`);
  else showState(state);
}

export function showStatus(status) {
  const { plan, load, history, requests } = status;
  showHeader(status);
  const slash = status.model.lastIndexOf("/") + 1;
  show("maker", status.model.slice(0, slash));
  show("name", status.model.slice(slash));

  const latest = history.at(-1)?.age < GAP_SECONDS ? history.at(-1) : { generated: 0, prompt: 0 };
  show("generated", number(latest.generated));
  show("prompt", number(latest.prompt));
  drawChart("throughput", status, ["generated"], "Generated tokens a second");

  showLatency("first-token", status.first_token);
  showLatency("between-tokens", status.between_tokens);

  show("running", number(load.running));
  show("waiting", number(load.waiting));
  const failed = requests.error ? `, ${number(requests.error)} failed` : "";
  show("ended", `${number((requests.stop ?? 0) + (requests.length ?? 0))} finished${failed}`);
  drawChart("queue", status, ["waiting", "running"], "Requests running and waiting");

  showShare("usage", load.cache_usage);
  showShare("hits", status.hit_rate);
  show("cache-size", plan ? some(status.cache_tokens, "token") : "");
  showStore(status.store, status.store_hit_rate);
  show("device", plan ? `${plan.quantization ?? plan.dtype}, context ${number(plan.max_len)}` : "");
  showList("workers", status.workers.map((worker) => workerRow(worker, status)), "None yet.");
  show("restarts", some(status.restarts, "restart"));
  showList("incidents", status.incidents.map(incidentRow), "No worker has failed.");
}

function showLatency(id, figures) {
  show(id, figures ? duration(figures.p50) : "–");
  show(`${id}-p95`, figures ? `p95 ${duration(figures.p95)}` : "");
}

function showShare(id, share) {
  show(id, `${number(100 * share)}%`);
  byId(`${id}-bar`).value = share;
}

function showList(id, rows, otherwise) {
  if (!rows.length) rows = [element("li", {}, element("p", {}, otherwise))];
  if (byId(id).textContent !== rows.map((each) => each.textContent).join("")) byId(id).replaceChildren(...rows);
}

function row(state, title, aside, detail) {
  const parts = [element("span", {}, title), element("span", {}, aside), element("p", {}, detail)];
  return element("li", { "data-state": state }, ...parts);
}

function showStore(store, hitRate) {
  byId("store").hidden = !store;
  if (!store) return;
  show("store-hits", `${number(100 * hitRate)}% hits${store.late ? `, ${some(store.late, "late load")}` : ""}`);
  showList("tiers", store.up ? store.tiers.map(tierRow) : [], "Not available. Prompts are computed.");
}

function tierRow({ name, state, used, capacity, read_bytes: read, written_bytes: written, corrupt, dropped }) {
  const facts = [
    used !== null && `${size(used)} of ${size(capacity)}`,
    `${size(read)} read`,
    `${size(written)} written`,
    dropped > 0 && `${number(dropped)} dropped`,
    corrupt > 0 && `${number(corrupt)} corrupt`,
  ];
  return row(TIER_STATES[state], name === "memory" ? "Host memory" : name, state, facts.filter(Boolean).join(" · "));
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power > 2 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function workerRow({ pid, rank, up, seconds }, { plan, workers }) {
  const aside = up ? `up ${duration(Math.max(1, Math.round(seconds)))}` : "being replaced";
  const detail = workers.length > 1 ? `Rank ${rank}, ${plan.device}` : plan.device;
  return row(up ? "ready" : "recovering", `Worker ${pid}`, aside, detail);
}

function incidentRow({ time, kind, pid, resumed, convicted, recovery_seconds: seconds }) {
  const when = new Date(time * 1000);
  const today = when.toDateString() === new Date().toDateString();
  const facts = [
    seconds === null ? "Recovering" : `Back in ${duration(seconds)}`,
    resumed > 0 && `${some(resumed, "request")} resumed`,
    convicted && "the request at fault was ended",
  ];
  return row(
    seconds === null ? "offline" : "recovered",
    `${pid === null ? "A new worker" : `Worker ${pid}`} ${FAILURES[kind] ?? kind}`,
    today ? when.toLocaleTimeString() : when.toLocaleString(),
    facts.filter(Boolean).join(" · "),
  );
}

function drawChart(id, { history, history_seconds: span }, series, title) {
  const chart = byId(id);
  const peak = Math.max(0, ...series.flatMap((name) => history.map((sample) => sample[name])));
  const unit = 10 ** Math.floor(Math.log10(Math.max(peak, 1)));
  const top = Math.max(1, Math.ceil(peak / unit)) * unit;
  setText(chart.querySelector("span"), peak ? number(top) : "");
  chart.setAttribute("aria-label", `${title}, at most ${number(peak)} lately`);

  const x = (age) => 100 * (1 - Math.min(Math.max(age, 0), span) / span);
  chart.querySelectorAll("path").forEach((path, index) => {
    const points = ["0,100"];
    let [before, y] = [span + GAP_SECONDS, 100];
    for (const sample of history) {
      if (before - sample.age > GAP_SECONDS) points.push(`${x(before - 1)},100`, `${x(sample.age + 1)},100`);
      [before, y] = [sample.age, 100 * (1 - sample[series[index]] / top)];
      points.push(`${x(before)},${y}`);
    }
    points.push(before < GAP_SECONDS ? `100,${y}` : `${x(before - 1)},100`, "100,100");
    path.setAttribute("d", `M${points.join(" ")}`);
  });
}
