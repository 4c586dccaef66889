//! `explain`: what the compiler made of a function.

mod layout;
mod page;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Profile;
use crate::aot::AotFunction;
use crate::base::{Result, write_atomically};
use crate::call::Executable;
use crate::compiler::cpu::{self, KernelListing, Listing};
use crate::graph::Graph;
use crate::jit::{Compiled, Signature};
use crate::program::cpu::{Program, Target};
use crate::program::cuda;
use crate::tensor::attempt;

/// A function's graphs, breaks, guards, recompiles and kernels, each with its line of source, and why ops were not
/// fused. It prints as text, and the alternate form, `{:#}`, has each graph's nodes too.
#[derive(Default)]
pub struct Explanation {
    pub(crate) title: String,
    pub(crate) parts: Vec<Part>,
    pub(crate) recompiles: Vec<String>,
    /// Graph breaks, and why calls ran eagerly.
    pub(crate) breaks: Vec<String>,
    pub(crate) profile: Option<Profile>,
}

/// One graph.
pub(crate) struct Part {
    title: String,
    graph: Arc<Graph>,
    /// `None` for a back end other than the native one.
    listing: Option<Result<Listing>>,
    /// Its code for a GPU, if it has any.
    pub gpu: Option<Arc<cuda::Program>>,
}

impl Part {
    /// With a `target`, the graph must have had its passes.
    pub fn new(title: String, graph: Arc<Graph>, target: Option<Target>) -> Part {
        Part { title, listing: target.map(|target| cpu::list(&graph, target)), graph, gpu: None }
    }

    /// The variant, then its backward half if it has one.
    fn of_variant(title: String, executable: &Executable) -> impl Iterator<Item = Part> {
        let backward = executable.backward().map(|half| (format!("{title}, backward"), half));
        [(title, executable)].into_iter().chain(backward).map(|(title, Executable { compiled, .. })| {
            let program = compiled.any_program();
            let mut part = Part::new(title, compiled.graph().clone(), program.map(|own| own.code.target));
            part.gpu = compiled.gpu_code().any_program();
            // The function's own program has the tunings, if this version compiles the same code.
            if let (Some(Ok(listing)), Some(own)) = (&mut part.listing, program)
                && listing.program.code == own.code
            {
                listing.program = Program::clone(own);
            }
            part
        })
    }

    fn listing(&self) -> Option<&Listing> {
        self.listing.as_ref()?.as_ref().ok()
    }

    fn kernels(&self) -> Vec<KernelListing<'_>> {
        self.listing().map_or(Vec::new(), |listing| listing.kernels(&self.graph))
    }

    /// The description of each of the CPU's kernels, or of the GPU's if it runs only there.
    fn descriptions(&self) -> Vec<String> {
        match &self.gpu {
            Some(program) if self.listing.is_none() => program.show_kernels(&self.graph.signature.symbol_names()),
            _ => self.kernels().into_iter().map(|kernel| kernel.description).collect(),
        }
    }

    fn gpu_schedule(&self) -> Option<String> {
        let program = self.gpu.as_ref()?;
        Some(format!("on {}:\n{}", program.code.gpu, program.show_schedule(&self.graph).trim_end()))
    }

    fn summary(&self) -> String {
        let nodes = counted(self.graph.every_node().len(), "node");
        let for_gpu =
            self.gpu.as_ref().map(|own| format!("in {}, for {}", counted(own.kernels().len(), "kernel"), own.code.gpu));
        match (&self.listing, for_gpu) {
            (None, None) => format!("{nodes}, with no native code"),
            (None, Some(for_gpu)) => format!("{nodes} {for_gpu}"),
            (Some(Err(error)), _) => format!("{nodes}, which fail to compile: {error}"),
            (Some(Ok(Listing { program, .. })), for_gpu) => {
                let (kernels, more) =
                    (counted(program.kernels().len(), "kernel"), for_gpu.map(|own| format!(", and {own}")));
                format!("{nodes} in {kernels}, for {}{}", program.code.target, more.unwrap_or_default())
            }
        }
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl<S: Signature> Compiled<'_, S> {
    /// What calls have compiled so far, and why.
    ///
    /// ```
    /// use tracekiln::prelude::*;
    ///
    /// let f = compile(|x: &Tensor| x.matmul(&x.exp()));
    /// f.call(&Tensor::ones([8, 8], DType::F32))?;
    /// let explanation = f.explain().to_string();
    /// assert!(explanation.contains("a product needs its whole right-hand matrix first"));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn explain(&self) -> Explanation {
        let (recompiles, fallbacks) = self.events();
        let (mut parts, mut breaks) = (Vec::new(), Vec::new());
        for (number, (executable, then)) in self.graphs().enumerate() {
            parts.extend(Part::of_variant(format!("graph {number}"), executable));
            breaks.extend(then.map(|then| format!("graph {number} ends, since {then}")));
        }
        breaks.extend(fallbacks);
        Explanation { title: "a compiled function".into(), parts, recompiles, breaks, profile: None }
    }
}

