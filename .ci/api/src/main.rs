//! usage: list-api RUSTDOC_JSON

use std::collections::HashSet;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let json = std::env::args().nth(1).ok_or("usage: list-api RUSTDOC_JSON")?;
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    // An item's members come once for each path to it. The crate's root is the last path, so the last are kept.
    let mut lines: Vec<_> = api.items().map(|item| (item.id(), item.to_string())).collect();
    let mut seen = HashSet::new();
    lines.reverse();
    lines.retain(|line| seen.insert(line.clone()));
    lines.iter().rev().for_each(|(_, line)| println!("{line}"));
    Ok(())
}
