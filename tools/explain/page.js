// The header, and the four views of the report: graph, kernels, passes and plan.

const report = JSON.parse(document.getElementById("report").textContent);
const search = document.getElementById("search");
const OPS_DRAWN = 7, SMALLEST_FIT = 0.7, LINES_AT_ONCE = 2000, CHARACTER = 7.25, LINE = 17;
const greatest = (items) => items.reduce((most, item) => Math.max(most, item.seconds ?? 0), 1e-12);
const opNames = (group) => group.ops.map((op) => op.name).join(", ") || "a copy";
const clip = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const lines = (texts) => texts.length > 0 && html("div", { class: "names" }, texts.join("\n"));
const code = (text) => html("pre", {}, text);
const section = (title, ...body) => body.flat().some(Boolean) && [html("h3", {}, title), body];
const groupLink = (n) => link(`group ${n}`, () => show("Graph").select(n, true));
const boundaries = report.groups.map(() => []);
for (const edge of report.boundaries) for (const n of [edge.producer, edge.consumer]) boundaries[n].push(edge);

function header() {
  const { cache, kernels } = report;
  const stat = (value, label) => html("span", { class: "stat" }, html("b", {}, value), ` ${label}`);
  const counted = (n, noun) => stat(...count(n, noun).split(" "));
  const phases = Object.entries(report.phases);
  return [
    html("h1", {}, report.program, dim(report.device)),
    html("p", {},
      counted(report.ops, "op"), counted(report.groups.length, "group"), counted(kernels.length, "kernel"),
      counted(kernels.reduce((sum, kernel) => sum + kernel.launches, 0), "launch"),
      report.call_seconds !== null && stat(duration(report.call_seconds), "a call"),
      stat(duration(phases.reduce((sum, [, seconds]) => sum + seconds, 0)), "to compile")),
    html("p", {}, html("b", { class: cache.status }, `Cache ${cache.status}: `), cache.reason,
      cache.differences.map((found, k) => [k ? "; and in " : " in ", html("b", {}, found.part), ` (${found.detail})`])),
  ];
}

function groupPanel(group) {
  const boundary = (edge) => {
    const feeds = edge.producer === group.number, other = feeds ? edge.consumer : edge.producer;
    return html("div", { class: "boundary" },
      html("p", {}, feeds ? "Consumer " : "Producer ", groupLink(other), dim(` ${clip(opNames(report.groups[other]), 40)}`)),
      html("p", {}, edge.reason),
      edge.details.length > 0 && folded(html("summary", { class: "dim" }, "What each said"),
        () => html("ul", {}, edge.details.map((detail) => html("li", {}, detail)))));
  };
  const kernel = (n) => html("p", {},
    link(`kernel ${n}`, () => show("Kernels").reveal(n)), ` ${report.kernels[n].label} `, dim(kernelFacts(report.kernels[n])));
  return [
    html("h2", {}, `Group ${group.number} `, dim(clip(opNames(group), 60))),
    section("Notes", lines(group.notes)),
    section("Why it is not fused with its neighbours", boundaries[group.number].map(boundary)),
    section("Kernels", group.kernels.map(kernel)),
    section("Arguments", lines(group.arguments)),
    section("Weights", lines(group.weights)),
    section("Ops", code(group.ir)),
  ];
}

// Each line of a box has a text on the left and one on the right.
function graphNodes(collapsed) {
  const nodes = [], groups = [], ports = new Map();
  const add = (rows, reads, group) => {
    rows = rows.map((row) => row.map((text) => clip(visible(text).replaceAll("\n", " "), 34)));
    const longest = Math.max(...rows.map(([left, right]) => left.length + (right ? right.length + 2 : 0)));
    nodes.push({ rows, reads, group, width: longest * CHARACTER + 20, height: rows.length * LINE + (group ? 14 : 6) });
    return nodes.at(-1);
  };
  for (const group of report.groups) {
    for (const text of group.arguments) if (!ports.has(text)) ports.set(text, add([[text]], []));
    const reads = [...group.reads.map((n) => groups[n]), ...group.arguments.map((text) => ports.get(text))];
    const title = [`${group.number} ${group.scheduler ?? "group"}`, group.on_load ? "on load" : duration(group.seconds)];
    const ops = group.ops.map((op, k, all) => [op.name, op.type === all[k - 1]?.type ? "" : op.type]);
    if (ops.length > OPS_DRAWN) ops.splice(OPS_DRAWN - 1, Infinity, [`and ${ops.length - OPS_DRAWN + 1} more`]);
    groups.push(add(collapsed ? [title] : [title, ...ops], reads, group));
    for (const n of group.outputs) add([[`output ${n}`]], [groups.at(-1)]);
  }
  return { nodes, groups };
}

