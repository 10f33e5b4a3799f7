//! What this process is allowed to do.

use std::fs;

use anyhow::{Result, bail};

use super::Host;

const OLDEST_KERNEL: (u32, u32) = (5, 15);

/// A capability, by its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Capability {
    DacOverride = 1,
    DacReadSearch = 2,
    SysPtrace = 19,
    SysAdmin = 21,
    Perfmon = 38,
    Bpf = 39,
    CheckpointRestore = 40,
}

impl Capability {
    /// Whether the process has it in effect.
    pub fn is_held(self, host: &Host) -> bool {
        let status = fs::read_to_string(host.proc("self/status")).unwrap_or_default();
        let mask = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
        mask.is_some_and(|mask| mask >> self as u32 & 1 != 0)
    }
}

fn level(host: &Host, setting: &str) -> Option<i64> {
    host.sysctl(setting)?.parse().ok()
}

/// Whether the kernel is locked down so far that BPF may not read its memory. Only the node's root has
/// securityfs, and where that is out of reach the kernel's refusal of the helper tells.
fn is_locked_down(host: &Host) -> bool {
    let modes =
        ["", "proc/1/root/"].map(|root| host.path(format_args!("{root}sys/kernel/security/lockdown")));
    match modes.iter().find_map(|path| fs::read_to_string(path).ok()) {
        Some(modes) => modes.contains("[confidentiality]"),
        None => pilotlight_bpf::kernel::forbids_kernel_reads(),
    }
}

/// What to say if this kernel is older than any that pilotlight supports.
pub fn too_old(host: &Host) -> Option<String> {
    let release = host.sysctl("kernel/osrelease")?;
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse::<u32>);
    let (major, minor) = OLDEST_KERNEL;
    ((numbers.next()?.ok()?, numbers.next()?.ok()?) < OLDEST_KERNEL).then(|| {
        format!(
            "this kernel is {release}, and the oldest that pilotlight supports is {major}.{minor}; upgrade it"
        )
    })
}

/// Fails, naming what is missing, unless tracing programs can be loaded.
pub fn require_tracing(host: &Host) -> Result<()> {
    let needed = [(Capability::Bpf, "CAP_BPF"), (Capability::Perfmon, "CAP_PERFMON")];
    let missing: Vec<_> =
        needed.iter().filter(|(needed, _)| !needed.is_held(host)).map(|(_, name)| *name).collect();
    if !missing.is_empty() && !Capability::SysAdmin.is_held(host) {
        bail!("missing {}; run pilotlight with sudo, or grant it that", missing.join(" and "));
    }
    if is_locked_down(host) {
        bail!(
            "kernel lockdown is set to confidentiality, which keeps BPF from reading the kernel; boot with lockdown=integrity"
        );
    }
    Ok(())
}

/// What to do about a refused `perf_event_open`.
pub fn perf_advice(host: &Host) -> String {
    match level(host, "kernel/perf_event_paranoid") {
        // Debian and Ubuntu add levels above 2, which only CAP_SYS_ADMIN passes.
        Some(level @ 3..) if !Capability::SysAdmin.is_held(host) => {
            format!("kernel.perf_event_paranoid is {level}; set it to 2, or grant CAP_SYS_ADMIN")
        }
        _ => "it needs CAP_PERFMON, and a seccomp profile that allows perf_event_open".into(),
    }
}

/// What to do about kernel addresses that read as zero.
pub fn kallsyms_advice(host: &Host) -> String {
    match level(host, "kernel/kptr_restrict") {
        Some(level @ 2..) => format!("kernel.kptr_restrict is {level}; set it to 1"),
        _ => "grant CAP_SYSLOG".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_before_5_15_is_too_old() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::at(root.path());
        fs::create_dir_all(host.proc("sys/kernel")).unwrap();
        let verdicts = ["4.19.0", "5.10.0-32-cloud-amd64", "5.15.0-91-generic", "6.1.0"].map(|release| {
            fs::write(host.proc("sys/kernel/osrelease"), release).unwrap();
            too_old(&host).is_some_and(|text| text.contains(release) && text.contains("supports is 5.15"))
        });
        assert_eq!(verdicts, [true, true, false, false]);
    }
}
