// Making and updating elements. Text only ever goes in as text, so no name can become markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// Writing the same text again would cost a layout, and undo the reader's selection.
export function setText(node, text) {
  const wanted = String(text ?? "");
  if (node.shownText !== wanted) node.textContent = node.shownText = wanted;
}

// The children of one element, one for each item. A child lasts as long as its item does, and so keeps the focus.
// `create(item)` returns the new child, and a function that brings it up to date with a later item.
export class List {
  #entries = new Map();

  constructor(parent, identify, create) {
    Object.assign(this, { parent, identify, create });
  }

  show(items) {
    const entries = new Map();
    for (const item of items) {
      const identity = this.identify(item);
      const entry = this.#entries.get(identity) ?? this.create(item);
      entry[1](item);
      entries.set(identity, entry);
    }
    for (const [identity, [child]] of this.#entries) if (!entries.has(identity)) child.remove();
    let next = this.parent.firstChild;
    for (const [child] of entries.values()) {
      if (child === next) next = next.nextSibling;
      else this.parent.insertBefore(child, next);
    }
    this.#entries = entries;
  }
}

// A table's cell with a second, fainter line, and a function that sets both.
export function twoLines(className = "") {
  const first = element("div"), second = element("small");
  return [element("td", className, first, second), (main, note) => { setText(first, main); setText(second, note); }];
}

export function age(seconds) {
  for (const [size, unit] of [[86400, "d"], [3600, "h"], [60, "min"]]) {
    if (seconds >= 2 * size) return `${Math.floor(seconds / size)} ${unit}`;
  }
  return `${Math.max(0, Math.floor(seconds))} s`;
}

export const count = (number, thing) => `${number.toLocaleString("en")} ${thing}${number === 1 ? "" : "s"}`;

export const inOrder = new Intl.Collator("en", { numeric: true }).compare;

export function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    (groups.get(key) ?? groups.set(key, []).get(key)).push(item);
  }
  return groups;
}
