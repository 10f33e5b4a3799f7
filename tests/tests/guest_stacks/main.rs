//! Stacks of the whole machine, and what only a guest may do: modules, hotplug, sysctls, the clock.

use std::process::Command;

use pilotlight_tests::{
    Exporter, Folded, FoldedStack, NetNamespace, PATIENCE, Process, Undo, assert_in_guest, eventually,
    eventually_within, pilotlight_binary, run, run_pilotlight, sh, wait_until, workload,
};

const CHAIN: [&str; 5] = ["_start", "main", "outer", "inner", "leaf"];
const SAMPLING_ONLY: &str =
    "window: 1s\ndefault_probes: false\ndrops: {enabled: false}\ncpu: {frequency: 49, source_lines: false}";

fn shell(script: &str) -> Process {
    Process::spawn(Command::new("sh").args(["-ec", script]).env("CHAIN", workload("chain")))
}

/// Waits for samples, taken from now on, that are as `expected`.
#[track_caller]
fn await_samples(exporter: &Exporter, query: &str, expected: impl Fn(&FoldedStack) -> bool) -> Folded {
    eventually_within(PATIENCE, "the expected samples", || {
        let profile = exporter.folded(&format!("/debug/pprof/profile?seconds=1{query}"));
        if profile.count(&expected) >= 3 { Ok(profile) } else { Err(profile) }
    })
}

/// Waits until the kernel's symbols have been read. An idle guest gives only a sample or two a second.
#[track_caller]
fn await_first_samples(exporter: &Exporter) {
    let _busy = shell("while :; do :; done");
    await_samples(exporter, "", |_| true);
}

#[test]
fn the_default_config_profiles_every_process_and_leaves_idle_time_out() {
    assert_in_guest();
    let exporter = Exporter::launch(&mut pilotlight_tests::pilotlight(&["serve"]), None);
    let _reader = shell("exec cat /dev/urandom >/dev/null");
    await_samples(&exporter, "&context=task&service_name=cat", |stack| {
        stack.has_chain(&["_start", "do_syscall_64_[k]", "vfs_read_[k]"])
    });
    let profile = eventually("a window", || {
        Some(exporter.folded("/debug/pprof/profile?since=1m")).filter(|all| all.total() > 0)
    });
    assert_eq!(
        profile.count(|stack| stack.comm.starts_with("swapper") || stack.has("do_idle_[k]")),
        0,
        "{profile}"
    );
    // This kernel has fentry too, but removing that can wait for ever.
    let by_tracepoints = [("probe", "net_rx_action"), ("mechanism", "tracepoint")];
    assert_eq!(exporter.metrics().sum("pilotlight_probe_up", &by_tracepoints), 1.0);
}

#[test]
fn receive_work_is_kept_on_idle_cpus_not_billed_to_tasks_and_named_in_a_late_module() {
    assert_in_guest();
    let exporter = Exporter::start(SAMPLING_ONLY);
    await_first_samples(&exporter);
    let namespace = NetNamespace::create();
    // Each packet to the loopback is steered to the second CPU, which is idle, and meets 400 rules there.
    let rules = "ip saddr 10.9.8.7 counter\n".repeat(400);
    namespace.sh(&format!("ip link set lo up; nft -f - <<END\ntable ip t {{ chain c {{ type filter hook input priority 0\n{rules} }}\n}}\nEND"));
    let flood = "echo 2 >/sys/class/net/lo/queues/rx-0/rps_cpus; exec 3>/dev/udp/127.0.0.1/9; \
                 for ((i = 0; i < 2000000; i++)); do echo x >&3; done 2>/dev/null";
    let _sender = Process::spawn(
        namespace
            .command("unshare")
            .args(["-m", "taskset", "1", "bash", "-c"])
            .arg(format!("mount -t sysfs s /sys; {flood}")),
    );
    let in_rules = |stack: &FoldedStack| stack.has_chain(&["net_rx_action_[k]", "nft_do_chain_[k]"]);
    let profile = await_samples(&exporter, "", in_rules).filter(in_rules);
    assert_eq!(
        profile.share(|stack| stack.comm == "softirq" && stack.frames[0].contains("softirq")),
        1.0,
        "{profile}"
    );
    await_samples(&exporter, "&context=softirq&service_name=kernel", in_rules);
}

