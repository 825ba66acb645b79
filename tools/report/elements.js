// Making elements and wording numbers. Text is only ever added as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function drawing(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function scaled(number, units) {
  const step = Math.min(Math.max(Math.floor(Math.log10(number || 1) / 3), 0), units.length - 1);
  return `${Number((number / 1000 ** step).toPrecision(3))}${units[step]}`;
}

const bytes = (number) => scaled(number, [" B", " kB", " MB", " GB"]);
const count = (number) => scaled(number, ["", " k", " M", " G"]);
const duration = (seconds) => scaled(seconds * 1e6, [" µs", " ms", " s"]);
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const typeOf = (tensor) => `${tensor.dtype}[${tensor.shape.join(", ")}]`;
const sum = (items, key) => items.reduce((total, item) => total + item[key], 0);

// Gives each of `names` a colour, in order. Those past the palette share its last.
function palette(names) {
  return (name) => `var(--colour-${names.includes(name) ? Math.min(names.indexOf(name), 4) : 4})`;
}

function legendKey(colour, text) {
  return element("span", {}, element("span", { className: "key", style: `background: ${colour}` }), text);
}
