//! The ways to a finding: the command, the routes, a bundle and its viewer.

use std::{fs, process::Command, thread};

use pilotlight_tests::{
    Exporter, NetNamespace, Signal, eventually, pilotlight, run, run_pilotlight, sh, start_one_shot,
    wait_until,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    explain_anywhere::{
        now,
        readers::{LOCKED_OUT, dnsmasq},
        steadily,
    },
    traffic::{deaf, kernel_counter},
};

fn findings_in<'a>(report: &'a Value, pod: &'a NetNamespace) -> Vec<&'a Value> {
    report["findings"].as_array().unwrap().iter().filter(|own| own["victim"]["netns"] == *pod.name).collect()
}

fn unprivileged(arguments: &[&str]) -> Command {
    let mut command = Command::new("setpriv");
    command
        .args(["--bounding-set=-all", "--inh-caps=-all"])
        .arg(pilotlight(&[]).get_program())
        .args(arguments);
    command
}

#[test]
fn two_losses_at_once_are_two_incidents_whose_bundles_open_anywhere() {
    let (pod, folder) = (NetNamespace::create(), TempDir::new().unwrap());
    let (stopped, (asleep, _)) = (dnsmasq(&pod), deaf(&pod, "<b>\u{1b}[2J", "udp", 514));
    let config = "window: 1s\nnode: node-1\nserver: {bearer_token: sesame}";
    let mut exporter =
        Exporter::start_with(config, &["--pid", &format!("{},{}", stopped.pid(), asleep.pid())]);
    let get = |path: &str| exporter.get_with(path, &[("authorization", "Bearer sesame")]).ok();
    stopped.signal(Signal::SIGSTOP);
    thread::scope(|scope| {
        scope.spawn(|| steadily("udp", &pod, 53, 1000));
        steadily("udp", &pod, 514, 300);
    });
    let lost = kernel_counter(&pod, "UdpRcvbufErrors");
    let incidents = eventually("both incidents", || {
        let mut all = get("/incidents").json()["incidents"].as_array().unwrap().clone();
        all.retain(|own| own["findings"][0]["victim"]["netns"] == *pod.name && own["ongoing"] == false);
        (all.iter().map(|own| own["packets"].as_f64().unwrap()).sum::<f64>() == lost).then_some(all)
    });
    assert!(
        get("/metrics")
            .text()
            .lines()
            .any(|line| line.starts_with(r#"pilotlight_incidents_total{cause="reader_stopped"}"#)
                && !line.ends_with(" 0"))
    );

    let ask = |more: &[&str]| {
        run(unprivileged(&["explain", "--url", &exporter.url("/")])
            .args(more)
            .env("PILOTLIGHT_TOKEN", "sesame"))
    };
    let report = ask(&["--since", "10m", "-o", "json"]).success().json();
    let told: Vec<_> = findings_in(&report, &pod)
        .iter()
        .map(|own| json!([own["cause"], own["victim"]["port"], own["victim"]["pid"]]))
        .collect();
    assert_eq!(
        told,
        [json!(["reader_stopped", 53, stopped.pid()]), json!(["reader_blocked", 514, asleep.pid()])]
    );
    let (text, html) = (ask(&[]).success().stdout, ask(&["-o", "html"]).success().stdout);
    assert!(
        text.contains("<b>\u{fffd}[2J (udp :514")
            && !text.contains('\u{1b}')
            && html.contains("&lt;b&gt;")
            && !html.contains("<b>")
    );
    assert!(
        run_pilotlight(&["explain", "--url", &exporter.url("")])
            .exits_with(1)
            .stderr
            .contains("PILOTLIGHT_TOKEN")
    );

    let incident = incidents.iter().find(|own| own["cause"] == "reader_blocked").unwrap();
    let (file, top) = (
        folder.path().join("incident.tar.gz"),
        folder.path().join(format!("pilotlight-{}", incident["id"].as_str().unwrap())),
    );
    fs::write(&file, get(incident["bundle"].as_str().unwrap()).body).unwrap();
    let waits =
        format!("/debug/pprof/offcpu?format=folded&from={}&until={}", incident["from"], incident["until"]);
    let stacks = get(&waits).text();
    wait_until("the watching to end", || get("/status").json()["offcpu"]["pids"] == json!([]));
    exporter.stop(Signal::SIGTERM).success();

    sh(&format!(
        "cd {} && tar xzf incident.tar.gz && gzip -t */profiles/offcpu.pb.gz */profiles/drops.pb.gz",
        folder.path().display()
    ));
    let page = fs::read_to_string(top.join("report.html")).unwrap();
    assert!(
        page.contains("node-1")
            && page.contains("reader_blocked")
            && !page.contains("src=")
            && !page.contains("<a ")
    );
    let packed: Value = serde_json::from_slice(&fs::read(top.join("report.json")).unwrap()).unwrap();
    assert!(
        findings_in(&packed, &pod)
            .iter()
            .any(|own| own["id"] == incident["id"] && own["packets"] == incident["packets"])
    );
    for path in [&file, &top] {
        let again = run(unprivileged(&["explain", "-o", "json"]).arg(path)).success().json();
        let summaries =
            |report| findings_in(report, &pod).iter().map(|own| own["summary"].clone()).collect::<Vec<_>>();
        assert_eq!(summaries(&again), summaries(&report));
    }
    let viewer = Exporter::launch(unprivileged(&["view"]).arg(&file), None);
    assert!(
        !stacks.is_empty() && viewer.get(&waits).ok().text() == stacks && viewer.status()["node"] == "node-1"
    );
    assert!(viewer.get("/incidents").ok().text().contains(incident["id"].as_str().unwrap()));
    assert!(viewer.get("/debug/pprof/profile?seconds=1").text().contains("a recording"));

    let whole = fs::read(&file).unwrap();
    fs::write(&file, &whole[..whole.len() - 4]).unwrap();
    assert!(run(unprivileged(&["explain"]).arg(&file)).exits_with(1).stderr.contains("not a whole bundle"));
}

#[test]
fn with_no_source_it_watches_and_judges_a_reader_that_is_no_target() {
    let pod = NetNamespace::create();
    let (server, _) = deaf(&pod, "sleeper", "udp", 514);
    let mut watching = start_one_shot(&["explain", "--comm", "no-such-program", "-o", "json"]);
    steadily("udp", &pod, 514, 500);
    let report = watching.stop(Signal::SIGINT).success().json();
    let [finding] = findings_in(&report, &pod)[..] else { panic!("{report:#}") };
    let expected = json!(["reader_blocked", server.pid(), kernel_counter(&pod, "UdpRcvbufErrors") as u64]);
    assert_eq!(
        json!([finding["cause"], finding["victim"]["pid"], finding["packets"]]),
        expected,
        "{finding:#}"
    );
    assert!(finding["evidence"].to_string().contains("not among the targets"));
}

#[test]
fn a_loss_that_is_over_before_anybody_looks_has_no_cause_but_is_shown() {
    let (exporter, pod) = (crate::traffic::by_default(), NetNamespace::create());
    let server = dnsmasq(&pod);
    server.signal(Signal::SIGSTOP);
    crate::traffic::send(pod.inner_address, 53, 1000);
    server.signal(Signal::SIGCONT);
    exporter.await_windows(now() + 3.0);
    let report = exporter.get("/explain").ok().json();
    let [finding] = findings_in(&report, &pod)[..] else { panic!("{report:#}") };
    assert_eq!(finding["packets"], kernel_counter(&pod, "UdpRcvbufErrors"));
    // On a machine that is very busy, sending takes long enough for the stop to be seen.
    assert!(["unknown", "reader_stopped"].contains(&finding["cause"].as_str().unwrap()), "{finding:#}");
}

#[test]
fn a_mistake_on_the_command_line_names_its_cause() {
    for (arguments, code, words) in [
        ("--from yesterday", 2, "write Unix seconds"),
        ("--from 20 --until 10", 2, "must be earlier than"),
        ("--since 1h --from 10", 2, "cannot be used with"),
        ("--data-dir /tmp --url localhost:1", 2, "cannot be used with"),
        ("--data-dir /tmp --timeout 5", 2, "are for watching now"),
        ("--url http://me:secret@localhost:1", 2, "PILOTLIGHT_BASIC_AUTH"),
        ("--url 127.0.0.1:1", 1, "cannot ask the exporter at http://127.0.0.1:1"),
        ("/no/such/bundle.tar.gz", 1, "No such file"),
        ("/etc/passwd", 1, "not a whole bundle"),
    ] {
        let error = run(pilotlight(&["explain"]).args(arguments.split(' '))).exits_with(code).stderr;
        assert!(error.contains(words), "{arguments}: {error}");
    }
}

#[test]
fn on_every_route_an_empty_answer_says_why() {
    let busy = pilotlight_tests::Process::spawn(
        Command::new(pilotlight_tests::workload("chain")).args(["plain", "300000"]),
    );
    let config = "window: 500ms\ncpu: {frequency: 199}\nevents: [{match: 'syscalls:sys_enter_reboot', stacks: true}]\ndefault_probes: false";
    let exporter = Exporter::start_with(config, &["--pid", &busy.pid().to_string()]);
    wait_until("samples", || exporter.folded("/debug/pprof/profile?since=1m").total() > 0);
    let cpu = "process_cpu:cpu:nanoseconds:cpu:nanoseconds";
    for (path, reason, words) in [
        ("/debug/pprof/profile?from=1&until=2&format=svg", "nothing_kept", "What is kept reaches from"),
        ("/debug/pprof/profile?since=1m&comm=chian&format=svg", "no_match", "did you mean chain?"),
        ("/debug/pprof/profile?seconds=0.5&pod=web&format=svg", "no_match", "none has the label pod"),
        ("/debug/pprof/events?since=1m&format=svg", "nothing_happened", "has no events"),
        ("/debug/pprof/slow?since=1m&format=svg", "switched_off", "no probe has a slow"),
        ("/debug/pprof/profile?since=1m&comm=x&format=folded", "no_match", ""),
        ("/windows?from=1&until=2", "nothing_kept", "nothing_kept"),
        ("/windows?metric=pilotlight_probe_calls_total", "nothing_happened", "nothing_happened"),
        ("/explain?from=1&until=2&format=text", "nothing_kept", "Nothing is kept"),
        ("/incidents?from=1&until=2", "nothing_kept", "nothing_kept"),
        (&format!("/pyroscope/render?from=now-1m&query={cpu}%7Bcomm=%22x%22%7D"), "no_match", ""),
    ] {
        let answer = exporter.get(path).ok();
        assert!(
            answer.header("pilotlight-empty").is_some_and(|why| why.starts_with(reason)),
            "{path}: {:?}",
            answer.headers
        );
        assert!(answer.text().contains(words), "{path}: {}", answer.text());
    }
    let pprof = exporter.get("/debug/pprof/profile?since=1m&comm=x").ok().gunzip();
    assert!(String::from_utf8_lossy(&pprof).contains("the filters match nothing"));
    for method in ["SelectMergeStacktraces", "SelectMergeProfile", "SelectSeries", "LabelNames", "Series"] {
        let call = format!(r#"{{"profileTypeID": "{cpu}", "start": 1000, "end": 2000, "step": 1}}"#);
        let answer = exporter.post(
            &format!("/querier.v1.QuerierService/{method}"),
            &[("content-type", "application/json")],
            call.as_bytes(),
        );
        assert!(
            answer.ok().header("pilotlight-empty").is_some_and(|why| why.starts_with("nothing_kept")),
            "{method}"
        );
    }
    assert_eq!(exporter.get("/debug/pprof/profile?since=1m").ok().header("pilotlight-empty"), None);
}

#[test]
fn a_wait_that_was_being_profiled_before_its_loss_began_is_the_readers() {
    let (own, pod) = (std::process::id().to_string(), NetNamespace::create());
    let exporter = Exporter::start_with(
        "window: 500ms\noffcpu: {enabled: true}",
        &["--comm", "collector", "--pid", &own],
    );
    let truth = (LOCKED_OUT.stage)(&pod);
    exporter.await_windows(now());
    let report = exporter.get("/explain").ok().json();
    let finding = findings_in(&report, &pod)[0].to_string();
    assert!(truth.mentions.iter().all(|text| finding.contains(text)), "{finding}");
}
