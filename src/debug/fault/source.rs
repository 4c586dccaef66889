//! A case as a Rust test, in public ops.

use std::collections::BTreeMap;

use super::case::Case;
use crate::base::observe::printable;
use crate::base::{Array, Atom, Blocked, DType, Device, Expr, List, Result, Scalar, Symbol, with_element};
use crate::graph::{BinaryOp, Block, ConstantId, Node, Op, ReduceOp, Type, UnaryOp};
use crate::tensor::Tensor;

const INDENT: &str = "    ";

pub(super) fn test(case: &Case, fault: &str, compiler: &str) -> Result<String> {
    let mut writer = Writer { case, lines: Vec::new(), values: 0, constants: BTreeMap::new() };
    writer.symbols(2);
    writer.block(case.body(), 2, &|number| format!("x[{number}]"));
    let mut set_up = Vec::new();
    for (id, name) in &writer.constants {
        set_up.push(format!(
            "let {name} = {};",
            tensor(&case.graph.constants[id.index()].value()?.to_dense()?, id.index())?
        ));
    }
    set_up.push("let inputs: Vec<Tensor> = vec![".into());
    for (number, (input, spec)) in case.inputs.iter().zip(&case.graph.signature.arguments.tensors).enumerate() {
        let dynamic: Vec<usize> =
            (0..spec.ty.rank()).filter(|&axis| spec.ty.shape[axis].as_const().is_none()).collect();
        let mark = if dynamic.is_empty() { String::new() } else { format!(".mark_dynamic({dynamic:?})") };
        set_up.push(format!("{INDENT}{}{mark},", tensor(input, number)?));
    }
    set_up.push("];".into());
    if case.device() != Device::Cpu {
        set_up.push(format!("let inputs = inputs.to(Device::{:?});", case.device()));
    }
    let (parameters, arguments) = if case.sizes.is_empty() {
        ("x: &Vec<Tensor>", "&inputs")
    } else {
        set_up.push(format!(
            "let sizes = {}.map(Dim::from).to_vec();",
            List(case.sizes.iter().map(|&size| integer(size)))
        ));
        ("x: &Vec<Tensor>, n: &Vec<Dim>", "(&inputs, &sizes)")
    };
    let (fault, set_up, body) =
        (printable(fault).replace('\n', "\n// "), set_up.join("\n    "), writer.lines.join("\n"));
    Ok(format!(
        "// Written by tracekiln's minifier, since {fault}

use tracekiln::prelude::*;

#[test]
#[allow(unused, clippy::all)]
fn reproduction() -> Result<()> {{
    {set_up}
    let function = |{parameters}| {{
{body}
    }};
    let compiler = {compiler};
    compiler.compile(function).verify({arguments})?;
    Ok(())
}}
"
    ))
}

/// Tensors of the same type as `like` that take one call to make, each with that call.
pub(super) fn stock_tensors(like: &Array, seed: usize) -> Vec<(String, Array)> {
    let (dims, dtype) = (like.shape(), like.dtype());
    let ty = format!("{}, DType::{dtype:?}", shape(&Type::of(like).shape));
    let stock = [
        (format!("Tensor::randn({ty}, {seed})"), Tensor::randn(dims, dtype, seed)),
        (format!("Tensor::ones({ty})"), Tensor::ones(dims, dtype)),
        (format!("Tensor::zeros({ty})"), Tensor::zeros(dims, dtype)),
    ];
    stock.into_iter().filter_map(|(call, tensor)| Some((call, tensor.into_array().ok()?.to_dense().ok()?))).collect()
}

fn tensor(array: &Array, seed: usize) -> Result<String> {
    if let Some((call, _)) = stock_tensors(array, seed).into_iter().find(|(_, stock)| stock.is_identical(array)) {
        return Ok(call);
    }
    let (dtype, written) = (array.dtype(), array.dtype().widened());
    let values: Vec<String> = with_element!(dtype, T => array.values::<T>()?.iter().map(|&value| number(Scalar::of(value), written)).collect());
    let narrowing = if written == dtype { String::new() } else { format!(".cast(DType::{dtype:?})") };
    Ok(format!("Tensor::from_vec::<{written}>(vec!{}, {}){narrowing}", List(&values), shape(&Type::of(array).shape)))
}

