// Lay a graph out in rows, from the top down. An edge that skips a row gets a lane of its own there.

// Nodes come producers first, each with `width`, `height` and `reads`, and gain `x` and `y`.
function layOut(nodes) {
  const GAP = 22, ROW_GAP = 30, MARGIN = 64;
  for (const node of nodes) Object.assign(node, { readers: [], lanes: [], above: [] });
  for (const node of nodes) {
    node.row = node.reads.reduce((row, source) => Math.max(row, source.row + 1), 0);
    for (const source of node.reads) source.readers.push(node);
  }
  for (const node of [...nodes].reverse()) {  // as late as it can be, which keeps edges short
    if (node.readers.length) node.row = node.readers.reduce((r, n) => Math.min(r, n.row), Infinity) - 1;
  }
  const rows = [], edges = [];
  for (const node of nodes) (rows[node.row] ??= []).push(node);
  for (const target of nodes) {
    for (const source of target.reads) {
      const { lanes } = source;  // all edges from one source share them
      for (let row = source.row + lanes.length + 1; row < target.row; row++) {
        lanes.push({ width: 0, height: 0, row, above: [lanes.at(-1) ?? source] });
        rows[row].push(lanes.at(-1));
      }
      const way = lanes.slice(0, target.row - source.row - 1);
      target.above.push(way.at(-1) ?? source);
      edges.push({ source, target, way });
    }
  }
  const mean = (items, of) => items.reduce((sum, item) => sum + of(item), 0) / items.length;
  let y = MARGIN, left = 0, right = 0;
  for (const row of rows) {
    for (const item of row) item.wish = item.above.length ? mean(item.above, (a) => a.x) : Infinity;
    row.sort((a, b) => a.wish - b.wish || b.width - a.width);
    const width = row.reduce((sum, item) => sum + item.width + GAP, -GAP);
    const height = row.reduce((most, item) => Math.max(most, item.height), 0);
    let x = -width / 2;
    [left, right] = [Math.min(left, x), Math.max(right, -x)];
    for (const item of row) {
      Object.assign(item, { x: x + item.width / 2, y, floor: y + height });
      x += item.width + GAP;
    }
    y += height + ROW_GAP;
  }
  // Each stretch is drawn once, however many edges share it.
  const paths = rows.map((row) => row.flatMap((to) => to.above.map((from) => stretch(from, to))).join(""));
  return { edges, paths, left: left - GAP, width: right - left + 2 * GAP, height: y };
}

function stretch(from, to) {
  const middle = (from.floor + to.y) / 2;
  return `M${from.x} ${from.y + from.height}V${from.floor}C${from.x} ${middle} ${to.x} ${middle} ${to.x} ${to.y}`;
}

const route = ({ source, way, target }) => [...way, target].map((to, k) => stretch(way[k - 1] ?? source, to)).join("");
