//! `pilotlight check`.

use std::{fmt::Write, path::PathBuf};

use anyhow::{Result, ensure};

use super::{
    engine::{self, Engine},
    oneshot::print,
};
use crate::{
    collect::{self, cpu::Cpu, hazards::require_safe_function, register},
    config::{
        Config,
        presets::{self, Preset},
        probes,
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
    /// Describe the built-in lists of probes and events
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
    if args.offline {
        findings.extend(hazards(&config));
    } else {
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

/// The probes that every kernel would be spared.
fn hazards(config: &Config) -> impl Iterator<Item = Health> {
    probes::effective(config).into_iter().filter_map(|probe| {
        let refusal =
            probe.kernel_functions().find_map(|(_, function)| require_safe_function(function).err())?;
        Some(Health::new(Limited, format!("probe {}", probe.name()), refusal.to_string()))
    })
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
    let mut findings = vec![Health::new(Works, "BPF", "programs load, and the kernel has BTF")];
    findings.extend(checks);
    drop(context);
    // The sampler's rings are the largest maps. If it does not start, its own check has said why.
    let sampling = Engine::start(&settings, &[register::<collect::targets::Targets>(), register::<Cpu>()]);
    findings.extend(
        sampling
            .ok()
            .and_then(|engine| engine.shortfall())
            .map(|detail| Health::new(Limited, "memory", detail)),
    );
    findings
}

fn presets() -> String {
    let describe = |preset: &Preset| {
        format!("{}: {}\n    {}\n", preset.name, preset.description, preset.subjects().join(" "))
    };
    presets::all().iter().map(describe).collect()
}
