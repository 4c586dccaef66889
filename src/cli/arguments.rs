//! From the files and sizes on the command line to the arguments of a graph.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::options::Given;
use super::{made_up, npy};
use crate::aot::AotFunction;
use crate::aot::ports::{self, input_names};
use crate::base::{Array, Device, Error, Expr, List, Result, TELLING_BYTES, bail, describe_start, ensure, error};
use crate::call::Executable;
use crate::checkpoint::{read_safetensors, starts_as_safetensors};
use crate::graph::{Graph, Signature, Token, Type};
use crate::tensor::tree::Snapshot;

/// What the user has given.
pub(super) struct Supplied {
    /// Each tensor, with its name if its file has names, and where it came from.
    tensors: Vec<(Option<String>, Array, String)>,
    sizes: BTreeMap<String, i64>,
    device: Device,
}

/// What to do for a tensor or a size that was not given.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Missing {
    Refuse,
    MakeUp,
}

/// A tensor for each of a graph's arguments and globals, and a value for each of its symbols.
pub(super) struct Bound {
    pub tensors: Vec<Array>,
    pub sizes: Vec<i64>,
}

impl Supplied {
    pub fn read(given: &Given) -> Result<Supplied> {
        let mut tensors = Vec::new();
        for path in &given.inputs {
            tensors
                .extend(read_tensors(path)?.into_iter().map(|(name, array)| (name, array, path.display().to_string())));
        }
        Ok(Supplied { tensors, sizes: given.sizes.iter().cloned().collect(), device: given.device })
    }

    /// No tensors, and these values of the signature's symbols.
    pub fn at_sizes(&self, signature: &Signature, values: &[i64]) -> Supplied {
        let sizes = signature.symbols.iter().zip(values).map(|(symbol, &value)| (symbol.name.clone(), value));
        Supplied { tensors: Vec::new(), sizes: sizes.collect(), device: self.device }
    }

    pub fn is_empty(&self) -> bool {
        self.tensors.is_empty() && self.sizes.is_empty()
    }

    /// `hidden` is the tensors of the graph's globals, if they are known. They come last.
    pub fn bind(
        &self,
        graph: &Graph,
        model_inputs: Option<&[String]>,
        hidden: Vec<Array>,
        missing: Missing,
    ) -> Result<Bound> {
        let (signature, mut names) = (&graph.signature, graph.signature.arguments.paths_of("args", &Token::Tensor));
        let (numbers, listed): (Vec<usize>, Vec<String>) =
            input_names(&names[..names.len().saturating_sub(hidden.len())], model_inputs).into_iter().unzip();
        let mut tensors = vec![None; listed.len()];
        for ((number, given), name) in numbers.into_iter().zip(self.in_order(&listed)?).zip(listed) {
            (tensors[number], names[number]) = (given, name);
        }
        tensors.extend(hidden.into_iter().map(Some));
        let mut sizes = self.named_sizes(signature)?;
        for ((spec, name), given) in signature.arguments.tensors.iter().zip(&names).zip(&tensors) {
            let wanted = spec.ty.show(&signature.symbol_names());
            let Some(given) = given else {
                ensure!(missing == Missing::MakeUp, Argument, "no input was given for {name}, which is {wanted}");
                continue;
            };
            let mut fits = (given.dtype(), given.shape().len()) == (spec.ty.dtype, spec.ty.rank());
            for (size, &actual) in spec.ty.shape.iter().zip(given.shape()) {
                fits &= match size.solve_for(actual as i64) {
                    Some((id, value)) if id < sizes.len() => *sizes[id].get_or_insert(value) == value,
                    _ => size.as_const().is_none_or(|size| size == actual as i64),
                };
            }
            let settled = signature
                .symbols
                .iter()
                .zip(&sizes)
                .filter_map(|(own, value)| Some(format!("{} = {}", own.name, (*value)?)));
            let settled: String = settled.map(|size| format!(", {size}")).collect();
            ensure!(fits, Guard, "{name} is {}, but the function takes {wanted}{settled}", Type::of(given).show(&[]));
        }
        for (symbol, value) in signature.symbols.iter().zip(&sizes) {
            let (name, range) = (&symbol.name, symbol.min..=symbol.max);
            match value {
                Some(value) if !range.contains(value) => bail!(Guard, "{name} is {value}, which is outside {range:?}"),
                None if missing == Missing::Refuse => bail!(Argument, "no input gives the size {name}; pass --size"),
                _ => {}
            }
        }
        made_up::call(graph, &sizes, &tensors).map(|(sizes, tensors)| Bound { tensors, sizes })
    }

