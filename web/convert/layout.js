// Sear's nodes are taller than the stock ones. These work on a graph's saved form.

export const TITLE_BAR = 30; // drawn above a node's position
const MARGIN = 10;

export const bottomOf = (node) => node.pos[1] + (node.flags?.collapsed ? 0 : node.size[1]);

/** Frees `height` beneath a node. All that lies lower moves down together, so nothing comes to overlap. */
export function makeRoom(graph, node, height) {
  const [left, right, line] = [node.pos[0], node.pos[0] + node.size[0], bottomOf(node)];
  const beside = (x, width) => x >= right || x + width <= left;
  const lower = graph.nodes.filter((other) => other !== node && other.pos[1] > line);
  const boxes = (graph.groups ?? []).map(({ bounding }) => bounding);
  const around = boxes.filter(([, y, , tall]) => y < line && y + tall >= line);
  const lowerBoxes = boxes.filter(([, y]) => y >= line);
  const limits = [
    ...lower.filter(({ pos, size }) => !beside(pos[0], size[0])).map(({ pos }) => pos[1] - TITLE_BAR),
    ...around.filter(([x, , width]) => !beside(x, width)).map(([, y, , tall]) => y + tall),
    ...lowerBoxes.filter(([x, , width]) => !beside(x, width)).map(([, y]) => y),
  ];
  const shift = line + height + MARGIN - Math.min(...limits);
  if (height <= 0 || shift <= 0) return;
  const reroutes = (graph.reroutes ?? graph.extra?.reroutes ?? []).filter(({ pos }) => pos[1] > line);
  for (const { pos } of [...lower, ...reroutes]) pos[1] += shift;
  for (const box of lowerBoxes) box[1] += shift;
  for (const box of around) box[3] += shift;
}
