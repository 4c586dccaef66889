//! An explanation as one HTML page. Whatever comes from a user or a file goes through [`Text`].

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter, Write};
use std::path::{Component, Path};

use super::layout::{Layout, lay_out};
use super::{Explanation, Part};
use crate::base::Site;
use crate::base::observe::printable;
use crate::compiler::cpu::KernelListing;
use crate::debug::{KernelProfile, Profile};
use crate::graph::Token;

struct Text<T>(T);

impl<T: Display> Display for Text<T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        printable(&self.0.to_string()).chars().try_for_each(|symbol| match symbol {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(symbol)),
            _ => f.write_char(symbol),
        })
    }
}

pub(super) struct Page<'a>(pub &'a Explanation);

impl Display for Page<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Explanation { title, parts, recompiles, breaks, profile } = self.0;
        let (title, style, script) = (Text(title), include_str!("page.css"), include_str!("page.js"));
        let policy = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";
        writeln!(
            f,
            "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>"
        )?;
        writeln!(f, "<meta http-equiv=Content-Security-Policy content=\"{policy}\"><title>{title}</title>")?;
        write!(f, "<style>{style}</style><header><b>{title}</b><nav>")?;
        parts.iter().enumerate().try_for_each(|(id, part)| write!(f, "<a href=#g{id}>{}</a>", Text(&part.title)))?;
        writeln!(
            f,
            "</nav><output id=count></output><input id=find type=search placeholder='Find an op, a type or a line'>"
        )?;
        writeln!(f, "</header><main><p>{}</p>", self.0.summary())?;
        list(f, "<h2>Graph breaks</h2>", breaks)?;
        list(f, "<h2>Recompiles</h2>", recompiles)?;
        let views: Vec<View<'_>> = parts.iter().enumerate().map(|(id, part)| View::new(id, part)).collect();
        profile.iter().try_for_each(|profile| profile_table(f, profile, &views))?;
        views.iter().try_for_each(|view| view.fmt(f))?;
        writeln!(f, "</main><script>{script}</script></html>")
    }
}

fn list<'a>(f: &mut Formatter<'_>, heading: &str, items: impl IntoIterator<Item = &'a String>) -> fmt::Result {
    let items: String = items.into_iter().map(|item| format!("<li>{}", Text(item))).collect();
    if items.is_empty() { Ok(()) } else { writeln!(f, "{heading}<ul>{items}</ul>") }
}

fn profile_table(f: &mut Formatter<'_>, profile: &Profile, views: &[View<'_>]) -> fmt::Result {
    writeln!(f, "<h2>Profile</h2><table><tr><th>share<th>launches<th>each<th>GFLOP/s<th>GB/s<th>kernels<th>stages")?;
    for total @ KernelProfile { numbers, lines, launches, time, .. } in profile.kernels() {
        let (share, (each, flops, bytes)) = (100.0 * time.div_duration_f64(profile.elapsed()), total.rates());
        write!(f, "<tr><td><meter max=100 value={share:.1}></meter> {share:.1}%<td>{launches}<td>{each:.1?}")?;
        write!(f, "<td>{flops:.1}<td>{bytes:.1}<td>")?;
        for &number in numbers {
            // A profile does not say which graph a kernel is of, but the lines tell.
            let is_it = |kernel: &KernelListing<'_>| kernel.origins.iter().all(|own| lines.contains(&own.to_string()));
            match views.iter().find(|view| view.kernels.get(number).is_some_and(is_it)) {
                Some(view) => write!(f, "{} ", view.link(number))?,
                None => write!(f, "{number} ")?,
            }
        }
        writeln!(f, "<td><pre>{}</pre>", Text(total.with_shares()))?;
    }
    writeln!(f, "</table>")
}

/// One graph's section. Its anchors start with `g` and its id.
struct View<'a> {
    id: usize,
    part: &'a Part,
    kernels: Vec<KernelListing<'a>>,
    /// Each line of source, with its number here and the kernels that it went into.
    sites: BTreeMap<&'a Site, (usize, BTreeSet<usize>)>,
}