#[test]
fn a_bpf_program_that_is_loaded_later_is_named() {
    assert_in_guest();
    let exporter = Exporter::start(SAMPLING_ONLY);
    await_first_samples(&exporter);
    let _filtered = Process::spawn(&mut Command::new(workload("bpf_spinner")));
    await_samples(&exporter, "", |stack| {
        stack.leaf().starts_with("bpf_prog_") && stack.leaf().ends_with("_spinner_[k]")
    });
}

#[test]
fn a_cpu_that_goes_offline_and_comes_back_is_followed() {
    assert_in_guest();
    let _undo = Undo::shell("echo 1 >/sys/devices/system/cpu/cpu1/online");
    sh("echo 0 >/sys/devices/system/cpu/cpu1/online");
    let exporter = Exporter::start(SAMPLING_ONLY);
    for change in ["echo 1 >$F", "echo 0 >$F; echo 1 >$F"] {
        sh(&format!("F=/sys/devices/system/cpu/cpu1/online; {change}"));
        let _pinned = shell("exec taskset 2 $CHAIN plain 200000");
        await_samples(&exporter, "", |stack| stack.has_chain(&CHAIN));
    }
}

#[test]
fn a_cgroup_target_includes_descendants_and_one_that_appears_later() {
    assert_in_guest();
    let _undo = Undo::shell("sleep 1; rmdir /sys/fs/cgroup/shop.service/worker /sys/fs/cgroup/shop.service");
    let exporter = Exporter::start_with(SAMPLING_ONLY, &["--cgroup", "/sys/fs/cgroup/shop.service"]);
    let _outside = shell("exec $CHAIN split 200000");
    let _inside = shell(
        "D=/sys/fs/cgroup/shop.service/worker; mkdir -p $D; echo $$ >$D/cgroup.procs; exec $CHAIN plain 200000",
    );
    await_samples(&exporter, "&unit=shop.service&service_name=shop", |stack| stack.has_chain(&CHAIN));
    assert_eq!(exporter.folded("/debug/pprof/profile?since=5m").count(|stack| stack.has("split")), 0);
}

#[test]
fn pids_are_those_of_pilotlights_own_namespace() {
    assert_in_guest();
    let command = format!("{} plain 1500", workload("chain").display());
    let mut nested = Command::new("unshare");
    nested
        .args(["--pid", "--fork", "--mount-proc"])
        .arg(pilotlight_binary())
        .args(["profile", "cpu", "-o", "json", "-c", &command]);
    let stacks = run(&mut nested).success().json();
    let hottest = stacks.as_array().unwrap().last().unwrap();
    let frames = hottest["user_stack"].as_array().unwrap();
    assert!(hottest["pid"] == 2 && frames[0] == "_start" && frames.last().unwrap() == "leaf", "{hottest}");
}

#[test]
fn a_containers_own_debug_file_and_perf_map_are_read_and_its_filesystem_is_let_go() {
    assert_in_guest();
    let exporter = Exporter::start(SAMPLING_ONLY);
    let root = tempfile::tempdir().unwrap();
    let (root, program) = (root.path().display(), workload("chain_inside").display().to_string());
    let id = sh(&format!("readelf -n {program} | sed -n 's/.*Build ID: //p'"));
    sh(&format!(
        "mount -t tmpfs t {root}; cd {root}; mkdir tmp; cp {program}.stripped app; install -D {program} usr/lib/debug/.build-id/{}/{}.debug",
        &id[..2],
        id[2..].trim()
    ));
    let mut contained = shell(&format!("exec unshare --pid --kill-child chroot {root} /app jit 200000"));
    contained.wait_for_stdout("code at ");
    let address = contained.stdout().trim().trim_start_matches("code at ").to_owned();
    contained.send_line("");
    await_samples(&exporter, "", |stack| stack.has_chain(&["_start", "main", "generated", "[jit]"]));
    // The link is absolute, and must be followed inside the container.
    sh(&format!("cd {root}; echo '{address} 20 inside' >names; ln -s /names tmp/perf-1.map"));
    await_samples(&exporter, "", |stack| stack.has_chain(&["_start", "generated", "inside"]));
    drop(contained);
    wait_until("the filesystem to be free", || {
        run(Command::new("umount").arg(root.to_string())).status.success()
    });
}

