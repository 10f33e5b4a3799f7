//! pilotlight beside its peers, interleaved in one run. `docs/performance.md` has the method.

mod agreement;
mod footprint;
mod growth;
mod guest;
mod hooks;
mod samples;
mod storage;
mod switched;
mod usage;

use std::{env, fmt};

const BENCHMARKS: [(&str, fn()); 15] = [
    ("probe", hooks::probe),
    ("drop", hooks::dropped_packet),
    ("switch", hooks::context_switch),
    ("budget", hooks::saturated_core),
    ("samples", samples::run),
    ("default", footprint::with_runtimes),
    ("native", footprint::with_native_programs),
    ("agreement", agreement::run),
    ("processes", growth::processes),
    ("probes", growth::probes),
    ("stacks", growth::stacks),
    ("binary", growth::large_binary),
    ("query", growth::query),
    ("storage", storage::run),
    ("guest", guest::boot),
];

fn main() {
    let chosen: Vec<_> = env::args().skip(1).collect();
    if chosen == [guest::INSIDE] {
        return guest::run();
    }
    let names = BENCHMARKS.map(|(name, _)| name);
    assert!(chosen.iter().all(|name| names.contains(&name.as_str())), "the benchmarks are {names:?}");
    for (name, run) in BENCHMARKS {
        if chosen.is_empty() || chosen.iter().any(|chosen| chosen == name) {
            println!("\n== {name}");
            run();
        }
    }
}

/// `usual`, unless `ROUNDS` says otherwise.
fn rounds(usual: usize) -> usize {
    env::var("ROUNDS").ok().and_then(|rounds| rounds.parse().ok()).unwrap_or(usual)
}

/// One figure from each round.
#[derive(Clone, Default)]
struct Figures(Vec<f64>);

impl Figures {
    /// Round by round.
    fn over(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(own, other)| own / other).collect())
    }

    fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let place = share * (sorted.len() - 1) as f64;
        let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
        below + (above - below) * place.fract()
    }
}

/// The median and the quartiles.
impl fmt::Display for Figures {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [low, median, high] = [0.25, 0.5, 0.75].map(|share| self.quantile(share));
        let digits = out.precision().unwrap_or(2);
        write!(out, "{median:.digits$} ({low:.digits$} to {high:.digits$})")
    }
}
