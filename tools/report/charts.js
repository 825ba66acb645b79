// Charts of rectangles over time. They are on canvases, as an NPU's stream may hold 100,000 instructions.

const MARGIN = { left: 64, right: 8, top: 8, bottom: 20 };

// Each box has start and end (time), low and high (the other axis), kind, node and detail.
// `ticks` are [position, text] on the other axis, and `when` words a time.
function chart({ title, note, boxes, time, top, ticks, when, height, onPick, wide = false }) {
  const kinds = [...new Set(boxes.map((box) => box.kind))].sort();
  const colourOf = palette(kinds);
  const keys = kinds.map((kind) => legendKey(colourOf(kind), kind.replaceAll("_", " ")));
  const canvas = element("canvas", { style: `height: ${height}px`, role: "img", ariaLabel: title });
  let view = [0, time || 1];
  let pressed = null;

  const width = () => canvas.clientWidth - MARGIN.left - MARGIN.right;
  const x = (t) => MARGIN.left + ((t - view[0]) / (view[1] - view[0])) * width();
  const y = (position) => MARGIN.top + (1 - position / (top || 1)) * (height - MARGIN.top - MARGIN.bottom);
  const timeAt = (pixel) => view[0] + ((Math.max(pixel, MARGIN.left) - MARGIN.left) / width()) * (view[1] - view[0]);

  // A canvas cannot read CSS variables, so they are resolved through its own style.
  function resolved(colour) {
    canvas.style.color = colour;
    return getComputedStyle(canvas).color;
  }

  function draw() {
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.fillStyle = resolved("var(--panel)");
    pen.fillRect(MARGIN.left, y(top), width(), y(0) - y(top));

    pen.font = "11px system-ui, sans-serif";
    pen.fillStyle = resolved("var(--faint)");
    pen.textAlign = "right";
    for (const [position, text] of ticks) pen.fillText(text, MARGIN.left - 6, y(position) + 4);
    pen.fillText(when(view[1]), x(view[1]), height - 5);
    pen.textAlign = "left";
    pen.fillText(when(view[0]), x(view[0]), height - 5);

    const colours = new Map(kinds.map((kind) => [kind, resolved(colourOf(kind))]));
    for (const box of boxes) {
      if (box.end <= view[0] || box.start >= view[1]) continue;
      const left = x(Math.max(box.start, view[0]));
      const across = x(Math.min(box.end, view[1])) - left;
      const down = y(box.low) - y(box.high);
      pen.fillStyle = colours.get(box.kind);
      // Neighbours are parted by a hairline where there is room for one.
      pen.fillRect(left, y(box.high), across > 3 ? across - 0.7 : across, down > 3 ? down - 0.7 : Math.max(down, 0.5));
    }
  }

  const boxAt = ({ offsetX, offsetY }) =>
    boxes.findLast(
      (box) => x(box.start) - 1 <= offsetX && offsetX <= x(box.end) && y(box.high) - 1 <= offsetY && offsetY <= y(box.low),
    );

  canvas.onpointermove = (event) => {
    const box = boxAt(event);
    const tip = Object.assign(byId("tip"), { hidden: !box, textContent: box ? `${box.node}\n${box.detail}` : "" });
    tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${event.clientY + 12}px`;
  };
  canvas.onpointerleave = () => (byId("tip").hidden = true);
  canvas.onpointerdown = (event) => (pressed = event.offsetX);
  canvas.onpointerup = (event) => {
    if (pressed !== null && Math.abs(event.offsetX - pressed) > 8) {
      const [start, end] = [timeAt(pressed), timeAt(event.offsetX)].sort((a, b) => a - b);
      if (end > start) view = [start, end];
      draw();
    } else if (boxAt(event)) onPick(boxAt(event).node);
    pressed = null;
  };
  canvas.ondblclick = () => {
    view = [0, time || 1];
    draw();
  };
  new ResizeObserver(draw).observe(canvas);
  addEventListener("themechange", draw);

  const legend = element("p", { className: "legend" }, ...keys, note);
  return element("section", { className: wide ? "wide" : "" }, element("h2", {}, title), legend, canvas);
}

function memoryMap({ buffers, ...rest }) {
  const size = buffers.reduce((top, buffer) => Math.max(top, buffer.address + buffer.size), 0);
  const boxes = buffers.map((buffer) => ({
    ...buffer,
    kind: buffer.role,
    low: buffer.address,
    high: buffer.address + buffer.size,
    detail: `${bytes(buffer.size)} at 0x${buffer.address.toString(16)}`,
  }));
  return chart({ ...rest, boxes, top: size, ticks: [0, size / 2, size].map((at) => [at, bytes(at)]), height: 170 });
}

function engineTimeline({ spans, engines, ...rest }) {
  const lane = (engine) => engines.length - 1 - engines.indexOf(engine);
  const boxes = spans.map((span) => ({
    ...span,
    kind: span.engine,
    low: lane(span.engine) + 0.1,
    high: lane(span.engine) + 0.9,
    detail: `${span.instruction}: ${(span.end - span.start).toLocaleString("en")} simulated cycles`,
  }));
  const ticks = engines.map((engine) => [lane(engine) + 0.5, engine]);
  return chart({ ...rest, boxes, top: engines.length, ticks, height: 28 + 20 * engines.length, wide: true });
}

function scheduleBand({ groups, ...rest }) {
  const boxes = groups.map((group) => {
    const parts = [`${group.layers} layer(s)`, `${group.strips} strip(s) of columns`, `${group.slices} slice(s) of channels`];
    if (group.streams_weights) parts.push("weights loaded for each tile");
    return { ...group, low: 0, high: 1, detail: parts.join(", ") };
  });
  return chart({ ...rest, boxes, top: 1, ticks: [], height: 52, wide: true });
}