function graphView() {
  const canvas = html("div", { class: "canvas" }), panel = html("aside", {}), slowest = greatest(report.groups);
  const chosenEdges = svg("path", { class: "edge selected" });
  let groups, picture, frame, selected = 0, zoom = 1, collapsed = false, shown = null;

  function box(node) {
    const { group, width, height } = node, top = group ? 18 : 15;
    const choose = () => select(group.number);
    const traits = group
      ? { class: `node ${group.on_load ? "load" : ""}`, tabindex: 0, click: choose, keydown: (e) => e.key === "Enter" && choose() }
      : { class: "port" };
    return (node.element = svg("g", { ...traits, transform: `translate(${node.x - width / 2} ${node.y})` },
      svg("rect", { class: "frame", width, height, rx: group ? 7 : 11 }),
      group?.seconds > 0 && svg("rect", { class: "heat", x: 10, y: height - 6, height: 3, width: (width - 20) * group.seconds / slowest }),
      node.rows.map(([left, right], k) => [
        svg("text", { x: 10, y: top + k * LINE, class: group && !k ? "name" : "" }, left),
        right && svg("text", { x: width - 10, y: top + k * LINE, class: "dim", "text-anchor": "end" }, right),
      ])));
  }
  function draw() {
    const made = graphNodes(collapsed);
    frame = layOut(made.nodes);
    groups = made.groups;
    picture = svg("svg", { viewBox: `${frame.left} 0 ${frame.width} ${frame.height}` },
      frame.paths.map((d) => svg("path", { class: "edge", d })), chosenEdges, made.nodes.map(box));
    canvas.replaceChildren(picture);
    fade();
    zoom = Math.min(1, Math.max(SMALLEST_FIT, canvas.offsetWidth / (frame.width + 20)));
    scale(1);
  }
  function scale(factor) {
    zoom = Math.min(2, Math.max(0.1, zoom * factor));
    fill(picture, { width: frame.width * zoom, height: frame.height * zoom }, []);
    select(selected, true);
  }
  function select(number, scroll) {
    const chosen = groups[(selected = number)];
    if (!chosen) return panel.replaceChildren("The program computes nothing: its outputs are inputs or constants.");
    for (const node of groups) node.element.classList.toggle("selected", node === chosen);
    chosenEdges.setAttribute("d", frame.edges.filter((e) => e.source === chosen || e.target === chosen).map(route).join(""));
    panel.replaceChildren(html("div", {}, groupPanel(chosen.group)));
    if (scroll) chosen.element.scrollIntoView({ block: "center", inline: "center" });
  }
  function fade() {
    groups.forEach((node, n) => node.element.classList.toggle("faded", shown !== null && !shown.has(n)));
  }
  const collapse = html("input", { type: "checkbox", change: () => { collapsed = collapse.checked; draw(); } });
  const tools = html("div", { class: "tools" }, html("label", {}, collapse, " Collapse groups"),
    link("Zoom out", () => scale(1 / 1.4)), link("Zoom in", () => scale(1.4)),
    report.call_seconds !== null && link("Slowest", () => select(report.groups.findIndex((g) => g.seconds === slowest), true)));
  return {
    element: html("section", { class: "graph" }, canvas, panel, tools),
    start: draw,
    select,
    texts: () => report.groups.map((g) => [
      `group ${g.number}`, g.scheduler, opNames(g), g.ir, g.arguments, g.weights, g.notes, boundaries[g.number].map((b) => b.reason)]),
    filter(found) {
      shown = found && new Set(found);
      fade();
      if (found?.length && !shown.has(selected)) select(found[0], true);
    },
    next: (found) => found.length && select(found.find((n) => n > selected) ?? found[0], true),
  };
}

// A table whose rows unfold. Each has four cells, and then a time with its bar.
function listView(caption, columns, items, cells, body, text) {
  const most = greatest(items);
  const rows = items.map((item) => folded(
    html("summary", { class: "row" }, [...cells(item), duration(item.seconds)].map((cell) => html("span", {}, cell)),
      html("div", { class: "bar", style: `width: ${(100 * (item.seconds ?? 0)) / most}%` })),
    () => body(item)));
  const head = html("div", { class: "row dim" }, [...columns, "Time"].map((name) => html("span", {}, name)));
  return {
    element: html("section", { class: "list" }, html("p", { class: "dim" }, caption), head, rows),
    texts: () => items.map(text),
    filter(found) {
      const shown = found && new Set(found);
      rows.forEach((row, k) => (row.hidden = shown !== null && !shown.has(k)));
    },
    reveal(number) {
      const row = rows[items.findIndex((item) => item.number === number)];
      row.hidden = false;
      row.unfold();
      row.scrollIntoView();
    },
  };
}

function kernelFacts(kernel) {
  return [
    kernel.launches && `${count(kernel.launches, "launch")} a call`,
    kernel.seconds !== null && `${duration(kernel.seconds)} in all`,
    kernel.launches_on_load && `${count(kernel.launches_on_load, "launch")} on load`,
  ].filter(Boolean).join(", ");
}

