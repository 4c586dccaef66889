//! docs/ops.md is made from the table.

use std::collections::BTreeSet;
use std::fmt::Write;

use crate::answers::ANSWERS;
use crate::table::{self, aten, differences, options};

const INTRODUCTION: &str = "\
# Ops

<!-- Made from tests/ops/table by `UPDATE_DOCS=1 cargo test --test ops manual`. -->

Ops have PyTorch's names, meanings, broadcasting and promotion. Each is tested against PyTorch VERSION in value, shape,
dtype and in whether it is an error, at the default tolerances of `torch.testing.assert_close`: eagerly, compiled, and
loaded with dynamic sizes, at each vector width of the machine. So is its gradient, which is also held to finite
differences. `cargo doc` describes each op, and the layers in `nn`.

- Rust has no keyword or default arguments. An op takes its usual ones in order, or an options value such as
  `ConvOptions`. `keepdim=True` is the `_keepdim` twin of a reduction, and `..` is every axis.
- Where PyTorch takes several axes or none, `roll` and `repeat_interleave` take one. The ids of `embedding_bag` are
  always one list.
- Random ops take a seed, and give other numbers than PyTorch's. A seed that is a tensor or a `Dim` may change from
  call to call.
- `nonzero`, `masked_select`, indexing by a bool tensor, `unique`, `nms` and `repeat_interleave` by a tensor have
  [sizes that depend on data](sizes.md#sizes-that-depend-on-data). They compile whole, and can be saved.
- Where PyTorch leaves an order open, here it is fixed: sorts and `topk` are stable, and of several writes to one
  position the last stays. Sums and products have an order of their own, which shows where one overflows on its way.
- Where a nearest resize falls exactly between two samples, PyTorch's kernels differ among themselves. This one follows
  the kernel for small `f32` images.
- There is no complex dtype. The Fourier transforms take and give pairs of reals, on a last axis of 2.
- Convolutions and pools also take `uneven_padding`, and `same_upper_padding` for any stride. Average pools take a dilation.
- Attention takes a mask and `causal` together, which only some of PyTorch's kernels do.
";

fn page() -> String {
    // `stringify!` breaks long lines.
    let code = |text: &str| format!("`{}`", text.split_whitespace().collect::<Vec<_>>().join(" ").replace('|', "\\|"));
    let mut page = INTRODUCTION.replace("VERSION", &ANSWERS.version);
    page += "\n## Differences from PyTorch\n\n";
    for difference in differences::all() {
        writeln!(page, "- {}", difference.text).unwrap();
    }
    page += "\n## Gradients that differ from PyTorch's\n\n";
    page += "- Where PyTorch's is NaN or infinite, so is this one, though not always the same of the three.\n";
    for difference in differences::AT_EDGES {
        writeln!(page, "- {}", difference.text).unwrap();
    }
    let list = |names: &str| names.split_whitespace().map(code).collect::<Vec<_>>().join(", ");
    page += "\n## PyTorch's options that are absent\n\n`Nd` stands for `1d`, `2d` and `3d`.\n\n";
    page += "| op | lacks | instead |\n|---|---|---|\n";
    for (names, text) in options::NOWHERE {
        writeln!(page, "| any | {} | {text} |", list(names)).unwrap();
    }
    for (ops, names, text) in options::LACKING.iter().chain(options::BEYOND_SIGNATURES) {
        writeln!(page, "| {} | {} | {text} |", list(ops), list(names)).unwrap();
    }
    for (title, ops) in table::sections() {
        writeln!(page, "\n## {title}\n\n| PyTorch | tracekiln |\n|---|---|").unwrap();
        for op in ops {
            writeln!(page, "| {} | {} |", code(&op[0].torch), code(&op[0].rust)).unwrap();
        }
    }
    for (title, column, entries) in
        [("under other names", "here", aten::RENAMED), ("that are absent", "why", aten::ABSENT)]
    {
        writeln!(page, "\n## Core ATen ops {title}\n\n| ATen | {column} |\n|---|---|").unwrap();
        for (names, text) in entries {
            writeln!(page, "| {} | {text} |", list(names)).unwrap();
        }
    }
    page
}

#[test]
fn the_page_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/ops.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, page()).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == page(), "run `UPDATE_DOCS=1 cargo test --test ops manual`");
}

#[test]
fn each_core_aten_op_is_tested_renamed_or_listed_as_absent() {
    let rows = table::rows();
    let is_called = |name: &str| rows.iter().any(|row| row.torch.contains(&format!(".{name}(")));
    let mut listed: Vec<&str> =
        aten::RENAMED.iter().chain(aten::ABSENT).flat_map(|(names, _)| names.split_whitespace()).collect();
    let mut uncalled: Vec<&str> =
        ANSWERS.core_aten.iter().map(String::as_str).filter(|name| !is_called(name)).collect();
    listed.sort_unstable();
    uncalled.sort_unstable();
    assert_eq!(uncalled, listed);
}

#[test]
fn each_option_of_pytorchs_is_tested_or_listed_as_absent() {
    let nowhere: Vec<&str> = options::NOWHERE.iter().flat_map(|(names, _)| names.split_whitespace()).collect();
    let mut unused = BTreeSet::new();
    for (op, names) in &ANSWERS.unused_options {
        unused
            .extend(names.iter().filter(|name| !nowhere.contains(&name.as_str())).map(|name| format!("{op}({name})")));
    }
    let mut listed = BTreeSet::new();
    for (ops, names, _) in options::LACKING {
        listed.extend(ops.split(' ').flat_map(|op| names.split(' ').map(move |name| format!("{op}({name})"))));
    }
    let (unlisted, stale): (Vec<_>, Vec<_>) =
        (unused.difference(&listed).collect(), listed.difference(&unused).collect());
    assert!(unlisted.is_empty() && stale.is_empty(), "no row passes {unlisted:?}, and some row passes {stale:?}");
}