#[test]
fn a_step_of_the_wall_clock_loses_nothing() {
    assert_in_guest();
    let exporter = Exporter::start(SAMPLING_ONLY);
    let _busy = shell("exec $CHAIN plain 200000");
    for step in ["+2 hours", "-2 hours"] {
        await_samples(&exporter, "", |stack| stack.has_chain(&CHAIN));
        let kept = exporter.metrics().value("pilotlight_history_seconds", &[]);
        sh(&format!("date -s '{step}'"));
        let recent =
            || exporter.folded("/debug/pprof/profile?since=3s").count(|stack| stack.has_chain(&CHAIN));
        wait_until("windows by the new clock", || {
            recent() > 0 && exporter.metrics().value("pilotlight_history_seconds", &[]) > kept + 2.0
        });
        assert!(exporter.metrics().value("pilotlight_history_seconds", &[]) < 600.0);
    }
    let counted = exporter.metrics().sum("pilotlight_cpu_samples_total", &[]);
    wait_until("every sample", || {
        exporter.folded("/debug/pprof/profile?from=1&until=9999999999").total() as f64 >= counted
    });
}

#[test]
fn hidden_kernel_addresses_cost_only_kernel_names_and_the_setting_is_named() {
    assert_in_guest();
    let _undo = Undo::shell("echo 0 >/proc/sys/kernel/kptr_restrict");
    sh("echo 2 >/proc/sys/kernel/kptr_restrict");
    let command = "timeout 2 cat /dev/urandom >/dev/null";
    let finished = run_pilotlight(&["profile", "cpu", "-o", "folded", "-c", command]).success();
    assert!(finished.stderr.contains("kernel.kptr_restrict is 2"), "{}", finished.stderr);
    assert!(
        Folded::parse(&finished.stdout).count(|stack| stack.has_chain(&["_start", "[kernel]_[k]"])) > 0,
        "{}",
        finished.stdout
    );
}

#[test]
fn samples_that_the_kernel_skips_under_a_kprobe_are_counted() {
    assert_in_guest();
    let config = "probes: [{function: vfs_read, mechanism: kprobe}]\nlimits: {cpu: off, cpu_per_core: off}";
    let exporter = Exporter::start(&format!("{}\n{config}", SAMPLING_ONLY.replace("49", "199")));
    let skipped =
        || exporter.metrics().value("pilotlight_lost_total", &[("source", "cpu"), ("reason", "skipped")]);
    let before = skipped();
    let _reader = shell("exec dd if=/dev/zero of=/dev/null bs=1 count=100000000");
    wait_until("skipped samples", || skipped() > before + 20.0);
}

#[test]
fn a_reload_goes_from_one_pid_to_another_and_to_the_whole_machine() {
    assert_in_guest();
    let [cat, dd] = ["exec cat /dev/zero >/dev/null", "exec dd if=/dev/zero of=/dev/null bs=1M"].map(shell);
    let only = |process: &Process| format!("{SAMPLING_ONLY}\ntargets: {{pids: [{}]}}", process.pid());
    let exporter = Exporter::start(&only(&cat));
    exporter.reload(&only(&dd)).ok();
    let profile = await_samples(&exporter, "&context=task", |stack| stack.comm == "dd");
    assert_eq!(profile.share(|stack| stack.comm == "dd"), 1.0, "{profile}");
    exporter.reload(SAMPLING_ONLY).ok();
    await_samples(&exporter, "", |stack| stack.comm == "cat");
}

/// Each has the node's files under other paths, its own PIDs, and a user that is not root.
#[test]
fn python_and_php_in_containers_have_their_functions_under_the_default_config() {
    assert_in_guest();
    let exporter = Exporter::start("window: 1s");
    let workloads = pilotlight_tests::checkout().join("tests/workloads/runtimes");
    for (program, script, function) in
        [("python3", "books.py", "Books.post"), ("php", "books.php", "Books::post")]
    {
        let inside = format!(
            "mount -t tmpfs none /mnt; cp /usr/bin/{program} /mnt/app; cp {}/{script} /mnt; \
             exec setpriv --reuid 1000 env PYTHONHOME=/usr /mnt/app /mnt/{script} chain 600 </dev/null",
            workloads.display()
        );
        let container = Process::spawn(
            Command::new("unshare").args(["--mount", "--pid", "--fork", "sh", "-ec", &inside]),
        );
        let _stop = Undo::shell(format!("pkill -KILL -P {}", container.pid()));
        await_samples(&exporter, "&comm=app", |stack| stack.has_chain(&["_start", "serve", function]));
    }
}