impl AotFunction {
    /// Like [`Compiled::explain`], for each variant.
    pub fn explain(&self) -> Explanation {
        let parts =
            self.executables().enumerate().flat_map(|(number, own)| Part::of_variant(format!("variant {number}"), own));
        Explanation { title: "a compiled function".into(), parts: parts.collect(), ..Explanation::default() }
    }
}

impl Explanation {
    /// For each kernel of each graph, a line for its rows, then one for each stage. The text may change between
    /// versions.
    pub fn kernels(&self) -> Vec<String> {
        self.parts.iter().flat_map(Part::descriptions).collect()
    }

    /// Adds a profile to the report.
    #[must_use]
    pub fn with_profile(self, profile: Profile) -> Explanation {
        Explanation { profile: Some(profile), ..self }
    }

    /// Writes it as one self-contained HTML page, with the graphs drawn and each kernel's code. The page quotes the
    /// lines of source that it finds in `.rs` files under the current folder.
    #[track_caller]
    pub fn save_report(&self, path: impl AsRef<Path>) -> Result<()> {
        attempt("save_report", || write_atomically(path.as_ref(), |out| write!(out, "{}", page::Page(self))))
    }

    fn summary(&self) -> String {
        let kernels = self.kernels().len();
        let counts = [
            (self.parts.len(), "graph"),
            (kernels, "kernel"),
            (self.breaks.len(), "break"),
            (self.recompiles.len(), "recompile"),
        ];
        counts.map(|(count, noun)| counted(count, noun)).join(", ")
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary())?;
        if self.parts.is_empty() && self.breaks.is_empty() {
            f.write_str(": call the function first")?;
        }
        self.breaks.iter().try_for_each(|line| write!(f, "\nbreak: {line}"))?;
        self.recompiles.iter().try_for_each(|line| write!(f, "\nrecompile: {line}"))?;
        for part in &self.parts {
            let signature = &part.graph.signature;
            write!(f, "\n\n{}: {}\n  {}", part.title, part.summary(), signature.show())?;
            signature.show_guards().iter().try_for_each(|guard| write!(f, "\n  guard {guard}"))?;
            signature.show_narrowings().try_for_each(|narrowing| write!(f, "\n  {narrowing}"))?;
            // A model's layers make the same kernels over and over.
            let (kernels, mut firsts) = (part.kernels(), FxHashMap::default());
            let paragraphs = kernels.iter().map(|kernel| {
                match *firsts.entry((&kernel.description, &kernel.origins)).or_insert(kernel.number) {
                    first if first == kernel.number => kernel.to_string(),
                    first => format!("kernel {}, like kernel {first}", kernel.number),
                }
            });
            let nodes = f.alternate().then(|| part.graph.to_string());
            paragraphs
                .chain(part.gpu_schedule())
                .chain(nodes)
                .try_for_each(|text| write!(f, "\n  {}", text.replace('\n', "\n  ")))?;
        }
        self.profile.iter().try_for_each(|profile| write!(f, "\n\n{profile}"))
    }
}

impl fmt::Debug for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Explanation").field(&self.summary()).finish()
    }
}
