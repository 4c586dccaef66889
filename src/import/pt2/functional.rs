//! Takes the writes out of a graph, since tensors are immutable.
//!
//! An op in place gives a new tensor instead. If it wrote to a view, the views that led there are run backwards, which
//! gives a new base. Any other view of that base is then stale, and is made again when it is next read.

use rustc_hash::{FxHashMap, FxHashSet};

use super::graph::{Graph, Node, Operand, Role, Slot};
use crate::base::{Result, bail, ensure};

/// The most views between a tensor that is written and its base.
const DEEPEST_VIEW: usize = 64;

/// The graph with no writes and no unread nodes, and the inputs that it wrote to. Their last values follow its outputs.
pub(super) fn finish(mut graph: Graph) -> Result<(Graph, Vec<usize>)> {
    let (nodes, mut outputs) = (std::mem::take(&mut graph.nodes), std::mem::take(&mut graph.outputs));
    let mut state = State { graph, ..State::default() };
    for (position, node) in nodes.iter().enumerate() {
        state.step(node, position, &nodes).map_err(|error| error.at(&node.origin))?;
    }
    let written: Vec<usize> = (0..state.graph.inputs).filter(|&input| state.version(Slot::new(input)) > 0).collect();
    outputs.extend(written.iter().map(|&input| Operand::Slot(Slot::new(input))));
    for slot in outputs.iter_mut().flat_map(Operand::slots_mut) {
        *slot = state.read(*slot, &nodes)?;
    }
    Ok((pruned(Graph { outputs, ..state.graph }), written))
}

/// Its keys are slots as the file has them.
#[derive(Default)]
struct State {
    graph: Graph,
    views: FxHashMap<Slot, View>,
    /// The tensor that each op in place has written, which is also its result.
    targets: FxHashMap<Slot, Slot>,
    /// The bases that may share memory in a way that is not known, each with the node that made it so.
    entangled: FxHashMap<Slot, usize>,
    /// How often each base has been written.
    versions: FxHashMap<Slot, usize>,
    /// Where a tensor's latest value is, and the version of its base that this shows.
    latest: FxHashMap<Slot, (Slot, usize)>,
}

#[derive(Clone, Copy)]
struct View {
    parent: Slot,
    base: Slot,
    depth: usize,
    /// The position of the node that made it, and which of that node's results it is.
    node: usize,
    result: usize,
}

impl State {
    fn step(&mut self, node: &Node, position: usize, nodes: &[Node]) -> Result<()> {
        let mut copy = node.clone();
        for slot in copy.reads_mut() {
            *slot = self.read(*slot, nodes)?;
        }
        self.graph.nodes.push(copy);
        match (node.role, node.first_argument().map(|first| self.target(first)), &node.outputs[..]) {
            (Role::View, Some(parent), _) => {
                let (base, depth) = self.views.get(&parent).map_or((parent, 1), |view| (view.base, view.depth + 1));
                for (result, &slot) in node.outputs.iter().flatten().enumerate() {
                    self.views.insert(slot, View { parent, base, depth, node: position, result });
                    self.latest.insert(slot, (slot, self.version(base)));
                }
            }
            (Role::MayShare, ..) => {
                for slot in node.clone().reads_mut().map(|slot| *slot).chain(node.outputs.iter().flatten().copied()) {
                    let slot = self.target(slot);
                    self.entangled.insert(self.views.get(&slot).map_or(slot, |view| view.base), position);
                }
            }
            (Role::InPlace, Some(target), &[Some(result)]) => {
                self.targets.insert(result, target);
                self.write(target, result, nodes)?;
            }
            (Role::InPlace, ..) => bail!(Unsupported, "it writes in place to something other than one tensor"),
            _ => {}
        }
        Ok(())
    }

    fn target(&self, slot: Slot) -> Slot {
        self.targets.get(&slot).copied().unwrap_or(slot)
    }

    fn version(&self, base: Slot) -> usize {
        self.versions.get(&base).copied().unwrap_or(0)
    }

    fn view_of(&self, slot: Slot) -> Result<Option<View>> {
        let view = self.views.get(&slot).copied();
        let fits = view.is_none_or(|view| view.depth <= DEEPEST_VIEW);
        ensure!(fits, Limit, "a tensor that is written has views at most {DEEPEST_VIEW} deep");
        Ok(view)
    }

    /// Where the value of `slot` is now.
    fn read(&mut self, slot: Slot, nodes: &[Node]) -> Result<Slot> {
        let slot = self.target(slot);
        let version = self.version(self.views.get(&slot).map_or(slot, |view| view.base));
        let (latest, shown) = self.latest.get(&slot).copied().unwrap_or((slot, 0));
        if shown == version {
            return Ok(latest);
        }
        let view = self.view_of(slot)?.expect("a write leaves only views stale");
        let (mut node, fresh) = (self.again(view, nodes)?, self.graph.new_slot());
        node.outputs = (0..node.outputs.len()).map(|result| (result == view.result).then_some(fresh)).collect();
        self.graph.nodes.push(node);
        self.latest.insert(slot, (fresh, version));
        Ok(fresh)
    }

    /// The node of `view`, for the latest value of its parent.
    fn again(&mut self, view: View, nodes: &[Node]) -> Result<Node> {
        let mut node = nodes[view.node].clone();
        for slot in node.reads_mut() {
            *slot = self.read(*slot, nodes)?;
        }
        Ok(node)
    }

    fn write(&mut self, mut slot: Slot, mut value: Slot, nodes: &[Node]) -> Result<()> {
        let mut written = vec![(slot, value)];
        while let Some(view) = self.view_of(slot)? {
            let mut node = self.again(view, nodes)?;
            node.arguments.push(("", Operand::Slot(value)));
            node.role = Role::WriteBack { result: view.result, results: node.outputs.len() };
            (slot, value) = (view.parent, self.graph.new_slot());
            node.outputs = vec![Some(value)];
            self.graph.nodes.push(node);
            written.push((slot, value));
        }
        if let Some(&position) = self.entangled.get(&slot) {
            bail!(
                Unsupported,
                "it writes what may be a view from {}; export with run_decompositions",
                nodes[position].origin
            );
        }
        let version = self.version(slot) + 1;
        self.versions.insert(slot, version);
        self.latest.extend(written.into_iter().map(|(slot, value)| (slot, (value, version))));
        Ok(())
    }
}

/// Drops what nothing reads, and notes where each value is read last.
fn pruned(mut graph: Graph) -> Graph {
    let mut read_later: FxHashSet<Slot> =
        graph.outputs.iter_mut().flat_map(Operand::slots_mut).map(|own| *own).collect();
    let mut kept = Vec::new();
    for mut node in std::mem::take(&mut graph.nodes).into_iter().rev() {
        node.outputs.iter_mut().for_each(|output| *output = output.filter(|slot| read_later.contains(slot)));
        if node.operator.is_assertion() || node.outputs.iter().any(Option::is_some) {
            node.last_uses = node.reads_mut().map(|slot| *slot).filter(|&slot| read_later.insert(slot)).collect();
            kept.push(node);
        }
    }
    kept.reverse();
    Graph { nodes: kept, ..graph }
}
