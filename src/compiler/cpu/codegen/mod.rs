//! From nests to machine code.
//!
//! A nest is first laid out: its rows in [`runs`], and its lanes in scalar and vector [`passes`]. Cranelift then
//! compiles the routine: its loops, its index arithmetic, and scalar and 128-bit code for every target. It has no wider
//! vectors, so for AVX2 and AVX-512 a small assembler renders each vector pass, and the routine calls that.

mod arithmetic;
mod emitter;
mod folds;
mod interior;
mod layout;
mod legalize;
mod narrow;
mod passes;
mod place;
mod routine;
mod runs;
mod scalar;
mod scans;
mod shuffles;
mod strip;
mod vector;
mod wide;

use cranelift_codegen::Context;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::isa::{self, OwnedTargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_frontend::FunctionBuilderContext;
use layout::Layout;
use passes::{Kind, Pass, Passes};
pub(crate) use place::place;
use rustc_hash::FxHashMap;
use vector::Vectors;
use wide::{WideLoop, WideLoops};

use crate::base::observe::stage;
use crate::base::{Expr, Result, ensure, error};
use crate::compiler::kernel::{Dialect, Nest};
use crate::program::cpu::{Import, ImportId, MachineCode, Routine, RoutineId, Target};

/// Each piece of code starts on a cache line, which also aligns its constants.
const CODE_ALIGNMENT: usize = 64;

/// The code of one program, as it grows.
pub(super) struct Codegen {
    target: Target,
    isa: OwnedTargetIsa,
    context: Context,
    builder_context: FunctionBuilderContext,
    compiled: FxHashMap<(Nest, Setting), Compiled>,
    code: Vec<u8>,
    routines: Vec<Routine>,
    imports: Imports,
    /// Each routine as text, if that is wanted.
    texts: Option<Vec<RoutineText>>,
}

/// What a nest's code may know of where its operands are.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Setting {
    /// For each operand, whether it is in cache whenever the nest runs.
    pub is_resident: Vec<bool>,
    /// Whether no two operands share memory, so that doing a lane again changes nothing.
    pub can_repeat: bool,
}

/// What a nest has become.
#[derive(Clone)]
pub(super) struct Compiled {
    pub routine: RoutineId,
    /// Roughly what one lane costs, in operations on one lane of a wide vector.
    pub cost: i64,
    pub columns: Expr,
    /// Whether it can do some of a row's columns without the others.
    pub is_divisible: bool,
}

/// A routine at each step of its way.
pub(crate) struct RoutineText {
    pub kernel_ir: String,
    pub cranelift_ir: String,
    pub disassembly: String,
}

/// The runtime's functions that have been asked for. This is the only way to call one, so none can be
/// missing from the program's list.
#[derive(Default)]
struct Imports(Vec<Import>);

impl Imports {
    pub fn id(&mut self, import: Import) -> ImportId {
        ImportId::new(crate::base::intern(&mut self.0, import))
    }
}

impl Codegen {
    pub fn new(target: Target) -> Result<Codegen> {
        Ok(Codegen {
            target,
            isa: isa_of(target)?,
            context: Context::new(),
            builder_context: FunctionBuilderContext::new(),
            compiled: FxHashMap::default(),
            code: Vec::new(),
            routines: Vec::new(),
            imports: Imports::default(),
            texts: None,
        })
    }

    /// The code, and the text of each routine if that was wanted.
    pub fn finish(self) -> (MachineCode, Vec<RoutineText>) {
        let code =
            MachineCode { target: self.target, imports: self.imports.0, bytes: self.code, routines: self.routines };
        (code, self.texts.unwrap_or_default())
    }

    pub fn import(&mut self, import: Import) -> ImportId {
        self.imports.id(import)
    }

    pub fn with_texts(self) -> Codegen {
        Codegen { texts: Some(Vec::new()), ..self }
    }

    pub fn dialect(&self) -> Dialect {
        if self.target == Target::X86_64V2 { Dialect::Unfused } else { Dialect::Portable }
    }

