import { forgetToken, hasToken, request, setToken } from "./api.js";
import { byId, update } from "./dom.js";
import { watchEditor } from "./editor.js";
import { markChosen, showFleet, watchFleet } from "./fleet.js";
import { chooseRobot, showRobot, watchRobot } from "./robot.js";

const PERIOD_MS = 1000;
const MOST_BUSY = 0.2; // of the time, so that a large fleet does not keep the service busy

let freshAt = null;

function showSignedIn(error = "") {
  byId("sign-in").hidden = hasToken();
  byId("sign-out").hidden = byId("pulse").hidden = !hasToken();
  byId("fleet").hidden = !(hasToken() && freshAt);
  if (error || hasToken()) byId("sign-in-error").textContent = error;
}

async function refresh() {
  if (!hasToken()) return;
  try {
    const [fleet, page] = await Promise.all([request("/fleet"), request("/robots?risks=false"), showRobot()]);
    showFleet(fleet.json, page.json.robots);
    freshAt = new Date();
    update(byId("pulse"), { textContent: "Live", className: "state running" });
    byId("fleet").className = "";
    showSignedIn();
  } catch (error) {
    if (error.status === 401) {
      forgetToken();
      return showSignedIn("That token was refused.");
    }
    const since = freshAt ? `Not updated since ${freshAt.toLocaleTimeString()}` : "Cannot load";
    update(byId("pulse"), { textContent: `${since}: ${error.message}`, className: "error" });
    byId("fleet").className = "stale";
  }
}

async function poll() {
  const started = performance.now();
  if (!document.hidden) await refresh();
  setTimeout(poll, Math.min(5 * PERIOD_MS, Math.max(PERIOD_MS, (performance.now() - started) / MOST_BUSY)));
}

function choose(id) {
  chooseRobot(id);
  markChosen(id);
  showRobot().catch(refresh);
}

// A fragment is never sent to a server, and it leaves the address bar at once.
const linked = new URLSearchParams(location.hash.slice(1)).get("token");
if (linked) {
  setToken(linked);
  history.replaceState(null, "", location.pathname);
}
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(event.target.elements.token.value);
  event.target.reset();
  showSignedIn();
  refresh();
});
byId("sign-out").addEventListener("click", () => {
  forgetToken();
  location.reload();
});
byId("close").addEventListener("click", () => choose(null));
watchFleet(choose);
watchRobot(refresh);
watchEditor(refresh);
showSignedIn();
poll();
