//! What a running exporter and the one-shot commands give out: metrics, routes and JSON.

use std::{
    net::{TcpListener, UdpSocket},
    process::Command,
};

use pilotlight_tests::{
    Exporter, Metrics, NetNamespace, PATIENCE, Process, eventually_within, http, run_pilotlight, workload,
};
use serde_json::Value;

use crate::frozen::{self, Facts, still_offered};

/// Labels whose values are words of ours, on which queries and alerts select.
const WORDS: [&str; 7] = ["class", "direction", "overflow", "part", "sink", "source", "stack"];

fn metric_facts(metrics: &Metrics) -> Facts {
    let types = metrics.text.lines().filter_map(|line| line.strip_prefix("# TYPE "));
    let mut facts: Facts = types.map(|line| line.replace(' ', " is a ")).collect();
    for sample in &metrics.samples {
        let name = &sample.name;
        for (label, value) in &sample.labels {
            facts.insert(format!("{name}{{{label}}}"));
            facts.extend(WORDS.contains(&label.as_str()).then(|| format!("{name}{{{label}={value}}}")));
        }
        if name == "pilotlight_lost_total" {
            facts.insert(format!(
                "{name}{{source={},reason={}}}",
                sample.label("source"),
                sample.label("reason")
            ));
        }
    }
    facts
}

/// Gathers each key's path, both alone and with its type. A list freezes a key that may be null alone.
fn json_facts(value: &Value, path: &str, facts: &mut Facts) {
    let kind = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(items) => {
            items.iter().for_each(|item| json_facts(item, &format!("{path}[]"), facts));
            "array"
        }
        Value::Object(keys) => {
            keys.iter().for_each(|(key, value)| json_facts(value, &format!("{path}.{key}"), facts));
            "object"
        }
    };
    facts.extend([path.to_owned(), format!("{path}: {kind}")]);
}

/// Sends the request that a line of `routes.txt` names, and checks the answer against the rest of it.
fn assert_route(exporter: &Exporter, line: &str) {
    let (request, answer) = line.split_once(" => ").unwrap();
    let (request, answer): (Vec<_>, Vec<_>) =
        (request.splitn(3, ' ').collect(), answer.splitn(3, ' ').collect());
    let headers: Vec<_> = request.get(2).map(|header| header.split_once(": ").unwrap()).into_iter().collect();
    let response = http::request(exporter.address, request[0], request[1], &headers, &[]).unwrap();
    assert_eq!(response.status.to_string(), answer[0], "{line}: {}", response.text());
    let content_type = response.header("content-type").unwrap_or_default();
    assert!(content_type.starts_with(answer[1]), "{line}: {content_type}");
    assert!(response.text().contains(answer.get(2).unwrap_or(&"")), "{line}: {}", response.text());
}

#[test]
fn a_running_exporter_has_every_released_metric_json_key_and_route() {
    let program = workload("released");
    let target = Process::spawn(&mut Command::new(&program));
    let network = NetNamespace::create();
    // A back end that never answers is enough for the sinks to report on themselves.
    let back_end = TcpListener::bind("127.0.0.1:0").unwrap();
    let (pid, program, url) = (target.pid(), program.display(), back_end.local_addr().unwrap());
    let exporter = Exporter::start(&format!(
        "
window: 500ms
labels: {{cluster: test}}
targets: {{pids: [{pid}]}}
cpu: {{frequency: 199}}
drops: {{classes: {{NO_SOCKET: loss}}}}
probes:
  - {{function: serve_request, binary: '{program}', slow: 1ms, by: [cpu, comm]}}
  - {{function: no_such_function, binary: '{program}'}}
events:
  - {{name: switches, match: sched_switch, where: prev_pid > 0, by: [comm, cpu, prev_pid], stacks: true, snapshot: true}}
  - {{name: calls, match: 'raw_syscalls:sys_*', by: [comm], max_series: 1}}
export:
  otlp: {{endpoint: 'http://{url}', metrics_interval: 1s}}
  pyroscope: {{url: 'http://{url}'}}
"
    ));
    let sender = UdpSocket::bind((network.outer_address, 0)).unwrap();
    let (mut metrics, mut json) = (Facts::new(), Facts::new());
    eventually_within(PATIENCE, "everything to be reported", || {
        sender.send_to(b"to a closed port", (network.inner_address, 9)).unwrap();
        metrics.extend(metric_facts(&exporter.metrics()));
        json_facts(&exporter.status(), "/status ", &mut json);
        for name in ["flame", "timeline", "latencies", "drops"] {
            let route = format!("/page/api/{name}");
            json_facts(
                &exporter.get(&format!("{route}?since=1m")).ok().json(),
                &format!("{route} "),
                &mut json,
            );
        }
        still_offered("metrics.txt", &metrics).and_then(|()| still_offered("json-routes.txt", &json))
    });
    frozen::lines("routes.txt").iter().for_each(|line| assert_route(&exporter, line));
}

#[test]
fn the_one_shot_commands_print_every_released_json_key() {
    let program = workload("released");
    let target = Process::spawn(&mut Command::new(&program));
    let (pid, program) = (target.pid().to_string(), program.to_str().unwrap());
    let commands = [
        ("profile cpu", &["profile", "cpu", "-F", "999"][..]),
        ("latency", &["latency", "serve_request", "--binary", program, "--by", "cpu,comm", "--slow", "1ms"]),
        ("lines", &["lines", program, "serve_request", "--blocks"]),
        ("lines", &["lines", program, "serve_request"]),
        ("events", &["events", "sched_switch", "--by", "comm,cpu,prev_pid", "--stacks"]),
        ("events --list", &["events", "sched_switch", "--list"]),
    ];
    let mut facts = Facts::new();
    // On a busy machine a short run may see nothing, and so print no rows.
    eventually_within(PATIENCE, "every key to be printed", || {
        for (name, command) in commands {
            let printed = run_pilotlight(&[command, &["-p", &pid, "-t", "500ms", "-o", "json"]].concat());
            json_facts(&printed.success().json(), &format!("{name} "), &mut facts);
        }
        still_offered("json-commands.txt", &facts)
    });
}
