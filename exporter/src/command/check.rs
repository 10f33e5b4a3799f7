//! `pilotlight check`.

use std::{fmt::Write, path::PathBuf};

use anyhow::{Result, ensure};

use super::{engine::Engine, oneshot::print};
use crate::{
    collect::{
        self, Health,
        Verdict::{Fails, Limited, Works},
    },
    config::{
        Config,
        probes::{self, Preset},
        targets::Targets,
        value::Count,
    },
};

#[derive(clap::Args)]
pub struct Args {
    /// The config file [default: the built-in one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Only validate the file, which needs no privilege
    #[arg(long)]
    offline: bool,
    /// Describe the built-in probe lists
    #[arg(long, exclusive = true)]
    list_presets: bool,
}

pub fn run(args: Args) -> Result<()> {
    if args.list_presets {
        return print(presets());
    }
    let config = args.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
    let name = args.config.map_or("the built-in default".into(), |path| path.display().to_string());
    let mut findings = vec![Health::new(Works, "config", format!("{name} is valid"))];
    if !args.offline {
        findings.extend(try_out(config));
    }
    let width = findings.iter().map(|finding| finding.subject.len()).max().unwrap_or(0);
    let mut text = String::new();
    for Health { verdict, subject, detail } in &findings {
        let verdict = match verdict {
            Works => "ok",
            Limited => "warn",
            Fails => "FAIL",
        };
        writeln!(text, "{verdict:4}  {subject:width$}  {detail}")?;
    }
    print(text)?;
    let failed = findings.iter().filter(|finding| finding.verdict == Fails).count();
    ensure!(failed == 0, "{failed} of {} checks failed", findings.len());
    Ok(())
}

/// Loads and attaches for real, with this process as the only target, so that no other's stack is taken.
fn try_out(mut config: Config) -> Vec<Health> {
    config.targets = Targets { pids: vec![Count(std::process::id())], ..Targets::default() };
    let mut findings = Vec::new();
    let mut engine = Engine::start(&config, false);
    if let (Err(sampling), true) = (&engine, config.cpu.enabled) {
        let sampling = Health::new(Fails, "CPU stacks", format!("{sampling:#}"));
        config.cpu.enabled = false;
        engine = Engine::start(&config, false);
        findings.extend(engine.is_ok().then_some(sampling));
    }
    match engine {
        Err(error) => findings.push(Health::new(Fails, "BPF", format!("{error:#}"))),
        Ok(Engine { context, .. }) => {
            findings.insert(0, Health::new(Works, "BPF", "programs load, and the kernel has BTF"));
            if config.cpu.enabled {
                findings.push(Health::new(
                    Works,
                    "CPU stacks",
                    format!("{} Hz on every CPU", config.cpu.frequency.0),
                ));
            }
            let limits = collect::stacks::shortcomings(&context.bpf).into_iter();
            findings.extend(limits.map(|detail| Health::new(Limited, "stacks", detail)));
            findings.extend(collect::check(&context, &config));
        }
    }
    findings
}

fn presets() -> String {
    let describe = |preset: &Preset| {
        format!("{}: {}\n    {}\n", preset.name, preset.description, preset.functions().join(" "))
    };
    probes::presets().iter().map(describe).collect()
}
