// The graph, as a table with a row for each node and the edges in its margin. That stays legible at any length.

const ROW_HEIGHT = 24; // As .row in the style sheet.
const LANE_WIDTH = 11;
const MOST_LANES = 10;

const TEXTS = [
  ["Layer", (node) => node.name],
  ["Op", (node) => node.op],
  ["Output", typeOf],
  ["On", (node) => node.delegate],
];
const MEASURES = [
  { key: "weight_bytes", title: "Weights", word: bytes, meaning: "Stored size of its constants" },
  { key: "macs", title: "MACs", word: count, meaning: "Multiply-accumulates" },
  { key: "seconds", title: "Est. time", word: duration, meaning: "Estimated from the device profile, not measured" },
  { key: "noise", title: "Noise", word: percent, meaning: "Its share of the quantization error in the outputs" },
  {
    key: "weight_db",
    title: "Weight SNR",
    word: (ratio) => `${ratio.toFixed(0)} dB`,
    meaning: "Signal to noise of its weights, estimated from their step",
  },
];

// An edge to the next row is straight. A longer one takes the first lane that is free, and its source's readers share it.
function drawEdges(nodes, colourOf) {
  const readers = nodes.map(() => []);
  nodes.forEach((node, row) => node.sources.forEach((source) => readers[source].push(row)));
  const [x, y] = [(lane) => 8 + lane * LANE_WIDTH, (row) => (row + 0.5) * ROW_HEIGHT];
  const freeFrom = [];
  const [edges, dots] = [[], []];
  nodes.forEach((node, row) => {
    const far = readers[row].filter((reader) => reader > row + 1);
    let path = readers[row].includes(row + 1) ? `M${x(0)} ${y(row)}V${y(row + 1)}` : "";
    if (far.length) {
      const free = freeFrom.findIndex((end) => end <= row);
      const lane = free >= 0 ? free : Math.min(freeFrom.length, MOST_LANES - 1);
      freeFrom[lane] = Math.max(freeFrom[lane] ?? 0, far.at(-1));
      const [side, bend] = [x(lane + 1), 0.7 * ROW_HEIGHT];
      path += `M${x(0)} ${y(row)}Q${side} ${y(row)} ${side} ${y(row) + bend}V${y(far.at(-1)) - bend}`;
      for (const reader of far) path += `M${side} ${y(reader) - bend}Q${side} ${y(reader)} ${x(0)} ${y(reader)}`;
    }
    const colour = colourOf(node.delegate);
    edges.push(drawing("path", { d: path, style: `stroke: ${colour}; opacity: 0.6` }));
    dots.push(drawing("circle", { cx: x(0), cy: y(row), r: 5, style: `fill: ${colour}` }));
  });
  const svg = drawing("svg", { width: x(freeFrom.length + 1), height: nodes.length * ROW_HEIGHT });
  for (const part of [...edges, ...dots]) svg.append(part);
  return svg;
}

function showDetails(node, measures) {
  const facts = [
    [`Why on ${node.delegate}`, node.reason],
    ["Op", [node.op, ...node.attributes].join("\n")],
    ["Inputs", node.operands.join("\n")],
    ["Output", typeOf(node) + (node.scale ? `\nscale ${node.scale.toPrecision(4)}, zero point ${node.zero_point}` : "")],
    ...measures.filter(({ key }) => node[key]).map(({ key, word, meaning }) => [meaning, word(node[key])]),
  ];
  const pairs = facts.flatMap(([term, text]) => [element("dt", {}, term), element("dd", {}, text)]);
  byId("details").replaceChildren(element("h3", {}, node.name), element("dl", {}, ...pairs));
}

// Fills the section, and returns a function that selects a node by name.
function showLayers(nodes, colourOf) {
  const measures = MEASURES.map((m) => ({ ...m, most: nodes.reduce((most, n) => Math.max(most, n[m.key]), 0) })).filter(
    (measure) => measure.most > 0,
  );
  const edges = drawEdges(nodes, colourOf);
  byId("layers").style = `--gutter: ${edges.getAttribute("width")}px; --measures: ${Math.max(measures.length, 1)}`;
  let [shown, selected, sortKey] = [nodes, null, null];

  function makeRow(node) {
    const texts = TEXTS.map(([, text]) => element("span", { title: text(node) }, text(node)));
    const bars = measures.map(({ key, word, most }) =>
      element("span", { className: "number bar", style: `--share: ${(100 * node[key]) / most}%` }, node[key] ? word(node[key]) : ""),
    );
    const style = `--colour: ${colourOf(node.delegate)}`;
    return element("div", { className: "row", role: "option", style, onclick: () => select(node) }, ...texts, ...bars);
  }
  const rows = new Map(nodes.map((node) => [node, makeRow(node)]));

  function select(node) {
    if (!node) return;
    if (selected) rows.get(selected).ariaSelected = "false";
    rows.get((selected = node)).ariaSelected = "true";
    showDetails(node, measures);
    const [list, top] = [byId("rows"), rows.get(node).offsetTop];
    list.scrollTop = Math.min(Math.max(list.scrollTop, top + ROW_HEIGHT - list.clientHeight), top);
  }

  // Edges mean something only while every row is in its place.
  function arrange() {
    const words = byId("filter").value.toLowerCase().split(" ");
    const matches = (n) => words.every((word) => `${n.name} ${n.op} ${n.delegate} ${n.reason}`.toLowerCase().includes(word));
    shown = nodes.filter(matches);
    if (sortKey) shown.sort((a, b) => b[sortKey] - a[sortKey]);
    byId("rows").replaceChildren(!sortKey && shown.length === nodes.length ? edges : "");
    for (const node of shown) byId("rows").append(rows.get(node));
  }

  function sorter(title, key, properties) {
    const onclick = () => {
      sortKey = sortKey === key ? null : key;
      arrange();
    };
    return element("button", { type: "button", onclick, ...properties }, title);
  }

  byId("columns").append(
    ...TEXTS.map(([title]) => sorter(title, null, { title: "Show in running order" })),
    ...measures.map(({ title, key, meaning }) => sorter(title, key, { className: "number", title: `${meaning}. Click to sort.` })),
  );
  byId("filter").oninput = arrange;
  byId("rows").onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    select(shown[shown.indexOf(selected) + step]);
  };
  arrange();
  select(nodes[0]);
  return (name) => select(nodes.find((node) => node.name === name));
}
