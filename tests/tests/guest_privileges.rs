//! What each capability is for, as the table in `docs/kernels.md` has it.

use std::{collections::BTreeSet, fs, process::Command};

use pilotlight_tests::{
    Exporter, Process, Signal, Undo, assert_in_guest, eventually, guest_kernel, pilotlight_binary, run, sh,
    wait_until, workload,
};
use tempfile::TempDir;

const ALL: [&str; 6] = ["bpf", "perfmon", "sys_admin", "sys_ptrace", "syslog", "dac_read_search"];

/// Another user's running program, in a folder that only they may read, and a copy of pilotlight for all.
struct Scene {
    folder: TempDir,
    program: Process,
}

impl Scene {
    fn set() -> Self {
        assert_in_guest();
        let folder = TempDir::new().unwrap();
        let top = folder.path().display();
        fs::copy(pilotlight_binary(), folder.path().join("pilotlight")).unwrap();
        sh(&format!(
            "chmod 755 {top}; install -D -o 4321 -m 700 {} {top}/chain",
            workload("chain").display()
        ));
        let mut program = Command::new("setpriv");
        program.args(["--reuid=4321", "nice"]).arg(folder.path().join("chain")).args(["libc", "900000"]);
        let program = Process::spawn(&mut program);
        wait_until("the program to start", || {
            let maps = fs::read_to_string(format!("/proc/{}/maps", program.pid())).unwrap();
            maps.contains("/chain") && maps.contains("/libc.so")
        });
        // It runs only while it is sampled, since it would take half of the emulator's time.
        program.signal(Signal::SIGSTOP);
        Self { program, folder }
    }

    /// pilotlight as an ordinary user with all capabilities but those `withheld`.
    fn pilotlight(&self, withheld: &[&str]) -> Command {
        let granted = ALL.iter().filter(|name| !withheld.contains(name));
        let set: String = granted.map(|name| format!(",+{name}")).collect();
        let mut command = Command::new("setpriv");
        command.args(["--reuid=4322", "--regid=4322", "--clear-groups"]);
        command.args(["inh-caps", "ambient-caps", "bounding-set"].map(|kind| format!("--{kind}=-all{set}")));
        command.arg(self.folder.path().join("pilotlight"));
        command
    }

    /// What does not work in a running exporter.
    fn lost_without(&self, withheld: &[&str]) -> BTreeSet<&'static str> {
        let config = format!(
            "window: 1s\ncpu: {{frequency: 97}}\nevents: [{{match: sched_switch}}]\n\
             probes: [{{function: main, binary: {}/chain}}, {{function: vfs_open, mechanism: kprobe}}, \
             {{function: vfs_fallocate, mechanism: fentry}}]",
            self.folder.path().display()
        );
        let mut serve = self.pilotlight(withheld);
        let exporter =
            Exporter::launch(serve.arg("serve").arg(format!("--pid={}", self.program.pid())), Some(&config));
        self.program.signal(Signal::SIGCONT);
        let stacks = eventually("samples in the kernel", || {
            let stacks = exporter.folded("/debug/pprof/profile?since=1m");
            (stacks.count(|stack| stack.leaf().ends_with("_[k]")) >= 5).then_some(stacks)
        });
        self.program.signal(Signal::SIGSTOP);
        println!("without {withheld:?}:\n{}", stacks.filter(|stack| stack.leaf().ends_with("_[k]")));
        let metrics = exporter.metrics();
        let is_up = |probe| metrics.sum("pilotlight_probe_up", &[("probe", probe)]) == 1.0;
        let has = |frames: &[&str]| stacks.count(|stack| stack.has_chain(frames)) > 0;
        // The stack of a softirq starts at its loop.
        let entries = ["asm_", "entry_SYSCALL", "handle_softirqs", "__do_softirq"];
        let is_kernel_entry = |frame: &String| entries.iter().any(|entry| frame.starts_with(entry));
        let features = [
            ("the default probe", is_up("net_rx_action")),
            ("fentry", is_up("vfs_fallocate")),
            ("kprobes", is_up("vfs_open")),
            ("uprobes", is_up("main")),
            ("events", metrics.sum("pilotlight_events_total", &[]) > 0.0),
            ("drops", metrics.sum("pilotlight_drops_up", &[]) == 2.0),
            ("user frames", has(&["_start", "main"])),
            ("kernel names", stacks.count(|stack| stack.frames.iter().any(is_kernel_entry)) > 0),
        ];
        features.into_iter().filter(|(_, works)| !works).map(|(name, _)| name).collect()
    }

    /// What `check` says of CPU stacks. To try out the rest would take three times as long.
    fn check(&self, withheld: &[&str]) -> String {
        let config = self.folder.path().join("stacks.yml");
        fs::write(&config, "default_probes: false\ndrops: {enabled: false}").unwrap();
        run(self.pilotlight(withheld).args(["check", "--config"]).arg(config)).stdout
    }
}

#[test]
fn the_shipped_capabilities_suffice_and_each_of_the_lesser_ones_costs_what_check_says() {
    let scene = Scene::set();
    assert_eq!(scene.lost_without(&[]), [].into());
    let verdicts = run(scene.pilotlight(&[]).arg("check")).success().stdout;
    // The guest has no uplink.
    assert!(
        verdicts.lines().all(|line| line.starts_with("ok") || line.contains("drops.uplinks")),
        "{verdicts}"
    );
    for (withheld, lost) in [
        ("syslog", &["kernel names"][..]),
        ("sys_ptrace", &["user frames"]),
        ("dac_read_search", &["user frames", "uprobes", "events"]),
    ] {
        assert_eq!(scene.lost_without(&[withheld]), lost.iter().copied().collect(), "without {withheld}");
        assert!(scene.check(&[withheld]).contains(&format!("grant CAP_{}", withheld.to_uppercase())));
    }
}

#[test]
fn without_sys_admin_the_main_job_runs_once_debians_extra_paranoia_is_off() {
    let scene = Scene::set();
    assert!(scene.check(&["sys_admin"]).contains("kernel.perf_event_paranoid is 3; set it to 2"));
    let _restore = Undo::shell("sysctl -qw kernel.perf_event_paranoid=3");
    sh("sysctl -qw kernel.perf_event_paranoid=2");
    // A uprobe's perf event takes CAP_SYS_ADMIN; the links that replace it from Linux 6.6 do not.
    let lost = (guest_kernel().series == "6.1").then_some("uprobes");
    assert_eq!(scene.lost_without(&["sys_admin"]), lost.into_iter().collect());
    assert!(scene.check(&["sys_admin", "bpf"]).contains("missing CAP_BPF;"));
    assert!(scene.check(&["sys_admin", "perfmon"]).contains("missing CAP_PERFMON;"));
}

#[test]
fn without_btf_it_exits_1_and_names_the_kernel_option() {
    assert_in_guest();
    let hide = "mount -t tmpfs tmpfs /sys/kernel/btf && exec \"$0\" serve --listen 127.0.0.1:0";
    let refusal = run(Command::new("unshare").args(["--mount", "sh", "-c", hide]).arg(pilotlight_binary()));
    assert!(refusal.exits_with(1).stderr.contains("CONFIG_DEBUG_INFO_BTF"));
}
