// Elements are changed in place, so that focus, a selection or a half-made click survives each update.
// Whatever comes from the router is set as text, never as markup.

const keyed = new WeakMap();

export const find = (selector, within = document) => within.querySelector(selector);

export function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

export const copyOf = (template) => find(template).content.firstElementChild.cloneNode(true);

/** Make `parent` hold one copy of a template for each of `items`, a list of [key, value]. */
export function syncList(parent, template, items, update) {
  const before = keyed.get(parent) ?? new Map();
  const after = new Map(items.map(([key]) => [key, before.get(key) ?? copyOf(template)]));
  for (const [key, element] of before) if (!after.has(key)) element.remove();
  let next = parent.firstElementChild;
  for (const [key, value] of items) {
    const element = after.get(key);
    update(element, value);
    if (element === next) next = next.nextElementSibling;
    else parent.insertBefore(element, next);
  }
  keyed.set(parent, after);
}

/** Give a `select` these choices after its prompt. Returns false if what was chosen is no longer among them. */
export function offer(select, prompt, names) {
  const chosen = select.value;
  if (JSON.stringify([...select.options].map((option) => option.value)) !== JSON.stringify(["", ...names])) {
    select.replaceChildren(new Option(prompt, ""), ...names.map((name) => new Option(name, name)));
    select.value = names.includes(chosen) ? chosen : "";
  }
  return select.value === chosen;
}

/** Make a change to the page, and scroll so that the row under the pointer stays there. */
export function keepingPlace(change) {
  const row = find("tbody tr:hover");
  const top = row?.getBoundingClientRect().top;
  change();
  if (row?.isConnected) scrollBy(0, row.getBoundingClientRect().top - top);
}

export function showTime(element, seconds) {
  const date = new Date(seconds * 1000);
  Object.assign(element, { dateTime: date.toISOString(), title: date.toLocaleString() });
  setText(element, date.toLocaleTimeString([], { hourCycle: "h23" }));
}