    pub fn routine(&mut self, nest: &Nest, setting: Setting) -> Result<Compiled> {
        let key = (nest.clone(), setting);
        if let Some(compiled) = self.compiled.get(&key) {
            return Ok(compiled.clone());
        }
        let _stage = stage!("codegen");
        let Setting { is_resident, can_repeat } = &key.1;
        let layout = Layout::of(nest, is_resident.len(), *can_repeat, Vectors::of(self.target));
        let (wide, strip_entry) = self.wide_loops(&layout, is_resident)?;

        self.context.clear();
        let builder = cranelift_frontend::FunctionBuilder::new(&mut self.context.func, &mut self.builder_context);
        routine::build(builder, &*self.isa, self.target, &layout, &wide, &mut self.imports);
        let cranelift_ir = self.texts.as_ref().map(|_| self.context.func.display().to_string());
        self.context.set_disasm(self.texts.is_some());
        let compiled = self.context.compile(&*self.isa, &mut ControlPlane::default());
        let compiled = compiled.map_err(|failure| error!(Compile, "Cranelift refused a loop: {:?}", failure.inner))?;
        ensure!(compiled.buffer.relocs().is_empty(), Compile, "the code for {} would call by address", self.target);

        if let (Some(texts), Some(cranelift_ir)) = (&mut self.texts, cranelift_ir) {
            let parts =
                compiled.vcode.clone().into_iter().chain(wide.iter().flatten().flatten().map(WideLoop::disassemble));
            texts.push(RoutineText { kernel_ir: nest.to_string(), cranelift_ir, disassembly: parts.collect() });
        }

        let bytes = compiled.code_buffer().to_vec();
        let entry = self.append(&bytes);
        ensure!(self.code.len() <= u32::MAX as usize, Limit, "a program has at most 4 GiB of code");
        self.routines.push(Routine { entry: entry as u32, strip: strip_entry as u32, columns: layout.columns });
        let compiled = Compiled {
            routine: RoutineId::new(self.routines.len() - 1),
            cost: layout.all_passes().last().map_or(0, Passes::cost) as i64,
            columns: layout.column_count().clone(),
            is_divisible: layout.is_divisible,
        };
        self.compiled.insert(key, compiled.clone());
        Ok(compiled)
    }

    /// For each of the layout's passes, its wide loop if it has one. Also gives the entry of the first.
    fn wide_loops(&mut self, layout: &Layout, is_resident: &[bool]) -> Result<(Vec<WideLoops>, usize)> {
        let (width, mut all, mut first_entry) = (Vectors::of(self.target), Vec::new(), None);
        // The operands after those are buffers.
        let is_resident = |operand: usize| is_resident.get(operand).is_none_or(|&is_there| is_there);
        let partials = layout.across.as_ref().map(|across| across.buffers[0].operand);
        for passes in layout.all_passes() {
            let mut render = |pass: &Pass| match &pass.kind {
                Kind::Vector(body) if width != Vectors::Narrow => {
                    let resident: Vec<usize> =
                        pass.strip.accesses().map(|own| own.operand).filter(|&own| is_resident(own)).collect();
                    let wide = wide::render(passes, &pass.strip, body, layout.runs.symbol, &resident, partials, width)?;
                    let entry = self.append(&wide.code) + wide.entry;
                    Ok(Some(WideLoop { distance: entry - *first_entry.get_or_insert(entry), ..wide }))
                }
                _ => Ok(None),
            };
            all.push(passes.list.iter().map(&mut render).collect::<Result<_>>()?);
        }
        Ok((all, first_entry.unwrap_or(0)))
    }

    fn append(&mut self, bytes: &[u8]) -> usize {
        let start = self.code.len().next_multiple_of(CODE_ALIGNMENT);
        self.code.resize(start, 0);
        self.code.extend_from_slice(bytes);
        start
    }
}

/// The triple names an instruction set only. The code uses no system's services, so it runs on any.
fn isa_of(target: Target) -> Result<OwnedTargetIsa> {
    let failed = |cause: &dyn std::fmt::Display| error!(Compile, "Cranelift cannot build for {target}: {cause}");
    let mut flags = settings::builder();
    let verify = if cfg!(debug_assertions) { "true" } else { "false" };
    let settings = [
        ("opt_level", "speed"),
        ("enable_verifier", verify),
        ("unwind_info", "false"),
        // A frame of more than a page could otherwise step over the stack's guard. The probes are inline, since the
        // code may call nothing by address.
        ("enable_probestack", "true"),
        ("probestack_strategy", "inline"),
    ];
    for (name, value) in settings {
        flags.set(name, value).map_err(|cause| failed(&cause))?;
    }
    let triple = if target == Target::Aarch64 { "aarch64-unknown-linux-gnu" } else { "x86_64-unknown-linux-gnu" };
    let mut isa = isa::lookup_by_name(triple).map_err(|cause| failed(&cause))?;
    if target != Target::Aarch64 {
        isa.enable(&target.to_string()).map_err(|cause| failed(&cause))?;
    }
    if matches!(target, Target::X86_64V3 | Target::X86_64V4) {
        // The preset leaves this one out, and without it Cranelift uses neither VEX encodings nor FMA.
        isa.enable("has_avx").map_err(|cause| failed(&cause))?;
    }
    isa.finish(settings::Flags::new(flags)).map_err(|cause| failed(&cause))
}
