"""Convert to Sear, and the editing that leads up to it, as a user does them in the browser."""

from playwright.sync_api import expect


class Editor:
    def __init__(self, ui):
        self.ui, self.page, self.info = ui, ui.page, ui.server.request("/object_info")
        self.dialog = self.page.get_by_role("dialog", name="Convert to Sear")

    def open(self, workflow):
        self.page.evaluate("workflow => app.loadGraphData(workflow)", workflow)

    def defaults(self, kind):
        return {name: options["default"] for name, (_, options) in self.info[kind]["input"]["optional"].items()}

    def promoted(self):
        """The widgets on the nodes that stand for subgraphs."""
        return self.page.evaluate(
            """() => Object.fromEntries(
              [app.rootGraph, ...app.rootGraph.subgraphs.values()]
                .flatMap((graph) => graph.nodes.filter((node) => node.isSubgraphNode()))
                .flatMap((node) => node.widgets.map(({ name, label, value, options }) => [
                  `${node.id} ${name} ${label}`,
                  { value, list: Array.isArray(options.values) ? options.values.map(String) : [] },
                ]))
            )"""
        )

    def wrap(self, kind, promoted, depth, copies):
        """Puts a node into subgraphs with that input promoted, and adds a copy for each further value of it."""
        self.page.evaluate(
            """([kind, name, depth, copies]) => {
              const root = app.rootGraph;
              let node = root.nodes.find((each) => each.type === kind);
              for (let level = 0; level < depth; level++) {
                node = root.convertToSubgraph(new Set([node])).node;
                const [inner] = node.subgraph.nodes;
                const input = inner.inputs.find((each) => each.name === name);
                if (input.link == null) node.subgraph.addInput(name, input.type).connect(input, inner);
              }
              for (const value of copies) {
                const copy = root.add(LiteGraph.createNode(node.type));
                copy.widgets.find((each) => each.name === name).value = value;
                copy.connect(0, root.add(LiteGraph.createNode("PreviewAny")), 0);
              }
            }""",
            [kind, promoted, depth, copies],
        )

    def from_the_menu(self):
        self.page.locator(".comfy-menu-button-wrapper").click()
        self.page.get_by_role("menuitem", name="Edit", exact=True).hover()
        self.page.get_by_role("menuitem", name="Convert to Sear").click()
        expect(self.dialog).to_be_visible()

    def ask(self):
        self.page.evaluate("() => { window.converting = app.extensionManager.command.execute('Sear.Convert') }")
        expect(self.dialog).to_be_visible()

    def confirm(self):
        self.dialog.get_by_role("button", name="Convert").click()
        self.page.evaluate("converting")

    def convert(self):
        """With the files as they are. Gives whether there was anything to change."""
        self.ask()
        if changes := "nothing to convert" not in self.dialog.text_content():
            self.confirm()
        else:
            self.dialog.get_by_role("button", name="Close").click()
            self.page.evaluate("converting")
        return changes

    def press_and_await_load(self, keys):
        tracker = "app.extensionManager.workflow.activeWorkflow.changeTracker"
        self.page.evaluate(f"() => {{ window.earlier = {tracker}.activeState }}")
        self.page.keyboard.press(keys)
        self.page.wait_for_function(f"{tracker}.activeState !== earlier", polling=100)
