//! The cost of programs on raw tracepoints, to a few nanoseconds: `bench_switch` takes them over
//! from their owner, and turns them on and off.

use std::{fs, process::Command, thread, time::Duration};

use pilotlight_tests::{Process, workload};

use crate::{Figures, hooks::Contender, rounds};

/// Each of the process's links to a raw tracepoint, as `PROGRAM_ID:TRACEPOINT`.
fn links(pid: u32) -> Vec<String> {
    let link = |info: String| {
        let field = |name| info.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        Some(format!("{}:{}", field("prog_id:")?, field("tp_name:")?))
    };
    let infos = fs::read_dir(format!("/proc/{pid}/fdinfo")).expect("the process runs");
    infos.filter_map(|entry| link(fs::read_to_string(entry.ok()?.path()).ok()?)).collect()
}

/// What each contender adds to a packet. Within a round they take turns.
pub fn added_time<const N: usize>(mode: &str, contenders: [Contender<'_>; N]) -> [Figures; N] {
    let mut switches = contenders.map(|(name, attach)| {
        let owner = attach();
        let links = links(owner.pid());
        assert!(!links.is_empty(), "{name} has no raw tracepoint");
        let mut switch = Process::spawn(Command::new(workload("bench_switch")).arg(mode).args(links));
        switch.wait_for_stdout("holding");
        switch
    });
    thread::sleep(Duration::from_secs(1));
    let mut added = contenders.map(|_| Figures::default());
    for round in 0..rounds(15) {
        for (switch, added) in switches.iter_mut().zip(&mut added) {
            switch.send_line("");
            switch.wait_for_stdout(&format!("round {round}."));
            let figure = switch.stdout().lines().last().and_then(|line| line.split(' ').next()?.parse().ok());
            added.0.push(figure.expect("a figure"));
        }
    }
    contenders.iter().zip(&added).for_each(|((name, _), added)| println!("{name:24} adds {added:.0} ns"));
    added
}