    /// A name matches an argument's whole path, or else its end. Tensors with no name fill the gaps in turn.
    fn in_order(&self, names: &[String]) -> Result<Vec<Option<Array>>> {
        let (mut placed, mut unnamed) = (vec![None; names.len()], Vec::new());
        for (name, array, file) in &self.tensors {
            let is_whole = name.as_ref().is_some_and(|name| names.contains(name));
            let is_called = |own: &String| {
                name.as_ref()
                    .is_some_and(|name| if is_whole { own == name } else { own.ends_with(&format!(".{name}")) })
            };
            let matches: Vec<usize> = (0..names.len()).filter(|&number| is_called(&names[number])).collect();
            let is_alone = self.tensors.iter().filter(|(.., other)| other == file).count() == 1;
            match (name, &matches[..]) {
                (_, &[number]) => {
                    ensure!(
                        placed[number].replace(array.clone()).is_none(),
                        Argument,
                        "{} is given twice",
                        names[number]
                    );
                }
                (None, _) => unnamed.push((array, file)),
                (Some(_), []) if is_alone => unnamed.push((array, file)),
                (Some(name), _) => bail!(Argument, "{file} has {name:?}, which is not one of {}", List(names)),
            }
        }
        let mut gaps = placed.iter_mut().filter(|tensor| tensor.is_none());
        for (array, file) in unnamed {
            let too_many = || error!(Argument, "{file} is one input too many for {}", List(names));
            *gaps.next().ok_or_else(too_many)? = Some(array.clone());
        }
        Ok(placed)
    }

    fn named_sizes(&self, signature: &Signature) -> Result<Vec<Option<i64>>> {
        if let Some(unknown) = self.sizes.keys().find(|&name| signature.symbols.iter().all(|own| own.name != *name)) {
            bail!(Argument, "--size names {unknown:?}, but the dynamic sizes are {}", List(signature.given_names()));
        }
        Ok(signature.symbols.iter().map(|symbol| self.sizes.get(&symbol.name).copied()).collect())
    }

    /// A call of the variant, and the values of its symbols.
    pub fn call_of(
        &self,
        function: &AotFunction,
        executable: &Executable,
        missing: Missing,
    ) -> Result<(Snapshot, Vec<i64>)> {
        let globals = executable.globals.reads.iter().flat_map(|cell| cell.load().leaves.tensors.clone());
        let hidden = globals.map(|global| global.to(Device::Cpu).into_array()).collect::<Result<_>>()?;
        let Bound { tensors, sizes } =
            self.bind(executable.compiled.graph(), function.model_inputs(executable), hidden, missing)?;
        let value = |size: &Expr| size.evaluate_at(&sizes).ok_or_else(|| error!(Limit, "a size overflows"));
        let dims: Vec<i64> = executable.signature().arguments.dims.iter().map(value).collect::<Result<_>>()?;
        Ok((ports::arguments(executable.signature(), tensors, dims, self.device), sizes))
    }
}

/// A file's first bytes tell its format, whatever it is called. It is opened once, since it may be a pipe.
pub(super) fn read_tensors(path: &Path) -> Result<Vec<(Option<String>, Array)>> {
    let (failed, mut front) = (|cause| Error::io("read", path, cause), Vec::new());
    let mut file = File::open(path).map_err(failed)?;
    file.by_ref().take(TELLING_BYTES as u64).read_to_end(&mut front).map_err(failed)?;
    if let Some(rest) = front.strip_prefix(npy::MAGIC) {
        return Ok(vec![(None, npy::read(rest.chain(file)).map_err(|error| error.about(path.display()))?)]);
    }
    if !starts_as_safetensors(&front) {
        bail!(Format, "{} is neither .npy nor safetensors: {}", path.display(), describe_start(&front));
    }
    let tensors = read_safetensors(front.chain(file), path)?;
    tensors.into_iter().map(|(name, tensor)| Ok((Some(name), tensor.into_array()?))).collect()
}
