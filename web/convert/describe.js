// The open workflow as convert/graph.py takes it. A subgraph's nodes appear once, however many copies it has.

const keyOf = (node) => `${node.graph.id}:${node.id}`;

/** By graph, the nodes that stand for it in other graphs. */
function findHosts(graph, hosts = new Map([[graph, []]])) {
  for (const node of graph.nodes.filter((each) => each.isSubgraphNode())) {
    if (!hosts.has(node.subgraph)) findHosts(node.subgraph, hosts.set(node.subgraph, []));
    hosts.get(node.subgraph).push(node);
  }
  return hosts;
}

/** The widgets whose values reach an input, with null for a value that a node computes. */
function settersOf(node, input, hosts, inner = null) {
  const { graph } = node;
  const own = node.getWidgetFromSlot(input) ?? inner;
  const link = graph.getLink(input.link);
  if (!link) return { widgets: [own], shared: false };
  if (link.originIsIoNode) {
    const outer = hosts.get(graph).map((host) => settersOf(host, host.inputs[link.origin_slot], hosts, own));
    const shared = graph.inputs[link.origin_slot].linkIds.length > 1 || outer.some((each) => each.shared);
    return { widgets: outer.flatMap((each) => each.widgets), shared };
  }
  const origin = graph.getNodeById(link.origin_id);
  if (origin?.type !== "PrimitiveNode") return { widgets: [null], shared: false };
  return { widgets: [origin.widgets?.[0] ?? own], shared: origin.outputs[0].links.length > 1 };
}

/** The keys of the nodes at the ends of these links, in whichever graph they are. */
function readersOf(graph, linkIds, hosts) {
  return (linkIds ?? []).flatMap((id) => {
    const link = graph.getLink(id);
    if (link?.targetIsIoNode) {
      return hosts.get(graph).flatMap((host) => readersOf(host.graph, host.outputs[link.target_slot]?.links, hosts));
    }
    const target = link && graph.getNodeById(link.target_id);
    if (!target) return [];
    if (!target.isSubgraphNode()) return [keyOf(target)];
    return readersOf(target.subgraph, target.subgraph.inputs[link.target_slot]?.linkIds, hosts);
  });
}

/** Another pack's widget may hold any object, which is no file's name. */
const valueOf = (widget) => widget && (typeof widget.value === "object" ? "" : (widget.value ?? ""));

/** `nodes` is for the server. `places` has, under the same keys, each node and the widgets that set its inputs. */
export function describe(root) {
  const hosts = findHosts(root);
  const nodes = {};
  const places = new Map();
  for (const node of [...hosts.keys()].flatMap((graph) => graph.nodes).filter((each) => !each.isSubgraphNode())) {
    const inputs = {};
    const setters = new Map();
    for (const input of node.inputs ?? []) {
      const { widgets, shared } = settersOf(node, input, hosts);
      const wired = input.link != null;
      inputs[input.name] = { values: widgets.map(valueOf), type: wired ? String(input.type) : null, wired, shared };
      setters.set(input.name, widgets);
    }
    const outputs = (node.outputs ?? []).map(({ type, links }) => ({
      type: String(type),
      readers: readersOf(node.graph, links, hosts),
    }));
    nodes[keyOf(node)] = { type: node.type, title: node.title || node.type, inputs, outputs };
    places.set(keyOf(node), { node, setters });
  }
  return { nodes, places };
}
