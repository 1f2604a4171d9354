// One robot: its decisions, its figures and its pause.

import { request } from "./api.js";
import { byId, count, element, percent, update } from "./dom.js";
import { closeEditor, refreshEditor, say } from "./editor.js";

const SHOWN_DECISIONS = 96;
const [WIDTH, HEIGHT] = [384, 84];

let current = null;
let paused = false;

export function chooseRobot(id) {
  current = id;
  byId("robot").hidden = true; // until its own figures are there, so that no button acts on the wrong arm
  closeEditor();
}

export async function showRobot() {
  const id = current;
  if (id === null) return;
  const path = `/robots/${id}`;
  let replies;
  try {
    replies = await Promise.all([path, `${path}/decisions`, `${path}/schedule`].map((each) => request(each)));
  } catch (error) {
    if (error.status !== 404) throw error;
    return id === current && chooseRobot(null);
  }
  if (id !== current) return;
  const [{ json: robot }, { json: { decisions } }, schedule] = replies;
  const where = robot.connected ? `on ${robot.connected.policy}` : "no open socket";
  paused = robot.schedule.paused;
  update(byId("robot-id"), { textContent: id });
  update(byId("robot-about"), { textContent: [robot.label, robot.group, where, robot.prompt].filter(Boolean).join(" · ") });
  update(byId("robot-warning"), { textContent: robot.state_warning ?? robot.predictors.problem ?? "" });
  update(byId("pause"), { textContent: paused ? "Resume" : "Pause", className: paused ? "primary" : "danger" });
  drawTimeline(decisions.slice(-SHOWN_DECISIONS), robot.schedule.risk_threshold);
  byId("facts").replaceChildren(...factsOf(robot).map(([name, value]) => fact(name, value)));
  refreshEditor(id, schedule, robot.schedule_from);
  byId("robot").hidden = false;
}

const fact = (name, value) => element("div", {}, element("dt", {}, name), element("dd", {}, value));

function factsOf(robot) {
  const refused = Object.values(robot.refusals).reduce((sum, more) => sum + more, 0);
  const judged = robot.successes + robot.failures;
  const decided = robot.calls + robot.local_decisions;
  const { burst } = robot.schedule;
  return [
    ["Budget left", robot.budget_left === null ? "No limit" : `${count(robot.budget_left)} of ${count(burst)}`],
    ["Calls", count(robot.calls)],
    ["Refused", count(refused)],
    ["Local so far", decided ? percent(robot.local_decisions / decided) : "–"],
    ["Episodes", count(robot.episodes)],
    ["Success", judged ? percent(robot.successes / judged) : "–"],
  ];
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function drawTimeline(decisions, threshold) {
  const step = WIDTH / SHOWN_DECISIONS;
  const bars = decisions.map(({ source, risk }, index) => {
    const height = risk === null ? HEIGHT : Math.max(2, risk * HEIGHT);
    const x = WIDTH - (decisions.length - index) * step;
    const kind = source + (risk === null && source === "remote" ? " unscored" : "");
    return shape("rect", { x, y: HEIGHT - height, width: step - 1, height, class: kind });
  });
  const y = HEIGHT * (1 - threshold);
  const calls = decisions.filter(({ source }) => source === "remote").length;
  byId("timeline").replaceChildren(...bars, shape("line", { x1: 0, x2: WIDTH, y1: y, y2: y }));
  byId("timeline").ariaLabel = `${calls} of the last ${decisions.length} decisions called the VLA`;
}

export function watchRobot(refresh) {
  byId("pause").addEventListener("click", async () => {
    const [id, resuming] = [current, paused];
    const [query, body] = resuming ? ["?inherit=paused", {}] : ["", { paused: true }];
    try {
      const { json } = await request(`/robots/${id}/schedule${query}`, { method: "PATCH", body });
      if (resuming && json.paused) say(`${id} is still paused, by its group or the fleet.`, true);
      else say(`${resuming ? "Resumed" : "Paused"} ${id}.`);
    } catch (error) {
      say(`${id} may not have ${resuming ? "resumed" : "paused"}: ${error.message}`, true);
    }
    await refresh();
  });
}
