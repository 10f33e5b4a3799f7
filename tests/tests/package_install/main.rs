//! Each way to install pilotlight does the main job, outside the checkout.

use std::{fs, net::UdpSocket, path::PathBuf, process::Command, time::Duration};

use pilotlight_tests::{
    Exporter, Folded, Metrics, Process, checkout, eventually, run, sh, target_dir, workload,
};
use tempfile::TempDir;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A file that `tests/prepare/package_install` made.
fn built(name: &str) -> PathBuf {
    target_dir().join("package_install").join(name)
}

fn script(name: &str) -> PathBuf {
    checkout().join("tests/tests/package_install").join(name)
}

fn unpacked_tarball() -> TempDir {
    let (prefix, tarball) =
        (TempDir::new().unwrap(), built(&format!("dist/pilotlight-{VERSION}-linux-amd64.tar.gz")));
    run(Command::new("tar").args(["--strip-components=1", "-xf"]).arg(tarball).current_dir(&prefix))
        .success();
    prefix
}

fn in_guest(adjust: impl FnOnce(&mut Command) -> &mut Command) -> String {
    let mut guest = Command::new(checkout().join("tests/guest/run"));
    Process::spawn(adjust(&mut guest)).wait_within(Duration::from_secs(900)).success().stdout
}

#[track_caller]
fn assert_main_job(metrics: &Metrics, stacks: &Folded) {
    let receive = metrics.histogram("pilotlight_probe_duration_seconds", &[("probe", "net_rx_action")]);
    assert!(receive.count > 0.0 && receive.sum > 0.0, "{}", metrics.text);
    assert_eq!(metrics.value("pilotlight_drops_up", &[("part", "ledger")]), 1.0);
    let whole = stacks.share(|stack| stack.has_chain(&["_start", "main", "outer"]));
    assert!(stacks.total() >= 10 && whole > 0.8, "{stacks}");
}

#[test]
fn the_binary_alone_with_busybox_does_the_main_job_and_resolves_host_names() {
    let (prefix, root) = (unpacked_tarball(), TempDir::new().unwrap());
    let binary = prefix.path().join("bin/pilotlight");
    for file in [binary, workload("chain_static"), workload("name_server"), script("bare.sh")] {
        fs::copy(&file, root.path().join(file.file_name().unwrap())).unwrap();
    }
    for series in ["6.1", "6.12"] {
        let output = in_guest(|guest| {
            guest.args(["--bare"]).arg(root.path()).args([series, "/bin/busybox", "sh", "/bare.sh"])
        });
        let parts: Vec<_> = output.split("@@\n").collect();
        assert_main_job(&Metrics::parse(parts[0]), &Folded::parse(parts[1]));
        for host in ["collector.example:4318", "pyroscope.listed:4040"] {
            assert!(parts[2].contains(&format!("host: {host}")), "{}", parts[2]);
        }
    }
}

#[test]
fn the_deb_runs_under_its_hardened_unit_and_reloads_and_purges() {
    let package = built(&format!("dist/pilotlight_{VERSION}_amd64.deb"));
    let output = in_guest(|guest| {
        guest.args(["--systemd", "6.12"]).args([
            script("deb.sh"),
            package,
            workload("chain"),
            workload("chain_inside"),
            workload("crowd"),
        ])
    });
    let [metrics, stacks, after_crowd] = output.split("@@\n").collect::<Vec<_>>().try_into().unwrap();
    let (metrics, after_crowd) = (Metrics::parse(metrics), Metrics::parse(after_crowd));
    assert_main_job(&metrics, &Folded::parse(stacks));
    assert!(metrics.sum("pilotlight_events_total", &[]) > 0.0, "{}", metrics.text);
    let in_crowd = |name, labels| after_crowd.sum(name, labels) - metrics.sum(name, labels);
    let kept = in_crowd("pilotlight_cpu_samples_total", &[]);
    let lost = in_crowd("pilotlight_lost_total", &[("source", "cpu")]);
    assert!(kept > 200.0 && lost <= 0.05 * (kept + lost), "{kept} kept, {lost} lost");
}

#[test]
fn under_lockdown_it_says_so_even_where_securityfs_is_out_of_sight() {
    let (prefix, root) = (unpacked_tarball(), TempDir::new().unwrap());
    fs::copy(prefix.path().join("bin/pilotlight"), root.path().join("pilotlight")).unwrap();
    let script = "test ! -e /sys/kernel/security/lockdown && ! /pilotlight serve 2>&1";
    let output = in_guest(|guest| {
        guest.args(["--append", "lockdown=confidentiality", "--bare"]).arg(root.path());
        guest.args(["6.12", "/bin/busybox", "sh", "-c", script])
    });
    assert!(output.contains("kernel lockdown is set to confidentiality"), "{output}");
}

#[test]
fn what_cargo_installs_does_the_main_job() {
    let program = Process::spawn(Command::new(workload("chain")).args(["libc", "60000"]));
    let mut serve = Command::new(built("cargo/bin/pilotlight"));
    let exporter =
        Exporter::launch(serve.arg("serve").arg(format!("--pid={}", program.pid())).current_dir("/"), None);
    UdpSocket::bind("127.0.0.1:0").unwrap().send_to(b"x", "127.0.0.1:9").unwrap();
    let stacks = eventually("samples", || {
        Some(exporter.folded("/debug/pprof/profile?seconds=2")).filter(|stacks| stacks.total() >= 10)
    });
    assert_main_job(&exporter.metrics(), &stacks);
}

#[test]
fn the_tarball_matches_its_checksum_and_has_completions_and_licences() {
    run(Command::new("sha256sum").args(["--check", "SHA256SUMS"]).current_dir(built("dist"))).success();
    let prefix = unpacked_tarball();
    let top = prefix.path().display();
    assert_eq!(sh(&format!("{top}/bin/pilotlight --version")), format!("pilotlight {VERSION}\n"));
    let complete =
        "COMP_WORDS=(pilotlight lat) COMP_CWORD=1; _pilotlight pilotlight lat pilotlight; echo $COMPREPLY";
    let offered = sh(&format!("bash -c '. {top}/share/bash-completion/completions/pilotlight; {complete}'"));
    assert_eq!(offered, "latency\n");
    let notices = fs::read_to_string(prefix.path().join("share/doc/pilotlight/THIRD-PARTY-NOTICES")).unwrap();
    for part in ["GNU LESSER GENERAL PUBLIC LICENSE", "libelf", "libbpf-sys", "tokio", "ring"] {
        assert!(notices.contains(part), "{part}");
    }
}
