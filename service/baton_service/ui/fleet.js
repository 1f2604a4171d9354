// Capacity, and every robot: as a tile in the order of ids, and as a row with the most pressing first.

import { byId, count, element, fillList, percent, update } from "./dom.js";

const MOST_STARVED = 0.01;
const HIGH_RISK = 0.7; // the mean is 0.5 in familiar scenes
const ACTIVE_MS = 10_000;
const MOST_ROWS = 100;
const STATES = {
  starving: "Starving",
  risky: "High risk",
  odd: "Odd state",
  paused: "Paused",
  running: "Running",
  off: "Offline",
};

const lastCalls = new Map();
let robots = [];
let shownState = "";
let chosen = null;

/** A robot that calls over REST is never connected, so its calls are watched. */
function stateOf(robot) {
  const calls = robot.calls + Object.values(robot.refusals).reduce((sum, more) => sum + more, 0);
  const before = lastCalls.get(robot.id) ?? { calls, at: -Infinity };
  const at = calls === before.calls ? before.at : performance.now();
  lastCalls.set(robot.id, { calls, at });
  if (robot.schedule.paused) return "paused";
  if (!robot.connected && performance.now() - at > ACTIVE_MS) return "off";
  if (robot.recently_starved > MOST_STARVED) return "starving";
  if (robot.risk >= HIGH_RISK) return "risky";
  return robot.state_warning ? "odd" : "running";
}

export function showFleet(fleet, statuses) {
  robots = statuses.map((robot) => ({ ...robot, state: stateOf(robot) }));
  const cards = fleet.policies.map((name) => policyCard(name, fleet.replicas.filter((load) => load.policy === name)));
  byId("policies").replaceChildren(...cards);
  showRobots();
}

export function markChosen(id) {
  chosen = id;
  showRobots();
}

function policyCard(name, loads) {
  const total = (field, some = loads) => some.reduce((sum, load) => sum + load[field], 0);
  const serving = loads.filter((load) => !load.draining);
  const capacity = total("capacity", serving);
  const [demand, relief] = [total("demand"), total("relief")];
  const used = Math.max(0, demand - relief) / capacity;
  const about = [
    `${count(demand)} of ${count(capacity)} calls/s wanted`,
    relief >= 1 && `${count(relief)} moved to robots`,
    `${serving.length} ${serving.length === 1 ? "replica" : "replicas"}`,
    loads.length > serving.length && `${loads.length - serving.length} draining`,
    `${count(total("sockets"))} sockets`,
  ];
  const headline = capacity ? `${percent(used)} of capacity in use` : "No replica is ready";
  return element(
    "article",
    { className: "card policy" },
    element("div", { className: "title" }, element("h2", {}, name), element("strong", {}, headline)),
    element("meter", { value: capacity ? used : 1, low: 0.7, high: 0.9, optimum: 0, ariaLabel: `${name}: ${headline}` }),
    element("p", { className: "hint" }, about.filter(Boolean).join(" · ")),
  );
}

function showRobots() {
  const wanted = byId("search").value.trim().toLowerCase();
  const found = robots.filter(({ id, label, group, prompt }) =>
    [id, label, group, prompt].some((text) => text?.toLowerCase().includes(wanted)),
  );
  const shown = found.filter((robot) => !shownState || robot.state === shownState);

  fillList(byId("states"), [["", "All"], ...Object.entries(STATES)], () => element("button"), (button, [state, name]) => {
    const many = found.filter((robot) => !state || robot.state === state).length;
    const className = `state ${many ? state : "none"}`;
    update(button, { value: state, className, textContent: `${name} ${count(many)}` });
    button.ariaPressed = state === shownState;
  });
  fillList(byId("tiles"), shown, () => element("i"), (tile, robot) => {
    update(tile, { className: robot.state + (robot.id === chosen ? " chosen" : ""), title: robot.id, robotId: robot.id });
  });

  // Rows move only when a state changes, so that they hold still under the pointer.
  const order = Object.keys(STATES);
  const ranked = shown.toSorted((one, other) => order.indexOf(one.state) - order.indexOf(other.state));
  fillList(byId("rows"), ranked.slice(0, MOST_ROWS), newRow, fillRow);
  const hidden = shown.length - MOST_ROWS;
  byId("more").textContent = !robots.length
    ? "No robot has a key yet: add one with `baton robots add`. Robots without keys count only towards capacity."
    : hidden > 0 ? `And ${count(hidden)} more. Search or filter to see them.` : shown.length ? "" : "No robot matches.";
}

function newRow() {
  const name = element("td", {}, element("button", { className: "link" }), element("span", { className: "hint" }));
  const figures = Array.from({ length: 5 }, () => element("td", { className: "number" }));
  return element("tr", {}, name, element("td", {}, element("span")), element("td"), ...figures);
}

function fillRow(row, robot) {
  const [name, state, ...others] = row.children;
  const asked = robot.schedule.local_fraction;
  const raised = robot.connected?.local_fraction > asked ? ` → ${percent(robot.connected.local_fraction)}` : "";
  const texts = [
    robot.prompt ?? "",
    robot.ticks + robot.starved_ticks ? percent(robot.recently_starved, 1) : "",
    robot.risk?.toFixed(2) ?? "",
    percent(robot.schedule.mode === "remote" ? 0 : asked) + raised,
    robot.latency_ms === null ? "" : `${robot.latency_ms.toFixed(0)} ms`,
    robot.budget_left === null ? "" : `${count(robot.budget_left)} of ${count(robot.schedule.burst)}`,
  ];
  update(row, { robotId: robot.id, className: robot.id === chosen ? "chosen" : "" });
  update(name.firstChild, { textContent: robot.id });
  update(name.lastChild, { textContent: robot.label ?? "" });
  update(state.firstChild, { textContent: STATES[robot.state], className: `state ${robot.state}` });
  others.forEach((cell, index) => update(cell, { textContent: texts[index] }));
}

export function watchFleet(choose) {
  byId("search").addEventListener("input", showRobots);
  byId("states").addEventListener("click", ({ target }) => {
    shownState = target.value ?? shownState;
    showRobots();
  });
  byId("robots").addEventListener("click", ({ target }) => {
    const id = target.closest("#tiles i, #rows tr")?.robotId;
    if (id) choose(id);
  });
}
