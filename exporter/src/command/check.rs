//! `pilotlight check`.

use std::{fmt::Write, path::PathBuf};

use anyhow::{Result, ensure};

use super::{
    engine::{self, Engine},
    oneshot::print,
};
use crate::{
    collect::{self, register},
    config::{
        Config,
        probes::{self, Preset},
        targets::Targets,
        value::Count,
    },
    host::{Host, privilege},
    model::{
        Health,
        Verdict::{Fails, Limited, Works},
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
        findings.extend(privilege::too_old(&Host::own()).map(|detail| Health::new(Fails, "kernel", detail)));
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
    let settings = engine::settings(config, false);
    let context = match Engine::start(&settings, &[register::<collect::targets::Targets>()]) {
        Ok(engine) => engine.context,
        Err(error) => return vec![Health::new(Fails, "BPF", format!("{error:#}"))],
    };
    let checks = collect::ALL.iter().flat_map(|collector| (collector.check)(&context, &settings));
    [Health::new(Works, "BPF", "programs load, and the kernel has BTF")].into_iter().chain(checks).collect()
}

fn presets() -> String {
    let describe = |preset: &Preset| {
        format!("{}: {}\n    {}\n", preset.name, preset.description, preset.functions().join(" "))
    };
    probes::presets().iter().map(describe).collect()
}
