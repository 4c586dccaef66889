//! Draws a graph as a commit log is drawn: a row for each node, kernel by kernel, and a lane for each value in use.
//!
//! It takes linear time and room, and has no crossing to untangle, so it reads the same at any size.

use std::collections::BTreeSet;
use std::fmt::Write;

use rustc_hash::FxHashMap;

use crate::graph::{Node, NodeNumber, Op};

/// In pixels, as in the style sheet.
const ROW: usize = 20;
const LANE: usize = 11;
/// A value that finds none of these free has no line. Its users still link to it.
const MOST_LANES: usize = 24;
const COLOURS: usize = 6;

/// Rows that lie together: a kernel's, under a row for its name, or those of nodes that are in none.
pub(super) struct Group {
    pub kernel: Option<usize>,
    pub nodes: Vec<usize>,
}

pub(super) struct Layout {
    pub groups: Vec<Group>,
    /// For each view of a number or a constant, that source. Only the last view of such a chain has a row.
    pub sources: Vec<Option<usize>>,
    pub width: usize,
    /// The lines and the dots, as SVG.
    pub drawing: String,
}

fn operands<'a>(&(first, node): &(usize, &'a Node)) -> impl Iterator<Item = usize> + use<'a> {
    node.inputs.iter().map(move |id| first + id.index())
}

pub(super) fn lay_out(nodes: &[(usize, &Node)], homes: &FxHashMap<NodeNumber, usize>) -> Layout {
    let mut sources: Vec<Option<usize>> = Vec::with_capacity(nodes.len());
    for (number, own @ (_, node)) in nodes.iter().enumerate() {
        let viewed = operands(own).next().filter(|_| node.op.is_view()).and_then(|operand| sources[operand]);
        sources.push(viewed.or(matches!(node.op, Op::Constant(_) | Op::Literal(..)).then_some(number)));
    }
    let (mut is_used, mut is_shown) = (vec![false; nodes.len()], vec![false; nodes.len()]);
    // A node that is in no kernel goes just before the first that needs it.
    let mut kernels = vec![usize::MAX; nodes.len()];
    for (number, own) in nodes.iter().enumerate().rev() {
        kernels[number] = homes.get(&NodeNumber::new(number)).copied().unwrap_or(kernels[number]);
        is_shown[number] |= !is_used[number] || sources[number].is_none();
        for operand in operands(own) {
            kernels[operand] = kernels[operand].min(kernels[number]);
            (is_used[operand], is_shown[operand]) = (true, is_shown[operand] || sources[number].is_none());
        }
    }
    let mut is_inside: Vec<bool> = Vec::with_capacity(nodes.len());
    for (number, own) in nodes.iter().enumerate() {
        let views_inside = own.1.op.is_view() && operands(own).all(|o| is_inside[o] && kernels[o] == kernels[number]);
        is_inside.push(views_inside || homes.contains_key(&NodeNumber::new(number)));
    }
    let place = |&number: &usize| (kernels[number], is_inside[number]);
    let mut order: Vec<usize> = (0..nodes.len()).filter(|&number| is_shown[number]).collect();
    order.sort_by_key(place);
    let group = |run: &[usize]| Group { kernel: is_inside[run[0]].then_some(kernels[run[0]]), nodes: run.into() };
    let groups: Vec<Group> = order.chunk_by(|a, b| place(a) == place(b)).map(group).collect();

    let (mut rows, mut count) = (vec![0; nodes.len()], 0);
    for group in &groups {
        count += usize::from(group.kernel.is_some());
        for &number in &group.nodes {
            (rows[number], count) = (count, count + 1);
        }
    }
    let edges = order.iter().filter(|&&user| sources[user].is_none());
    let edges: Vec<_> = edges.flat_map(|&user| operands(&nodes[user]).map(move |value| (value, user))).collect();
    let (drawing, lanes) = draw(&order, &rows, &edges);
    let (width, height) = ((lanes + 1) * LANE, count * ROW);
    Layout { groups, sources, width, drawing: format!("<svg width={width} height={height}>{drawing}</svg>") }
}

/// Returns the paths, and how many lanes they take.
fn draw(order: &[usize], rows: &[usize], edges: &[(usize, usize)]) -> (String, usize) {
    let mut last_rows = rows.to_vec();
    edges.iter().for_each(|&(value, user)| last_rows[value] = last_rows[value].max(rows[user]));
    let (mut lanes, mut busy) = (vec![MOST_LANES; rows.len()], BTreeSet::new());
    let mut free: BTreeSet<usize> = (0..MOST_LANES).collect();
    for &number in order {
        while busy.first().is_some_and(|&(until, _)| until <= rows[number]) {
            free.extend(busy.pop_first().map(|(_, lane)| lane));
        }
        if let Some(lane) = free.pop_first() {
            lanes[number] = lane;
            busy.insert((last_rows[number], lane));
        }
    }
    let at = |number: usize| ((lanes[number] + 1) * LANE - LANE / 2, rows[number] * ROW + ROW / 2);
    let (mut lines, mut dots) = ([const { String::new() }; COLOURS], [const { String::new() }; COLOURS]);
    for &(value, user) in edges.iter().filter(|(value, _)| lanes[*value] < MOST_LANES) {
        let ((x, y), (to_x, to_y)) = (at(value), at(user));
        let bend = if to_y > y { to_y - ROW / 2 } else { to_y + ROW / 2 };
        let _ = write!(lines[lanes[value] % COLOURS], "M{x} {y}V{bend}Q{x} {to_y} {to_x} {to_y}");
    }
    for &number in order {
        let (x, y) = at(number);
        let _ = write!(dots[lanes[number] % COLOURS], "M{x} {y}h0");
    }
    let paths = [("line", lines), ("dot", dots)].into_iter().flat_map(|(class, paths)| {
        paths.into_iter().enumerate().map(move |(colour, path)| format!("<path class='{class} c{colour}' d='{path}'/>"))
    });
    (paths.collect(), order.iter().map(|&number| lanes[number] + 1).max().unwrap_or(0))
}
