//! Tests that hold the source to the layout in docs/architecture.md.

use std::{
    fs,
    path::{Path, PathBuf},
};

use regex_lite::Regex;

/// Each folder, and the others that it may import.
const IMPORTS: [(&str, &str); 15] = [
    ("model", ""),
    ("arch", "model"),
    ("config", "model"),
    ("files", "model"),
    ("binary", "model arch files"),
    ("host", "model arch config files binary"),
    ("symbols", "model arch files binary host"),
    ("unwind", "model arch config files binary host symbols"),
    ("record", "model files"),
    ("explain", "model record"),
    ("collect", "model arch config files binary host symbols unwind record"),
    ("export", "model"),
    ("net", "model config host record explain export"),
    ("command", "model arch config files binary host symbols unwind record collect explain export net"),
    ("fuzz", "model arch config binary host symbols record collect explain export"),
];

/// The files in a folder of the workspace and below it, each with its path from that folder and its code.
fn sources(folder: &str, extensions: &[&str]) -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(folder);
    let (mut pending, mut found) = (vec![root.clone()], Vec::new());
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if extensions.iter().any(|&wanted| path.extension() == Some(wanted.as_ref())) {
            let code = Regex::new(r"(?m)^\s*//.*|(?s)/\* .*?\*/|(?s)/\*\n.*?\*/").unwrap();
            let text = code.replace_all(&fs::read_to_string(&path).unwrap(), "").into_owned();
            found.push((path.strip_prefix(&root).unwrap().to_owned(), text));
        }
    }
    assert!(!found.is_empty(), "{folder} has no source");
    found
}

/// The files that the product is built from, without their tests.
fn product(folder: &str, extensions: &[&str]) -> impl Iterator<Item = (PathBuf, String)> {
    let is_test = Regex::new(r"(^|[/_])(tests?|replay|fuzz|layout)(\.rs|/)").unwrap();
    let files = sources(folder, extensions).into_iter();
    let files = files.filter(move |(path, _)| !is_test.is_match(path.to_str().unwrap()));
    files.map(|(path, code)| (path, without_tests(&code).to_owned()))
}

fn without_tests(code: &str) -> &str {
    Regex::new(r"#\[cfg\(test\)\]\nmod \w*tests \{").unwrap().split(code).next().unwrap()
}

/// The first part of each path that starts at the crate's root, as in `crate::{a::b, c::{d, e}}`.
fn imported(code: &str) -> Vec<&str> {
    let word = |text: &str| text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len());
    let mut starts = Vec::new();
    for rest in code.split("crate::").skip(1) {
        let mut depth = 0;
        starts.push(rest);
        for (index, character) in rest.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            match (depth, character) {
                (0, _) => break,
                (1, '{' | ',') => starts.push(rest[index + 1..].trim_start()),
                _ => {}
            }
        }
    }
    starts.into_iter().map(|start| &start[..word(start)]).filter(|name| !name.is_empty()).collect()
}

fn offenders(files: impl Iterator<Item = (PathBuf, String)>, pattern: &str) -> Vec<String> {
    let pattern = Regex::new(pattern).unwrap();
    let offence = |(path, code): (PathBuf, String)| {
        Some(format!("{}: {}", path.display(), pattern.find(&code)?.as_str()))
    };
    files.filter_map(offence).collect()
}

#[test]
fn imports_are_found_however_they_are_grouped() {
    let code = "use crate::{a::{x, y}, b,\n    c::z,\n};\nfn f() { crate::d::g(1, 2) }";
    assert_eq!(imported(code), ["a", "b", "c", "d"]);
}

#[test]
fn imports_go_one_way() {
    let mut wrong = Vec::new();
    for (path, code) in
        sources("exporter/src", &["rs"]).into_iter().filter(|(path, _)| path.iter().count() > 1)
    {
        let folder = path.iter().next().unwrap().to_str().unwrap();
        let (_, allowed) = IMPORTS.iter().find(|(name, _)| *name == folder).expect("each folder has a layer");
        let is_allowed = |name: &&str| *name == folder || allowed.split(' ').any(|own| own == *name);
        let upward = imported(&code).into_iter().filter(|name| !is_allowed(name));
        wrong.extend(upward.map(|name| format!("{} imports {name}", path.display())));
        // Enough of `super` would reach the root unseen.
        let way_out = "super::".repeat(path.iter().count() - usize::from(path.ends_with("mod.rs")));
        let product = without_tests(&code);
        wrong.extend(product.contains(&way_out).then(|| format!("{} has {way_out}", path.display())));
    }
    assert_eq!(wrong, [""; 0]);
}

#[test]
fn only_the_host_knows_where_proc_and_sys_are() {
    // A descriptor can be opened again only through this process's own /proc.
    let others = product("exporter/src", &["rs"]).filter(|(path, _)| !path.starts_with("host"));
    let others = others.map(|(path, code)| (path, code.replace("\"/proc/self/fd/", "")));
    assert_eq!(offenders(others, r#""/(proc|sys)\b[^" ]*""#), [""; 0]);
}

#[test]
fn only_the_arch_modules_know_the_processor() {
    let folders = [("exporter/src", &["rs"][..]), ("bpf/src", &["rs", "c", "h"])];
    let files = folders.into_iter().flat_map(|(folder, extensions)| product(folder, extensions));
    let others =
        files.filter(|(path, _)| !path.iter().any(|part| part.to_str().unwrap().starts_with("arch")));
    assert_eq!(
        offenders(
            others,
            r"(?i:x86|\bamd64\b|target_arch)|asm!|\b(r[isb]p|fsbase|orig_ax)\b|regs(->|\.)|->r\d+\b"
        ),
        [""; 0]
    );
}
