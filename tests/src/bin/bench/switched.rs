//! The cost of programs on raw tracepoints, to about 20 ns: `bench_switch` takes them over
//! from their owner, and turns them on and off.

use std::{process::Command, thread, time::Duration};

use pilotlight_tests::{Process, workload};

use crate::{
    Figures,
    hooks::Contender,
    rounds,
    usage::{descriptor_infos, field},
};

/// Each of the process's links to a raw tracepoint, as `PROGRAM_ID:TRACEPOINT`.
fn links(pid: u32) -> Vec<String> {
    let link = |info: &String| {
        Some(format!("{}:{}", field::<u32>(info, "prog_id:")?, field::<String>(info, "tp_name:")?))
    };
    descriptor_infos(pid).iter().filter_map(link).collect()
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
            let line = switch.wait_for_stdout(&format!("round {round}."));
            added.0.push(field(&line, "").expect("a figure"));
        }
    }
    contenders.iter().zip(&added).for_each(|((name, _), added)| println!("{name:24} adds {added:.0} ns"));
    added
}
