//! What `make fuzz` feeds to the parsers. The inputs that once broke one are in `finds/`, and are tests.

use std::{fs, sync::Arc, time::SystemTime};

use crate::{
    arch::{self, Code},
    binary::{
        Elf, Source, demangle,
        dwarf::LineTables,
        go::GoTable,
        relocations::{relocations, symbol_table},
        symbols::SymbolIndex,
        unwind::UnwindTable,
    },
    collect::{
        breakpoints::copies_its_code,
        cpu,
        probes::{callers, sites},
    },
    config::{
        Config,
        events::{Pattern, filter::Filter},
        probes::{Key, Probe},
    },
    export::{flamegraph, folded, pprof, selector::Selector},
    host::{Host, processes::parse_executable, workloads::path::CgroupPath},
    model::{Frames, Labels, Line, Module, ModuleKind, Profile, SECOND, Sample, glob::Glob, text::printable},
    symbols::{Address, Kallsyms, Sources, Symbolizer, Symbols, lookup},
};

const ROOM: usize = 8 << 20;

/// Feeds one input to a target. It panics if the parser does, or gives a wrong result.
pub fn run(target: &str, data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    match target {
        "elf" => elf(data),
        "code" => code(data),
        "names" => names(data),
        "config" => drop(Config::parse("fuzz.yml", data)),
        "expressions" => expressions(&text),
        "procfs" => procfs(data, &text),
        _ => panic!("there is no target {target}"),
    }
}

fn elf(data: &[u8]) {
    let Ok(elf) = Elf::from_source(Source::Memory(Arc::new(data.into()))).map(|elf| elf.within(ROOM)) else {
        return;
    };
    let mut addresses = vec![elf.entry];
    let _ = elf.functions(&mut |function| addresses.push(function.address.wrapping_add(function.size / 2)));
    let (index, go) = (SymbolIndex::read(&elf).ok().flatten(), GoTable::read(&elf).ok().flatten());
    let (mut lines, mut unwind) = (LineTables::read(&elf, Some(&elf)).ok(), UnwindTable::default());
    for &address in addresses.iter().take(24) {
        let _ = index.as_ref().map(|index| index.name(&elf.source, address));
        let _ = go.as_ref().and_then(|go| {
            go.lines(&elf, &go.function(&elf.source, address).ok()??, go.find_inlined_calls(&elf)?, address)
                .ok()
        });
        lines.take_if(|lines| lines.lines(address, ROOM).is_err());
        unwind.learn(&elf, address, address);
    }
    let _ = (
        elf.debuglink(),
        elf.supplement_link(),
        elf.exported_number("main"),
        elf.version_after("/"),
        symbol_table(&elf, ".dynsym"),
        relocations(&elf, ".plt"),
        copies_its_code(&elf, &elf),
    );
    let usdt = Probe {
        usdt: "*".parse().ok(),
        binary: Some("file".into()),
        by: "arg0".parse().into_iter().collect(),
        ..Probe::default()
    };
    let planned = [Probe::of("main"), usdt].into_iter().flat_map(|probe| sites::plan(&elf, &elf, &probe));
    let callers = callers::in_own_file(&elf, &addresses[..addresses.len().min(4)], &mut Default::default());
    for site in planned.flat_map(|plan| plan.sites).chain(callers.into_iter().flatten()) {
        assert!(elf.address_of(site.offset).is_some(), "a breakpoint outside the code");
    }
}

fn code(data: &[u8]) {
    let Some((address, bytes)) =
        data.split_first_chunk().map(|(first, rest)| (u64::from_le_bytes(*first), rest))
    else {
        return;
    };
    if let Ok(code) = Code::decode(&[(address, bytes)]) {
        assert!(code.exits().all(|exit| code.contains(exit.address)) && code.go_entry() >= code.entry());
    }
    let read = |at: u64, length| {
        Some(bytes.get(at.checked_sub(address)? as usize..)?.iter().take(length as usize).copied().collect())
    };
    arch::frame_from_code(address, read);
}

/// The first line is a thread's name, and each other a symbol.
fn names(data: &[u8]) {
    let (mut lines, frames) = (data.split(|&byte| byte == b'\n').take(8), Frames::default());
    let labels = Arc::new(Labels::from([("comm", printable(lines.next().unwrap_or_default()))]));
    let module = Module::without_file("[jit]", ModuleKind::Jit);
    let stack = lines.map(|name| frames.named(&module, 0, vec![Line::of(demangle(name))])).collect();
    let (samples, time) = (vec![Sample { stack, labels, count: 7, value: 7 }], SystemTime::UNIX_EPOCH);
    let profile = Profile { kind: cpu::PROFILE, start: time, end: time, period: 1, samples };
    let text = folded::encode(&profile);
    assert!(text.ends_with(" 7\n") && text.matches(char::is_control).count() == 1, "{text:?}");
    let svg = String::from_utf8(flamegraph::svg(&profile, "", "", "", ROOM).expect("an SVG")).expect("UTF-8");
    assert!(svg.contains("all (7 samples") && !svg.contains(['\u{fffe}', '\u{ffff}', '\u{1b}']));
    pprof::encode(&profile);
}

fn expressions(text: &str) {
    let _ = text.parse::<Selector>().map(|selector| selector.matches(|_| "web-1"));
    let _ = (text.parse::<Filter>(), text.parse::<Key>());
    let _ = text.parse::<Pattern>().map(|pattern| pattern.names("sched", "sched_switch"));
    let glob = Glob::parse(text);
    let _ = (glob.matches(text), glob.automaton());
}

/// The same text as a line of `maps`, a cgroup's path, `kallsyms` and a perf map.
fn procfs(data: &[u8], text: &str) {
    let _ = (parse_executable(data), CgroupPath::parse(text));
    let root = tempfile::tempdir().expect("a folder");
    let host = Host::at(root.path());
    fs::create_dir_all(host.proc("7/root/tmp")).expect("a folder");
    for file in ["kallsyms", "7/root/tmp/perf-7.map"] {
        fs::write(host.proc(file), data).expect("a file");
    }
    if let Ok(table) = Kallsyms::read(&host, |_| true) {
        let _ = (lookup(&table, "vfs_read").map(|found| found.all()), table.names_at(&[0x1000].into()));
    }
    let mut symbolizer = Symbolizer::new(host, Arc::default(), |_, _, _, _| Ok(false));
    symbolizer.configure(Sources::default(), 16 << 10);
    symbolizer.begin(100 * SECOND, &[]);
    for address in [0, 0x1004, u64::MAX] {
        for address in [Address::Jit(address), Address::Kernel(address)] {
            symbolizer.frame(&address, 1, 7);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use pilotlight_bpf::allocator::Gauge;

    use super::*;

    #[test]
    fn no_input_that_fuzzing_has_found_panics_or_leaks() {
        let finds = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src/fuzz/finds")).unwrap();
        let finds: Vec<_> = finds.map(|find| find.unwrap().path()).collect();
        assert!(!finds.is_empty());
        for path in finds {
            let (name, gauge) = (path.file_name().unwrap().to_str().unwrap(), Gauge::start());
            println!("{name}");
            run(name.split('-').next().unwrap(), &fs::read(&path).unwrap());
            assert!(gauge.bytes() < 1 << 20, "{name}");
        }
    }
}
