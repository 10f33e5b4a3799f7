//! Faults of the kernel that the programs must step around. There is no way to ask for them but the version.

use std::fs;

type Version = (u32, u32, u32);

/// Whether reading user memory from an interrupt can lock this kernel up. The fault came with 5.19, and
/// commit d319f344561d fixes it.
pub fn user_reads_can_lock_up() -> bool {
    lock_up_affects(running())
}

/// Whether the kernel warns when it unwinds another, runnable task that is inside any tool's kretprobe. With
/// `panic_on_warn` that ends the machine. Commit 5120d167e21c removes the warning.
pub fn unwinder_warns_of_return_probes() -> bool {
    running() < (6, 10, 0)
}

fn lock_up_affects(version: Version) -> bool {
    matches!(version, (5, 19, _) | (6, 0 | 2, _) | (6, 1, ..=36) | (6, 3, ..=10))
}

fn running() -> Version {
    let read = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    let signature = fs::read_to_string("/proc/version_signature").unwrap_or_default();
    upstream(&read("osrelease"), &read("version"), &signature)
}

/// Debian and Ubuntu keep the upstream version out of the release string.
fn upstream(release: &str, build: &str, ubuntu_signature: &str) -> Version {
    let debian = build.split_once("Debian ").map(|(_, version)| version);
    let version = debian.or(ubuntu_signature.split_whitespace().nth(2)).unwrap_or(release);
    let mut parts = version.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().unwrap_or(0u32));
    let mut next = || parts.next().unwrap_or(0);
    (next(), next(), next())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unpatched_kernels_take_the_careful_path() {
        let is_affected = |release, build, signature| lock_up_affects(upstream(release, build, signature));
        assert!(is_affected("5.19.17", "#1 SMP", ""));
        assert!(is_affected("6.1.0-9-amd64", "#1 SMP Debian 6.1.27-1 (2023-05-08)", ""));
        assert!(is_affected("6.2.0-39-generic", "#40", "Ubuntu 6.2.0-39.40-generic 6.2.16"));
        assert!(!is_affected("6.1.0-18-amd64", "#1 SMP Debian 6.1.76-1 (2024-02-01)", ""));
        assert!(!is_affected("5.15.0-91-generic", "#101", "Ubuntu 5.15.0-91.101-generic 5.15.131"));
        assert!(!is_affected("6.4.0", "#1 SMP", ""));
    }
}
