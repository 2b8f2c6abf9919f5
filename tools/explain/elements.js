// Make elements. A string from the report only ever becomes a text node.
"use strict";

// Control and direction characters are spelled out, so that a name cannot hide or reorder text.
const visible = (text) =>
  String(text).replace(/(?!\n)[\p{Cc}\p{Cf}\p{Cs}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) element.append(child instanceof Node ? child : visible(child));
  }
  return element;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const dim = (...children) => html("span", { class: "dim" }, children);
const link = (text, click) => html("button", { click }, text);
const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : noun.endsWith("h") ? "es" : "s"}`;

// A section whose contents are made when it is first opened. This is what keeps the page quick.
function folded(summary, make, open = false) {
  const head = summary instanceof Node ? summary : html("summary", {}, summary);
  const details = html("details", {}, head);
  details.unfold = () => {
    if (details.children.length === 1) details.append(html("div", {}, make()));
    details.open = true;
  };
  details.addEventListener("toggle", () => details.open && details.unfold());
  if (open) details.unfold();
  return details;
}

function duration(seconds) {
  if (seconds === null) return "";
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${(seconds * scale).toFixed(seconds * scale >= 100 ? 0 : 1)} ${unit}`;
}
