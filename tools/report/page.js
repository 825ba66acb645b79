// Puts the page together from the facts that it holds.

const facts = JSON.parse(byId("facts").textContent);
const { nodes, npu, timeline, arena } = facts;
const colourOf = palette(["cpu", "gpu", "npu", "reference"]);

function showHeader() {
  const listed = (tensors) => tensors.map((tensor) => `${tensor.name}: ${typeOf(tensor)}`).join(", ");
  const sizes = Object.entries(facts.sizes).map(([name, size]) => `${name} = ${size}`);
  document.title = byId("title").textContent = facts.model;
  byId("signature").textContent =
    `${listed(facts.inputs)} → ${listed(facts.outputs)}` +
    (facts.device ? `; planned for ${facts.device}` : "") +
    (sizes.length ? `; figures are for ${sizes.join(", ")}` : "");

  const caveat = facts.accuracy.caveat ? ` (${facts.accuracy.caveat})` : "";
  const figures = [
    ["File", bytes(facts.size_bytes), `${bytes(facts.weight_bytes)} of weights`],
    ["Work", `${count(facts.macs)} MACs`, `in ${nodes.length} nodes`],
    ["Arena", bytes(facts.arena_bytes), "on the CPU alone"],
    facts.accuracy.sqnr_db && ["Signal to noise", `${facts.accuracy.sqnr_db} dB`, `on ${facts.accuracy.checked_on}${caveat}`],
    npu && ["NPU share of the MACs", percent(npu.mac_share), `in ${npu.partitions} partition(s)`],
    npu && [
      "NPU cycles, simulated",
      count(npu.cycles),
      `the bound is ${count(npu.cycles_bound)}; ${percent(npu.mac_utilization)} of the MAC array is used`,
    ],
    npu && [
      "NPU off-chip traffic",
      bytes(npu.dram_bytes),
      `the bound is ${bytes(npu.dram_bound_bytes)}, and the whole model's ${bytes(npu.model_dram_bound_bytes)}`,
    ],
    npu && ["NPU SRAM at its peak", bytes(npu.sram_peak_bytes), `of ${bytes(timeline.sram_bytes)}`],
  ];
  for (const [term, figure, note] of figures.filter(Boolean)) {
    byId("figures").append(element("div", {}, element("dt", {}, term), element("dd", {}, figure, element("small", {}, note))));
  }
}

function showLegend() {
  for (const delegate of new Set(nodes.map((node) => node.delegate))) {
    const placed = nodes.filter((node) => node.delegate === delegate);
    const work = facts.macs ? `, ${percent(sum(placed, "macs") / facts.macs)} of the work` : "";
    byId("legend").append(legendKey(colourOf(delegate), `${delegate}: ${placed.length} of ${nodes.length} nodes${work}`));
  }
  byId("legend").append("Click a layer to see why it runs there.");
}

function showCharts(onPick) {
  const note = "Drag to zoom, double-click to go back.";
  const onCpu = { onPick, note, time: arena.calls, when: (call) => `call ${Math.round(call)}` };
  byId("charts").append(memoryMap({ ...onCpu, title: "Arena: address over time", buffers: arena.buffers }));
  if (!timeline) return;
  const onNpu = { onPick, note: "", time: timeline.cycles, when: (cycle) => `${count(cycle)} simulated cycles` };
  byId("charts").append(
    memoryMap({ ...onNpu, title: "NPU SRAM: address over time", buffers: timeline.buffers }),
    scheduleBand({ ...onNpu, title: "NPU schedule: the layers that run together", groups: timeline.groups }),
    engineTimeline({ ...onNpu, title: "NPU engines, simulated", spans: timeline.spans, engines: timeline.engines }),
  );
}

function followTheme() {
  const [system, root] = [matchMedia("(prefers-color-scheme: dark)"), document.documentElement.style];
  system.onchange = () => dispatchEvent(new Event("themechange"));
  byId("theme").onclick = () => {
    root.colorScheme = (root.colorScheme ? root.colorScheme === "dark" : system.matches) ? "light" : "dark";
    system.onchange();
  };
}

showHeader();
showLegend();
showCharts(showLayers(nodes, colourOf));
followTheme();
