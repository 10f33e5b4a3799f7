//! Counts and times on each attach mechanism.

use std::{fs, process::Command};

use pilotlight_tests::{
    Exporter, NetNamespace, Undo, assert_in_guest, eventually, run_pilotlight, sh, wait_until, workload,
};
use tempfile::TempDir;

use crate::{MECHANISMS, driver::*, exporter_with, on_each_mechanism, start_calls};

#[test]
fn each_mechanism_counts_a_thousand_calls_and_times_those_that_sleep_or_change_cpu() {
    let mut calls = start_calls();
    let mut entries = on_each_mechanism("hrtimer_nanosleep", "slow: 100ms");
    entries.extend(on_each_mechanism("sched_setaffinity", ""));
    entries.push(format!("name: uprobe, function: delay, binary: {:?}", workload("calls")));
    let exporter = exporter_with(&entries, Some(&calls));
    let sleeps = ["fentry_hrtimer_nanosleep", "kprobe_hrtimer_nanosleep", "uprobe"];

    let slept = calls.run("delay", 4, 130_000).seconds;
    let metrics = exporter.metrics();
    sleeps.iter().for_each(|probe| assert_timed(&metrics, probe, 4, 0.13, slept));
    for probe in &sleeps[..2] {
        let profile = eventually("the slow stacks", || {
            let profile = exporter.folded(&format!("/debug/pprof/slow?since=5m&probe={probe}"));
            (profile.total() > 0).then_some(profile)
        });
        assert_eq!(
            profile.share(|stack| stack.has_chain(&["main", "delay", "do_syscall_64_[k]"])),
            1.0,
            "{profile}"
        );
    }

    // Each of these calls starts on one CPU and returns on the other.
    let moved = calls.run("change_cpu", 20, 1).seconds;
    let rest = calls.run("delay", 976, 1).seconds;
    let metrics = exporter.metrics();
    sleeps.iter().for_each(|probe| assert_timed(&metrics, probe, 1000, 1e-6, slept + moved + rest));
    for mechanism in MECHANISMS {
        let probe = format!("{mechanism}_sched_setaffinity");
        assert_timed(&metrics, &probe, 20, 0.0, moved);
        assert_eq!(metrics.value("pilotlight_probe_up", &[("probe", &probe), ("mechanism", mechanism)]), 1.0);
    }
}

#[test]
fn of_a_hundred_sleepers_each_is_timed_or_on_kprobes_counted_as_lost() {
    let mut calls = start_calls();
    let exporter = exporter_with(&on_each_mechanism("hrtimer_nanosleep", ""), Some(&calls));
    let done = calls.run("sleepers", 100, 2_000_000);
    assert_timed(&exporter.metrics(), "fentry_hrtimer_nanosleep", 100, 2.0, 100.0 * done.seconds);
    wait_until("the missed returns", || status_of(&exporter, "kprobe_hrtimer_nanosleep")["in_progress"] == 0);
    let metrics = exporter.metrics();
    let (timed, missed) =
        (durations_of(&metrics, "kprobe_hrtimer_nanosleep"), lost(&metrics, "return_missed"));
    // Other processes' sleeps may hold some of the kretprobe's ten places.
    assert!(timed.count > 0.0 && missed > 0.0 && timed.count + missed == 100.0, "{timed:?} and {missed}");
    assert_eq!(timed.at_most(1.0), 0.0);

    let checked = run_pilotlight(&["check", "--config", exporter.config_path().to_str().unwrap()]);
    assert!(checked.stdout.contains("a kretprobe tracks only"), "{}", checked.stdout);
}

#[test]
fn recursive_calls_and_calls_on_two_idle_cpus_at_once_are_each_timed() {
    assert_in_guest();
    let directory = TempDir::new().unwrap();
    let top = directory.path().display();
    let _unmount = Undo::shell(format!("umount -l {top}/both {top}"));
    sh(&format!(
        "mount -t tmpfs none {top}; cd {top}; mkdir low up work both
         mount -t overlay -o lowerdir=low,upperdir=up,workdir=work none both"
    ));
    let mut calls = Calls::start(Command::new(workload("calls")).current_dir(directory.path().join("both")));
    let exporter = exporter_with(
        &[on_each_mechanism("vfs_fallocate", ""), on_each_mechanism("schedule_idle", "by: cpu")].concat(),
        None,
    );

    // An overlay passes the call on to the file system beneath it.
    let allocated = calls.run("allocate", 50, 0);
    let metrics = exporter.metrics();
    MECHANISMS.iter().for_each(|mechanism| {
        assert_timed(&metrics, &format!("{mechanism}_vfs_fallocate"), 100, 0.0, 2.0 * allocated.seconds)
    });

    // Every idle task has the PID 0, and its call lasts for as long as its CPU is busy.
    let long_calls = |mechanism: &str, cpu: &str| {
        let labels = [("probe", &*format!("{mechanism}_schedule_idle")), ("cpu", cpu)];
        let histogram = exporter.metrics().histogram(DURATIONS, &labels);
        histogram.count - histogram.at_most(0.5)
    };
    let all = || MECHANISMS.map(|mechanism| ["0", "1"].map(|cpu| long_calls(mechanism, cpu))).concat();
    let before = all();
    calls.run("spinners", 2, 1_000_000);
    wait_until("a long call on each CPU", || all().iter().zip(&before).all(|(now, before)| now > before));
    assert_eq!(lost(&exporter.metrics(), "never_returned"), 0.0);
}

