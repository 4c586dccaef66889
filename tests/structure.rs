//! The source's own shape: its folders are layers, and imports run one way through them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// A module, by its path from the crate's root.
type Module = Vec<String>;

/// Each file of the library, with the paths that it names from `crate` or `super`, made absolute.
fn imports() -> BTreeMap<Module, Vec<Module>> {
    fn visit(path: PathBuf, module: Module, found: &mut BTreeMap<Module, Vec<Module>>) {
        if !path.is_dir() {
            found.insert(module.clone(), paths_in(&std::fs::read_to_string(path).unwrap(), &module));
            return;
        }
        for path in path.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            let name = path.file_stem().unwrap().to_str().unwrap().to_string();
            if path.is_dir() || path.extension().is_some_and(|extension| extension == "rs") {
                let own = if name == "mod" { module.clone() } else { [module.clone(), vec![name]].concat() };
                visit(path, own, found);
            }
        }
    }
    let mut found = BTreeMap::new();
    visit(source(), Vec::new(), &mut found);
    found.retain(|module, _| !["lib", "bin"].contains(&&*module[0]));
    found
}

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// A file's own tests count as the file, and a macro's `$crate` as the place where it is used.
fn paths_in(text: &str, file: &Module) -> Vec<Module> {
    let (own, tests) = text.split_once("\nmod tests {").unwrap_or((text, ""));
    let mut paths = Vec::new();
    for (text, module) in [(own, file.clone()), (tests, [file.clone(), vec!["tests".into()]].concat())] {
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join(" ");
        for (root, start) in [("crate", Vec::new()), ("super", module)] {
            for (at, _) in code.match_indices(&format!("{root}::")) {
                if !code[..at].ends_with(['$', ':']) && !code[..at].ends_with("pub(in ") {
                    read_tree(&mut &code[at..], start.clone(), &mut paths);
                }
            }
        }
    }
    paths
}

/// Reads one path from the start of `code`, or all those of a tree such as `a::{b, c::d}`.
fn read_tree(code: &mut &str, mut path: Module, paths: &mut Vec<Module>) {
    loop {
        *code = code.trim_start();
        if let Some(rest) = code.strip_prefix('{') {
            *code = rest;
            while !code.trim_start().starts_with('}') {
                read_tree(code, path.clone(), paths);
                // An alias may stand before the comma.
                *code = code[code.find([',', '}']).unwrap()..].trim_start_matches(',');
            }
            *code = &code.trim_start()[1..];
            return;
        }
        let (word, rest) = code.split_at(code.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(code.len()));
        match word {
            "crate" | "self" | "" => {}
            "super" => drop(path.pop()),
            _ => path.push(word.into()),
        }
        *code = rest.strip_prefix("::").unwrap_or(rest);
        if !rest.starts_with("::") {
            return paths.push(path);
        }
    }
}

fn module(path: &str) -> Module {
    path.split("::").filter(|name| !name.is_empty()).map(String::from).collect()
}

/// Checks that each child of `folder` imports only from those that `root_file` declares before it.
fn check_layers(folder: &str, root_file: &str) {
    let (folder, root) = (module(folder), std::fs::read_to_string(source().join(root_file)).unwrap());
    let declarations = root.lines().map(|line| line.trim_start_matches("pub(crate) ").trim_start_matches("pub "));
    let layers: Vec<&str> = declarations.filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).collect();
    let depth = folder.len();
    for (file, paths) in imports().iter().filter(|(file, _)| file.starts_with(&folder) && file.len() > depth) {
        let own = layers.iter().position(|layer| *layer == file[depth]).expect("each file is in a layer");
        for path in paths.iter().filter(|path| path.starts_with(&folder) && path.len() > depth) {
            // What the root gathers could hide any layer, so a path must name its own. A macro has none.
            let is_allowed = layers[..=own].contains(&&*path[depth]) || path[depth] == "impl_tree";
            assert!(is_allowed, "{} uses {}", file.join("::"), path.join("::"));
        }
    }
}

#[test]
fn each_stage_imports_only_from_those_before_it() {
    check_layers("", "lib.rs");
}

#[test]
fn so_does_each_part_of_the_runtime_and_of_the_compiler() {
    check_layers("runtime", "runtime/mod.rs");
    check_layers("compiler", "compiler/mod.rs");
}

#[test]
fn so_does_each_part_of_the_server() {
    check_layers("serve", "serve/mod.rs");
}

#[test]
fn only_the_folders_of_a_device_know_it() {
    for (file, paths) in imports() {
        if ["program", "runtime", "compiler"].contains(&&*file[0]) && file.len() > 1 {
            let is_another_device = |name: &String| ["cpu", "cuda"].contains(&&**name) && *name != file[1];
            let device = paths.iter().find(|path| path.get(1).is_some_and(is_another_device));
            assert_eq!(device, None, "in {}", file.join("::"));
        }
    }
}

#[test]
fn no_files_of_the_runtime_import_each_other_in_a_circle() {
    let imports = imports();
    // A path stands for the file that it reaches. A `mod.rs` leads on to the files that it takes names from.
    let file_of =
        |path: &Module| (1..=path.len()).rev().map(|len| path[..len].to_vec()).find(|own| imports.contains_key(own));
    let mut uses: BTreeMap<&Module, BTreeSet<Module>> = BTreeMap::new();
    for (file, paths) in imports.iter().filter(|(file, _)| ["program", "runtime", "call"].contains(&&*file[0])) {
        let children = imports.keys().filter(|other| other.starts_with(file) && other.last().unwrap() != "tests");
        let used = paths.iter().filter_map(file_of).chain(children.cloned());
        uses.insert(file, used.filter(|other| other != file).collect());
    }
    assert!(uses[&module("runtime::cpu::launch")].contains(&module("runtime::cpu::split")));

    // Files that use none of those that are left are taken away, until only circles and their users remain.
    while let Some((&leaf, _)) = uses.iter().find(|(_, used)| used.iter().all(|other| !uses.contains_key(other))) {
        uses.remove(leaf);
    }
    assert_eq!(uses.keys().map(|file| file.join("::")).collect::<Vec<_>>(), Vec::<String>::new());
}