impl<'a> View<'a> {
    fn new(id: usize, part: &'a Part) -> View<'a> {
        let (kernels, mut sites) = (part.kernels(), BTreeMap::<_, (usize, BTreeSet<usize>)>::new());
        for (number, (_, node)) in part.graph.every_node().into_iter().enumerate() {
            sites.entry(&node.origin.site).or_insert((number, BTreeSet::new()));
        }
        for kernel in &kernels {
            kernel.origins.iter().for_each(|origin| sites.entry(&origin.site).or_default().1.extend([kernel.number]));
        }
        View { id, part, kernels, sites }
    }

    fn link(&self, kernel: usize) -> String {
        format!("<a href=#g{}k{kernel}>{kernel}</a>", self.id)
    }

    fn site(&self, site: &Site) -> String {
        format!("<a href=#g{}s{}>{}</a>", self.id, self.sites[site].0, Text(site))
    }

    fn drawing(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (id, graph, nodes) = (self.id, &self.part.graph, self.part.graph.every_node());
        let (names, inputs) =
            (graph.signature.symbol_names(), graph.signature.arguments.paths_of("args", &Token::Tensor));
        let homes = self.part.listing().map(|listing| listing.homes()).unwrap_or_default();
        let Layout { groups, sources, width, drawing } = lay_out(&nodes, &homes);
        writeln!(f, "<div class=graph style='padding-left:{width}px'>{drawing}")?;
        for group in groups {
            let rows = group.nodes.len() + usize::from(group.kernel.is_some());
            match group.kernel {
                None => write!(f, "<div class=outside style=--rows:{rows}>")?,
                Some(number) => {
                    let name = Text(self.kernels[number].kernel.name());
                    write!(f, "<div class=fused style=--rows:{rows} id=g{id}b{number}>")?;
                    write!(f, "<p class=name><a href=#g{id}k{number}>kernel {number}</a> {name}</p>")?;
                }
            }
            for number in group.nodes {
                let ((first, node), source) = (nodes[number], sources[number].filter(|&source| source != number));
                let mut call = Text(source.map_or(node, |source| nodes[source].1).show(
                    first,
                    &names,
                    if first == 0 { &inputs } else { &[] },
                ))
                .to_string();
                // The operands come before any text of the user's.
                let mut done = 0;
                for operand in node.inputs.iter().filter(|_| source.is_none()).map(|operand| first + operand.index()) {
                    let (name, link) = (format!("%{operand}"), format!("<a href=#g{id}n{operand}>%{operand}</a>"));
                    let start = done + call[done..].find(&name).expect("a node shows each of its operands");
                    call.replace_range(start..start + name.len(), &link);
                    done = start + link.len();
                }
                let (ty, op, site) =
                    (Text(node.show_type(&names)), Text(&node.origin.op), self.site(&node.origin.site));
                write!(f, "<p class=node id=g{id}n{number}><i>%{number}</i><span>{call}</span><span>{ty}</span>")?;
                writeln!(f, "<i>{op}</i>{site}</p>")?;
            }
            writeln!(f, "</div>")?;
        }
        writeln!(f, "</div>")
    }

    fn source_lines(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "<h3 id=g{}s>Source lines</h3><table><tr><th>line<th>source<th>kernels", self.id)?;
        let mut files: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        for (site, (number, kernels)) in &self.sites {
            let lines = files.entry(&site.file).or_insert_with(|| quotable_lines(Path::new(&*site.file)));
            let quoted = lines.get((site.line as usize).wrapping_sub(1)).map_or("", |line| line.trim());
            let links: Vec<String> = kernels.iter().map(|&kernel| self.link(kernel)).collect();
            writeln!(
                f,
                "<tr id=g{}s{number}><td>{}<td><code>{}</code><td>{}",
                self.id,
                Text(site),
                Text(quoted),
                links.join(" ")
            )?;
        }
        writeln!(f, "</table>")
    }

    fn kernels_and_code(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (id, Some(listing)) = (self.id, self.part.listing()) else { return Ok(()) };
        writeln!(f, "<h3 id=g{id}k>Kernels</h3>")?;
        for KernelListing { number, description, origins, routines, unfused, .. } in &self.kernels {
            write!(f, "<div class=kernel id=g{id}k{number}><b><a href=#g{id}b{number}>kernel {number}</a></b>")?;
            write!(f, "<pre>{}</pre><p>", Text(description))?;
            let sites: BTreeSet<&Site> = origins.iter().map(|origin| &origin.site).collect();
            sites.into_iter().try_for_each(|site| write!(f, "{} ", self.site(site)))?;
            routines
                .iter()
                .try_for_each(|routine| write!(f, "&middot; <a href=#g{id}r{routine}>routine {routine}</a> "))?;
            write!(f, "</p>")?;
            list(f, "", unfused)?;
            writeln!(f, "</div>")?;
        }
        writeln!(f, "<h3 id=g{id}r>Code</h3>")?;
        for (number, routine) in listing.routines.iter().enumerate() {
            write!(f, "<div class=routine id=g{id}r{number}><b>routine {number}</b>")?;
            let forms = [
                ("kernel IR", &routine.kernel_ir),
                ("Cranelift IR", &routine.cranelift_ir),
                ("disassembly", &routine.disassembly),
            ];
            for (name, text) in forms {
                write!(f, "<details><summary>{name}</summary><pre>{}</pre></details>", Text(text))?;
            }
            writeln!(f, "</div>")?;
        }
        Ok(())
    }
}

impl Display for View<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (id, signature) = (self.id, &self.part.graph.signature);
        write!(f, "<section id=g{id}><h2>{}</h2><p>{}", Text(&self.part.title), Text(self.part.summary()))?;
        write!(f, " &middot; <a href=#g{id}s>source lines</a>")?;
        if self.part.listing().is_some() {
            write!(f, " &middot; <a href=#g{id}k>kernels</a> &middot; <a href=#g{id}r>code</a>")?;
        }
        list(
            f,
            "</p><h3>Guards</h3>",
            &[vec![signature.show()], signature.show_guards(), signature.show_narrowings().collect()].concat(),
        )?;
        self.drawing(f)?;
        self.source_lines(f)?;
        self.kernels_and_code(f)?;
        if let (Some(schedule), Some(program)) = (self.part.gpu_schedule(), &self.part.gpu) {
            write!(f, "<h3>Kernels for a GPU</h3><pre>{}</pre>", Text(schedule))?;
            writeln!(f, "<details><summary>PTX</summary><pre>{}</pre></details>", Text(program.show_modules()))?;
        }
        writeln!(f, "</section>")
    }
}

/// A stranger's artifact names the files, so only Rust source under the current folder is read.
fn quotable_lines(path: &Path) -> Vec<String> {
    let is_below = path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    let is_quotable = is_below && path.extension().is_some_and(|extension| extension == "rs") && path.is_file();
    let text = is_quotable.then(|| std::fs::read_to_string(path).ok()).flatten().unwrap_or_default();
    text.lines().map(String::from).collect()
}