/// A namespace whose every packet passes thousands of netfilter rules.
fn behind_a_long_chain() -> NetNamespace {
    let (namespace, directory) = (NetNamespace::create(), TempDir::new().unwrap());
    let rules = "meta length 9999 counter\n".repeat(100);
    let jumps = "jump long\n".repeat(200);
    let table = format!(
        "table ip t {{ chain long {{\n{rules}}}\nchain in {{ type filter hook input priority 0;\n{jumps}}}\n}}\n"
    );
    fs::write(directory.path().join("rules"), table).unwrap();
    namespace.sh(&format!("nft -f {}/rules", directory.path().display()));
    namespace
}

#[test]
fn all_three_mechanisms_count_net_rx_action_as_the_kernel_does_and_time_a_known_delay() {
    assert_in_guest();
    let namespace = behind_a_long_chain();
    let start = |mechanism| {
        pilotlight_tests::start_one_shot(&[
            "latency",
            "net_rx_action",
            "--mechanism",
            mechanism,
            "--by",
            "cpu",
            "-o",
            "json",
        ])
    };
    let mut timers = ["fentry", "kprobe", "tracepoint"].map(start);
    // Nothing else in the guest receives a packet.
    let before = receive_softirqs();
    let mut round_trips = namespace.enter(|| loop_packets(1000));
    let truth: Vec<f64> =
        receive_softirqs().iter().zip(before).map(|(after, before)| after - before).collect();
    round_trips.sort_by(f64::total_cmp);
    for timer in &mut timers {
        let result = timer.stop(pilotlight_tests::Signal::SIGINT).success().json();
        assert!(
            truth.iter().sum::<f64>() >= 1000.0 && result["count"] == truth.iter().sum::<f64>(),
            "{truth:?} {result}"
        );
        for series in result["series"].as_array().unwrap() {
            let cpu: usize = series["labels"]["cpu"].as_str().unwrap().parse().unwrap();
            assert_eq!(series["count"], truth[cpu], "{result}");
        }
        // The chain is most of a round trip.
        let share = result["p50_ns"].as_f64().unwrap() / 1e9 / round_trips[500];
        assert!((0.4..1.15).contains(&share), "{share} of {} s: {result}", round_trips[500]);
    }
}

#[test]
fn the_slow_profile_of_net_rx_action_names_an_expensive_netfilter_chain() {
    assert_in_guest();
    let namespace = behind_a_long_chain();
    let config = "window: 1s\ncpu: {frequency: 97}\ndrops: {enabled: false}\nprobes: [{function: net_rx_action, slow: 100us}]";
    let exporter = Exporter::start(config);
    assert_eq!(status_of(&exporter, "net_rx_action")["mechanism"], "fentry");
    wait_until("netfilter in the slow profile", || {
        namespace.enter(|| loop_packets(200));
        let profile = exporter.folded("/debug/pprof/slow?since=5m&probe=net_rx_action");
        profile.stacks.iter().any(|stack| stack.has_chain(&["net_rx_action_[k]", "nft_do_chain_[k]"]))
    });
}

#[test]
fn renamed_functions_and_those_that_share_a_name_attach_and_show_their_symbols() {
    assert_in_guest();
    let candidates =
        |filter: &str| sh(&format!("awk '$2 == \"t\" && NF == 3 {{print $3}}' /proc/kallsyms | {filter}"));
    let renamed = candidates(r"grep -E '^(tcp|udp|ip)_[a-z_]+\.(isra|constprop)\.0$' | head -1");
    let function = renamed.split('.').next().unwrap();
    let exporter = exporter_with(&[format!("function: {function}"), "function: m_start".into()], None);
    let status = status_of(&exporter, function);
    assert!(
        status["mechanism"] == "kprobe" && status["symbol"].as_str().unwrap().contains(renamed.trim()),
        "{status}"
    );

    // One `m_start` lists a process's mappings, another the mounts.
    let symbols = status_of(&exporter, "m_start")["symbol"].as_str().unwrap().split(", ").count();
    assert_eq!(symbols.to_string(), candidates("grep -cx m_start").trim());
    for file in ["/proc/self/maps", "/proc/self/mounts"] {
        let before = durations_of(&exporter.metrics(), "m_start").count;
        (0..50).for_each(|_| drop(fs::read(file).unwrap()));
        assert!(durations_of(&exporter.metrics(), "m_start").count >= before + 50.0, "{file}");
    }
}

#[test]
fn every_preset_attaches() {
    assert_in_guest();
    let _unload = Undo::shell("modprobe -r nfsd nfs");
    sh("modprobe -a nfs nfsd");
    let listed = run_pilotlight(&["check", "--list-presets"]).success().stdout;
    let files = fs::read_dir(pilotlight_tests::checkout().join("config/presets")).unwrap().flatten();
    let names: Vec<_> =
        files.map(|file| file.path().file_stem().unwrap().to_str().unwrap().to_owned()).collect();
    assert!(names.len() >= 5 && names.iter().all(|name| listed.contains(name)), "{listed}");
    let exporter = Exporter::start(&format!("{EXACT}presets: [{}]", names.join(", ")));
    let status = exporter.status();
    let probes = status["probes"].as_array().unwrap();
    assert!(probes.len() > 20 && probes.iter().all(|probe| probe["up"] == true), "{:#}", status["probes"]);
    wait_until("calls", || {
        ["vfs_read", "tcp_sendmsg", "__napi_poll"]
            .iter()
            .all(|probe| calls_of(&exporter.metrics(), probe) > 0.0)
    });
}
