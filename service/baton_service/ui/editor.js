// A robot's schedule. Only the fields that were changed are saved, so the others go on following its group.

import { request } from "./api.js";
import { byId, element, update } from "./dom.js";

const share = { type: "number", min: 0, max: 1, step: "any" };
const FIELDS = {
  mode: ["Mode"],
  local_fraction: ["Local fraction", { ...share, required: true }],
  max_local_fraction: ["Ceiling in overload", { ...share, placeholder: "not raised" }],
  risk_threshold: ["Risk threshold", { ...share, required: true }],
  gap_factor: ["Gap factor", { type: "number", min: 1, step: "any", required: true }],
  calls_per_minute: ["Calls a minute", { type: "number", min: 0, step: "any", placeholder: "no limit" }],
  burst: ["Burst", { type: "number", min: 1, required: true }],
  priority: ["Priority", { type: "number", required: true }],
  guidance: ["Guidance λ", { type: "number", min: 0, step: "any", placeholder: "the policy's" }],
  policy: ["Pinned policy", { type: "text", placeholder: "none" }],
};

let loaded = null; // the robot, the schedule and the ETag that the form was filled from

const inputOf = (name) => byId("editor").elements[name];
const asText = (value) => String(value ?? "");
const changes = () => Object.keys(FIELDS).filter((name) => inputOf(name).value !== asText(loaded.json[name]));

export function say(text, isError = false) {
  update(byId("saved"), { textContent: text, className: isError ? "error" : "hint" });
}

export function closeEditor() {
  loaded = null;
  say("");
}

/** Leaves alone a form that is being edited. If the schedule has changed meanwhile, saving is refused. */
export function refreshEditor(id, schedule, sources) {
  if (loaded && (loaded.etag === schedule.etag || changes().length)) return;
  loaded = { id, ...schedule };
  for (const name of Object.keys(FIELDS)) {
    const [, input, source, inherit] = inputOf(name).closest(".field").children;
    input.value = asText(schedule.json[name]);
    source.textContent = sources[name] === "robot" ? "" : (sources[name] ?? "default");
    inherit.hidden = sources[name] !== "robot";
  }
}

export function watchEditor(refresh) {
  async function save(query, body) {
    const { id, etag } = loaded;
    say("Saving…");
    try {
      await request(`/robots/${id}/schedule${query}`, { method: "PATCH", body, etag });
      if (loaded?.id === id) loaded = null;
      say(`Saved ${id}.`);
    } catch (error) {
      say(error.status === 412 ? "The schedule has changed since. Discard, and edit it again." : error.message, true);
    }
    await refresh();
  }

  for (const [name, [label, properties]] of Object.entries(FIELDS)) {
    const id = `field-${name}`;
    const modes = ["remote", "fixed", "risk"].map((mode) => element("option", {}, mode));
    const input = properties ? element("input", { id, name, ...properties }) : element("select", { id, name }, ...modes);
    const onclick = () => loaded && save(`?inherit=${name}`, {});
    const inherit = element("button", { type: "button", className: "link", onclick }, "inherit");
    const parts = [element("label", { htmlFor: id }, label), input, element("span", { className: "hint" }), inherit];
    byId("fields").append(element("div", { className: "field" }, ...parts));
  }
  byId("editor").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!loaded || !changes().length) return say("Nothing has changed.");
    save("", Object.fromEntries(changes().map((name) => [name, inputOf(name).value.trim() || null])));
  });
  byId("editor").addEventListener("reset", (event) => {
    event.preventDefault();
    closeEditor();
    refresh();
  });
}