/// A literal that reads back exactly, where `dtype` is known from its context.
fn number(value: Scalar, dtype: DType) -> String {
    match value.to::<f64>() {
        _ if !dtype.is_float() => value.to_string(),
        float if float.is_nan() => format!("{dtype}::NAN"),
        f64::INFINITY => format!("{dtype}::INFINITY"),
        f64::NEG_INFINITY => format!("{dtype}::NEG_INFINITY"),
        float if dtype == DType::F32 => format!("{:?}", float as f32),
        float => format!("{float:?}"),
    }
}

fn integer(value: i64) -> String {
    if i32::try_from(value).is_ok() { value.to_string() } else { format!("{value}i64") }
}

/// An integer or a `Dim`.
fn size(size: &Expr) -> String {
    size.as_const().map_or_else(|| dim(size), integer)
}

fn dim(size: &Expr) -> String {
    let atom = |atom: &Atom| match atom {
        Atom::Var { symbol: Symbol::Size(id) | Symbol::Loop(id) | Symbol::Loaded(id), .. } => format!("n{id}"),
        Atom::Div(a, b) => format!("(({}) / ({}))", dim(a), dim(b)),
        Atom::Min(a, b) => format!("Dim::min({}, {})", dim(a), dim(b)),
        Atom::Max(a, b) => format!("Dim::max({}, {})", dim(a), dim(b)),
    };
    let Expr::Sum(terms) = size else { return format!("Dim::from({})", self::size(size)) };
    let terms = terms.iter().map(|term| {
        let coefficient = (term.coefficient != 1 || term.factors.is_empty()).then(|| integer(term.coefficient));
        term.factors.iter().map(atom).chain(coefficient).collect::<Vec<_>>().join(" * ")
    });
    terms.collect::<Vec<_>>().join(" + ")
}

fn shape(sizes: &[Expr]) -> String {
    match sizes {
        [] => "()".into(),
        _ if sizes.iter().all(|size| size.as_const().is_some()) => List(sizes.iter().map(size)).to_string(),
        _ => List(sizes.iter().map(dim)).to_string(),
    }
}

struct Writer<'a> {
    case: &'a Case,
    lines: Vec<String>,
    /// How many have been named.
    values: usize,
    constants: BTreeMap<ConstantId, String>,
}

