//! Compiles every `src/c/NAME.bpf.c` into a skeleton, `$OUT_DIR/NAME.skel.rs`, that embeds the object.

use std::{env, fs, path::PathBuf};

use libbpf_cargo::SkeletonBuilder;

const SOURCES: &str = "src/c";

fn main() {
    println!("cargo::rerun-if-changed={SOURCES}");
    println!("cargo::rerun-if-env-changed=CLANG");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let clang = env::var_os("CLANG").unwrap_or_else(|| "clang".into());
    for entry in fs::read_dir(SOURCES).expect("the BPF sources are readable") {
        let source = entry.expect("the BPF sources are readable").path();
        let file = source.file_name().unwrap_or_default().to_string_lossy();
        let Some(name) = file.strip_suffix(".bpf.c") else {
            continue;
        };
        let built = SkeletonBuilder::new()
            .source(&source)
            .obj(out.join(format!("{name}.bpf.o")))
            .clang(&clang)
            .clang_args(["-Wall", "-Werror", "-mcpu=v3"])
            .build_and_generate(out.join(format!("{name}.skel.rs")));
        if let Err(error) = built {
            panic!("cannot compile {file} (clang 14 or later is needed; CLANG names it): {error:?}");
        }
    }
}
