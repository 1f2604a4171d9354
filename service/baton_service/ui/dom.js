// Robots and operators write much of what is shown, so strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Changes only what differs, so that focus, a selection and a click under way all survive. */
export function update(node, properties) {
  for (const [name, value] of Object.entries(properties)) if (node[name] !== value) node[name] = value;
}

/** Gives `parent` one child for each item, made by `make` and filled by `fill`. */
export function fillList(parent, items, make, fill) {
  while (parent.children.length > items.length) parent.lastChild.remove();
  items.forEach((item, index) => fill(parent.children[index] ?? parent.appendChild(make()), item));
}

export const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
export const count = (number) => Math.floor(number).toLocaleString("en");