impl Writer<'_> {
    /// A statement for each symbol that is given or has a formula.
    fn symbols(&mut self, depth: usize) {
        let (signature, indent) = (&self.case.graph.signature, INDENT.repeat(depth));
        let given = (0..signature.symbols.len()).map(|id| Some(format!("n[{id}]")));
        let values = given.chain(signature.derived.iter().map(|derived| derived.formula.as_ref().map(dim)));
        self.lines
            .extend(values.enumerate().filter_map(|(id, value)| Some(format!("{indent}let n{id} = {};", value?))));
    }

    /// A statement for each op, then the list of the outputs.
    fn block(&mut self, block: &Block, depth: usize, input: &dyn Fn(usize) -> String) {
        let (indent, mut names) = (INDENT.repeat(depth), Vec::<String>::new());
        for node in &block.nodes {
            let operands: Vec<String> = node.inputs.iter().map(|id| names[id.index()].clone()).collect();
            let name = match &node.op {
                Op::Input(number) => input(*number as usize),
                Op::Constant(id) => self.constants.entry(*id).or_insert_with(|| format!("c{}", id.0)).clone(),
                Op::Result(number) => format!("{}[{number}]", operands[0]),
                _ => self.statement(node, &operands, depth),
            };
            names.push(name);
        }
        self.lines.push(format!(
            "{indent}vec!{}",
            List(block.outputs.iter().map(|id| format!("{}.clone()", names[id.index()])))
        ));
    }

    /// Returns the name of its value.
    fn statement(&mut self, node: &Node, operands: &[String], depth: usize) -> String {
        let (indent, name) = (INDENT.repeat(depth), format!("v{}", self.values));
        let ty = node.show_type(&self.case.graph.signature.symbol_names());
        self.values += 1;
        self.lines.push(format!("{indent}// {ty}, from {}", node.origin));
        match &node.op {
            Op::Cond(branches) => {
                self.lines.push(format!("{indent}let {name} = cond(&{}, || {{", operands[0]));
                for (branch, end) in branches.iter().zip(["}, || {", "});"]) {
                    self.block(branch, depth + 1, &|number| operands[number + 1].clone());
                    self.lines.push(format!("{indent}{end}"));
                }
            }
            Op::While(body) => {
                let (carried, state) = (body.outputs.len(), format!("{name}_state"));
                let first = List(operands[..carried].iter().map(|operand| format!("{operand}.clone()")));
                self.lines.push(format!("{indent}let {name} = while_loop(vec!{first}, |s| s[0].clone(), |{state}| {{"));
                let input = |number: usize| {
                    if number + 1 < carried { format!("{state}[{}]", number + 1) } else { operands[number + 1].clone() }
                };
                self.block(body, depth + 1, &input);
                self.lines.push(format!("{indent}}}).split_off(1);"));
            }
            Op::ReadSize(size) => {
                let ((min, max), value) = (size.range(), &operands[0]);
                let read = format!("(&{value} - {}).to_dim(0..={}) + {}", integer(min), max - min, integer(min));
                self.lines.push(format!("{indent}let {} = {read};", dim(size)));
            }
            // The ops that need it require it again.
            Op::Require(_) => {}
            _ => self.lines.push(format!("{indent}let {name} = {};", call(node, operands))),
        }
        name
    }
}