function kernelsView() {
  const body = (kernel) => [
    html("p", {}, `${kernel.name}: ${kernel.grid}; ${kernelFacts(kernel)}`),
    html("p", {}, kernel.groups.map((n, k) => [k ? ", " : "For ", groupLink(n)])),
    section("Schedule", kernel.steps
      ? [kernel.steps.length > 0 && code(kernel.steps.join("\n")), folded("Loop nest", () => code(kernel.loops))]
      : html("p", {}, "The scheduler builds this kernel directly, with no steps.")),
    folded("Kernel IR", () => code(kernel.ir)),
    section("Barriers", lines(kernel.barriers) || html("p", {}, "None")),
    section("Source", code(kernel.source)),
  ];
  return listView(report.timing, ["Kernel", "Scheduler", "Launches", "Barriers"],
    [...report.kernels].sort((a, b) => b.seconds - a.seconds),
    (k) => [[dim(`${k.number} `), k.label], k.tuned ? `tuned: ${k.tuned}` : k.scheduler, k.launches || (k.launches_on_load ? "on load" : 0), k.barriers.length],
    body, (k) => [`kernel ${k.number}`, k.label, k.scheduler, k.steps, k.barriers, k.source]);
}

function diffBlock(all) {
  const block = html("pre", {}), kinds = { "+": "plus", "-": "minus", "@": "dim" };
  (function extend(from) {
    const to = from + LINES_AT_ONCE;
    const more = to < all.length && link(`Show more (${all.length - to} lines left)`, () => { more.remove(); extend(to); });
    fill(block, {}, [all.slice(from, to).map((line) => html("div", { class: kinds[line[0]] ?? "" }, line)), more]);
  })(0);
  return block;
}

function passesView() {
  const change = ({ added, removed }) => (added || removed
    ? [html("span", { class: "added" }, `+${added} `), html("span", { class: "removed" }, `−${removed}`)]
    : dim("no change"));
  const body = (pass) => {
    const runs = pass.runs.filter((run) => run.diff.lines.length || run.notes.length);
    if (!runs.length) return html("p", {}, "It changed nothing.");
    return runs.map((run) => folded([`${run.subject} `, change(run.diff), dim(` ${duration(run.seconds)}`)],
      () => [lines(run.notes), run.diff.lines.length > 0 && diffBlock(run.diff.lines)], runs.length === 1));
  };
  const phases = Object.entries(report.phases).map(([name, seconds]) => `${name} ${duration(seconds)}`);
  return listView(`Compile: ${phases.join(", ")}. In a diff, a name with a prime exists only before the pass.`,
    ["Pass", "Owner", "Level", "Lines"], report.passes, (p) => [p.name, p.owner, p.level, change(p)], body,
    (p) => [p.name, p.owner, p.runs.map((run) => [run.notes, run.diff.lines.filter((line) => "+-".includes(line[0]))])]);
}

function planView() {
  const rows = report.plan.map((step) => html("div", { class: step.kind === "upkeep" ? "dim" : "" },
    `${step.launches ?? ""}`.padStart(8), (step.launches === null ? "" : duration(step.seconds)).padStart(10),
    "  ".repeat(step.depth + 1), step.text));
  return {
    element: html("section", { class: "list" }, html("p", { class: "dim" }, `Each step, with its launches and time in one call. ${report.timing}`), html("pre", {}, rows)),
    texts: () => report.plan.map((step) => [step.text]),
    filter(found) {
      const shown = found && new Set(found);
      rows.forEach((row, k) => (row.hidden = shown !== null && !shown.has(k)));
    },
  };
}

const makers = { Graph: graphView, Kernels: kernelsView, Passes: passesView, Plan: planView }, views = {};
let current;

function matches() {
  const wanted = search.value.trim().toLowerCase();
  if (!wanted) return null;
  current.index ??= current.texts().map((parts) => parts.flat(Infinity).join("\n").toLowerCase());
  return current.index.flatMap((text, k) => (text.includes(wanted) ? [k] : []));
}

function filter() {
  const found = matches(), hint = current.next && found?.length > 1 ? "; Enter for the next" : "";
  document.getElementById("matches").textContent = found ? count(found.length, "match") + hint : "";
  current.filter(found);
}

function show(name) {
  if (views[name] && views[name] === current) return current;
  const isNew = !views[name];
  current = views[name] ??= makers[name]();
  for (const view of Object.values(views)) view.element.hidden = view !== current;
  for (const tab of document.querySelectorAll("#tabs button")) tab.ariaCurrent = tab.textContent === name;
  if (isNew) {
    document.querySelector("main").append(current.element);
    current.start?.();
  }
  filter();
  return current;
}

document.title = `${visible(report.program)}: treadle explain`;
fill(document.querySelector("header"), {}, header());
fill(document.getElementById("tabs"), {}, Object.keys(makers).map((name) => link(name, () => show(name))));
fill(search, { input: filter, keydown: (e) => e.key === "Enter" && current.next?.(matches() ?? []) }, []);
show("Graph");
