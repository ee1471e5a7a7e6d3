// Traffic reaches the page only through `el` and `setText`, and so only as text.

const INVISIBLE = /(?![\n\t])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu;
const spelt = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;

export const $ = (selector, within = document) => within.querySelector(selector);
export const visible = (text) => String(text).replace(INVISIBLE, spelt);

/** Leaves text that has not changed alone, so that a selection in it survives. */
export function setText(element, text) {
  if (element.textContent !== visible(text)) element.textContent = visible(text);
}

/** `el("span.a.b", "text")`, or `el("div", [children])`, where a false child is left out. */
export function el(selector, content = [], data = {}) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  Object.assign(element.dataset, data);
  if (Array.isArray(content)) element.append(...content.filter((child) => child instanceof Node));
  else setText(element, content);
  return element;
}

export const tag = (kind, text = kind) => el("span.tag", text, { kind });

/** The second click of a double click is not another action. */
export function button(selector, label, onClick) {
  const element = el(selector, label);
  element.addEventListener("click", (event) => event.detail > 1 || onClick());
  return element;
}

const isEmpty = (value) => value == null || value === "" || value === false || value.length === 0;
const titled = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");

function fact(value) {
  if (value instanceof Node) return el("dd", [value]);
  if (typeof value !== "object") return el("dd", value);
  return el("dd", Array.isArray(value) ? value.map((each) => el("div", [...fact(each ?? "null").childNodes])) : [facts(value)]);
}

/** Any JSON object, as a list of names and values. */
export function facts(entries) {
  const given = Object.entries(entries).filter(([name, value]) => name && !isEmpty(value));
  return el("dl", given.flatMap(([name, value]) => [el("dt", titled(name)), fact(value)]));
}

export function duration(ms) {
  if (ms < 1000) return `${ms.toFixed(ms < 10 ? 1 : 0)} ms`;
  if (ms < 120e3) return `${(ms / 1000).toFixed(1)} s`;
  return ms < 7200e3 ? `${Math.round(ms / 60e3)} min` : `${(ms / 3600e3).toFixed(1)} h`;
}

export const clock = (time) => new Date(time).toLocaleTimeString([], { hourCycle: "h23" });

export function moment(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? clock(time) : `${date.toLocaleDateString([], { month: "short", day: "numeric" })} ${clock(time)}`;
}

export const counted = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

/** Make `list` show `items`, and keep the element of each key that it already has. */
export function sync(list, items, keyOf, draw, update = () => {}) {
  const drawn = new Map([...list.children].map((child) => [child.dataset.key, child]));
  const wanted = items.map((item) => {
    const key = keyOf(item);
    const element = drawn.get(key) ?? draw(item);
    drawn.delete(key);
    element.dataset.key = key;
    update(element, item);
    return element;
  });
  for (const stale of drawn.values()) stale.remove();
  let next = list.firstElementChild;
  for (const element of wanted) {
    if (element === next) next = next.nextElementSibling;
    else list.insertBefore(element, next);
  }
}

/** Whether someone may be about to click, or press a key, in it. */
export const isInUse = (element) => !document.hidden && element.matches(":hover, :has(:focus-visible)");

/** Change the page, and scroll so that what is under the pointer, or has the focus, stays where it is. */
export function keepingStill(change) {
  const pointedAt = [...document.querySelectorAll("main :is(article, details, button, .fall):hover")].pop();
  const anchor = pointedAt ?? $("main :focus");
  const before = anchor?.getBoundingClientRect();
  change();
  if (anchor?.isConnected && before.bottom > 0 && before.top < innerHeight) {
    scrollBy(0, anchor.getBoundingClientRect().top - before.top);
  }
}