/// The public call that does what the node does.
fn call(node: &Node, operands: &[String]) -> String {
    let [a, b, c] = [0, 1, 2].map(|number| operands.get(number).map_or("", String::as_str));
    let (dtype, name, all) =
        (node.ty.dtype, node.op.name(), List(operands.iter().map(|operand| format!("&{operand}"))));
    match &node.op {
        Op::Literal(_, value) => {
            format!("Tensor::scalar::<{}>({}).cast(DType::{dtype:?})", dtype.widened(), number(*value, dtype.widened()))
        }
        Op::Size(value) => format!("Tensor::full((), {}, DType::I64)", size(value)),
        Op::Iota(len) => format!("Tensor::arange(0, {}, DType::I64)", size(len)),
        Op::Unary(UnaryOp::Neg) => format!("-&{a}"),
        Op::Unary(UnaryOp::Not) => format!("!&{a}"),
        Op::Unary(_) => format!("{a}.{name}()"),
        Op::Binary(op) => match (op, operator(*op)) {
            (_, Some(operator)) => format!("&{a} {operator} &{b}"),
            (BinaryOp::FloorDiv, _) => format!("{a}.floor_divide(&{b})"),
            _ => format!("{a}.{name}(&{b})"),
        },
        Op::Compare(_) => format!("{a}.{name}(&{b})"),
        Op::Select => format!("{a}.where_cond(&{b}, &{c})"),
        Op::Check(_) => format!("{a}.clone()"),
        Op::Cast(_) => format!("{a}.cast(DType::{dtype:?})"),
        Op::Reshape(sizes) => format!("{a}.reshape({})", shape(sizes)),
        Op::Permute(order) if order.is_empty() => format!("{a}.clone()"),
        Op::Permute(order) => format!("{a}.permute({order:?})"),
        Op::Broadcast(sizes) => format!("{a}.expand({})", shape(sizes)),
        Op::Slice { axis, start, len, step: 1 } => format!("{a}.narrow({axis}, {}, {})", size(start), size(len)),
        Op::Slice { axis, start, len, step } => {
            let reach = ((len - 1) * step.abs() + 1).greater(&Expr::ZERO);
            let (lowest, flip) =
                if *step > 0 { (start.clone(), String::new()) } else { (start - &reach + 1, format!(".flip({axis})")) };
            format!("{a}.slice({axis}, {}, {}, {}){flip}", size(&lowest), size(&(&lowest + &reach)), step.abs())
        }
        Op::Window { axis, count, size: within, step, dilation } => {
            let span = (within - 1) * *dilation + 1;
            let (reach, span) = (size(&((count - 1) * *step + &span)), size(&span));
            let windows = format!("{a}.narrow({axis}, 0, {reach}).unfold({axis}, {span}, {step})");
            format!("{windows}.slice(-1, 0, {span}, {dilation}).movedim(-1, {})", axis + 1)
        }
        Op::Pad { axis, before, after, fill } => {
            let mut widths = vec![Expr::ZERO; 2 * (node.ty.rank() - 1 - axis)];
            widths.extend([before.clone(), after.clone()]);
            format!("{a}.pad({}, PadMode::Constant({}))", shape(&widths), number(*fill, DType::F64))
        }
        Op::Concat { axis } => format!("Tensor::cat(&{all}, {axis})"),
        Op::Reduce { op: ReduceOp::Sum | ReduceOp::Prod, axis } => {
            format!("{a}.{name}_keepdim({axis}).cast(DType::{dtype:?})")
        }
        Op::Reduce { axis, .. } => format!("{a}.a{name}_keepdim({axis})"),
        Op::Scan { op, axis } => match op {
            BinaryOp::Maximum | BinaryOp::Or => format!("{a}.cummax({axis}).0"),
            BinaryOp::Minimum | BinaryOp::And => format!("{a}.cummin({axis}).0"),
            BinaryOp::LogAddExp => format!("{a}.logcumsumexp({axis})"),
            BinaryOp::Mul => format!("{a}.cumprod({axis}).cast(DType::{dtype:?})"),
            _ => format!("{a}.cumsum({axis}).cast(DType::{dtype:?})"),
        },
        Op::Sort { count, descending } => format!("{a}.topk({}, -1, {descending}).1", size(count)),
        Op::Search { right } => format!("{a}.searchsorted(&{b}, {right})"),
        Op::Contract(_) => format!("{a}.matmul(&{b})"),
        // No public op takes a matrix's words, so other values in the same kind of blocks stand in for them.
        Op::Widen(Blocked { quantization, rows, depth }) => {
            format!("Tensor::randn([{rows}, {depth}], DType::F32, 0).quantize(tracekiln::Quantization::{quantization})")
        }
        Op::Gather { axis } => format!("{a}.gather({axis}, &{b})"),
        Op::Scatter { axis, combine: None } => format!("{a}.scatter({axis}, &{b}, &{c})"),
        Op::Scatter { axis, combine: Some(op) } => {
            let reduction = match op {
                BinaryOp::Maximum | BinaryOp::Or => "Amax",
                BinaryOp::Minimum | BinaryOp::And => "Amin",
                BinaryOp::Mul => "Prod",
                _ => "Sum",
            };
            format!("{a}.scatter_reduce({axis}, &{b}, &{c}, Reduction::{reduction}, true)")
        }
        Op::Call { name, .. } => {
            format!("Builtin::named({name:?}).and_then(|op| op.call::<Vec<Tensor>>(&{all})).unwrap()")
        }
        Op::Input(_)
        | Op::Constant(_)
        | Op::Result(_)
        | Op::Cond(_)
        | Op::While(_)
        | Op::ReadSize(_)
        | Op::Require(_) => unreachable!("they are no call"),
    }
}

fn operator(op: BinaryOp) -> Option<&'static str> {
    use BinaryOp::*;
    let operators =
        [(Add, "+"), (Sub, "-"), (Mul, "*"), (Div, "/"), (Remainder, "%"), (And, "&"), (Or, "|"), (Xor, "^")];
    operators
        .into_iter()
        .chain([(ShiftLeft, "<<"), (ShiftRight, ">>")])
        .find(|(own, _)| *own == op)
        .map(|(_, sign)| sign)
}
