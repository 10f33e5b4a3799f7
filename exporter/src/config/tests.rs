use std::time::Duration;

use proptest::prelude::*;

use super::{
    Config, Invalid,
    drops::Class,
    value::{Share, Size, Span},
    yaml,
};

const CLEAN: &str = "\
listen: 127.0.0.1:9000
window: 90s
labels: {cluster: prod, version: '1.10'}
targets:
  comms: [nginx]
cpu:
  enabled: false
  frequency: 97
limits:
  cpu: 2%
  cpu_per_core: 2%
  memory: 128MiB
";

fn parsed(text: impl AsRef<[u8]>) -> Config {
    Config::parse("p.yml", text.as_ref()).unwrap_or_else(|error| panic!("{error}"))
}

fn refusal(text: impl AsRef<[u8]>) -> String {
    Config::parse("p.yml", text.as_ref()).expect_err("the config is bad").0
}

#[test]
fn a_clean_file_gives_the_values_in_it() {
    let config = parsed(CLEAN);
    assert_eq!(config.listen.to_string(), "127.0.0.1:9000");
    assert_eq!(config.window.0, Duration::from_secs(90));
    assert_eq!(config.labels["version"], "1.10");
    assert_eq!(config.targets.comms, ["nginx"]);
    assert_eq!((config.cpu.enabled, config.cpu.frequency.0), (false, 97));
    assert_eq!((config.limits.cpu, config.limits.memory.0), (Share(Some(0.02)), 134_217_728));
}

#[test]
fn a_file_as_people_save_it_equals_the_clean_one() {
    let marked = format!("\u{feff}{}", CLEAN.replace('\n', "\r\n"));
    let saved = [
        marked.clone().into_bytes(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        [b"# caf\xe9\n", CLEAN.as_bytes()].concat(),
        format!("%YAML 1.2\n---\n# note\n{CLEAN}...\n").into_bytes(),
        format!("---\n{CLEAN}---\n").into_bytes(),
        format!("{CLEAN}drops:\nprobes:\n  - # none\nevents: {{}}\nexport: []\nhistory: ~").into_bytes(),
    ];
    for bytes in saved {
        assert_eq!(parsed(&bytes), parsed(CLEAN), "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn other_spellings_of_a_value_equal_the_clean_one() {
    for (clean, other) in [
        ("127.0.0.1", "localhost"),
        ("90s", "1m30s"),
        ("90s", "1.5m"),
        ("'1.10'", "1.10"),
        ("[nginx]", "nginx"),
        ("false", "\"false\""),
        ("false", "No"),
        ("97", "'97'"),
        ("128MiB", "128Mi"),
        ("128MiB", "134217728"),
        ("2%\n  cpu_per_core: 2%", "&share 2 %\n  cpu_per_core: *share"),
        ("cpu:\n  enabled: false", "x-base: &base {enabled: false, frequency: 5}\ncpu:\n  <<: *base"),
    ] {
        assert_eq!(parsed(CLEAN.replace(clean, other)), parsed(CLEAN), "{other}");
    }
}

#[test]
fn yaml_1_2_that_libyaml_does_not_scan_equals_its_plain_form() {
    for (written, plain) in [
        ("{listen: :9947, cpu:, drops:}", "listen: :9947"),
        (
            "events: [{match: [\n  :sched_switch, sched:*]}]",
            "events: [{match: [':sched_switch', 'sched:*']}]",
        ),
        ("events: [{match: [?ched_switch]}]", "events: [{match: '?ched_switch'}]"),
        ("labels: {a: > 5ms, b: |x, c: ?y, d: ::1}", "labels: {a: '> 5ms', b: '|x', c: '?y', d: '::1'}"),
        ("node: >-\n  a [?b]\n? window\n: 5s", "{node: 'a [?b]', window: 5s}"),
        ("{ \"window\"\n:\"5s\"\n, node\r\n  : a }", "{window: 5s, node: a}"),
        ("# note\n\t{\"window\": \"5s\"}", "window: 5s"),
        ("---\n\twindow: 5s", "window: 5s"),
        ("window: 5s\n\t\n\t# note\ncpu:\n  enabled: no\n  \t\n", "{window: 5s, cpu: {enabled: no}}"),
        ("probes:\n-\tf\n- \tg\nnode:\n  \ta", "{probes: [f, g], node: a}"),
        ("node: |\n  a\n  \t\n  -\tb\n\t\nwindow: 5s", r#"{node: "a\n\t\n-\tb\n", window: 5s}"#),
        ("node: |\n  a", r#"node: "a\n""#),
        ("# \x1b \u{85}window: 5s\nnode: a\u{2028}b", r#"node: "a\u2028b""#),
        ("%YAML 1.3\n%OTHER\n---\n...\nwindow: 5s", "window: 5s"),
        ("cpu: {enabled: !!bool no, frequency: !!int 1_0}", "cpu: {enabled: no, frequency: 10}"),
        ("x-a: &größe.1 7\ncpu: {frequency: *größe.1}", "cpu: {frequency: 7}"),
    ] {
        assert_eq!(parsed(written), parsed(plain), "{written}");
    }
}

#[test]
fn an_alias_means_the_latest_anchor_of_its_name() {
    let config = parsed(
        "x-1: &a 1\ncpu: {frequency: *a}\nx-2: &a 200\nx-3: &b 300\nlimits: {series: *a}\nnode: 'x &a *a' # &a",
    );
    assert_eq!((config.cpu.frequency.0, config.limits.series.0), (1, 200));
    assert_eq!(config.node.unwrap(), "x &a *a");
}

#[test]
fn text_keeps_its_spelling_and_numbers_their_value() {
    for word in ["1.10", "0x10", "True", "1e3", "007", "no", "99999999999999999999999999"] {
        let config = parsed(format!("labels: {{a: {word}}}\nserver: {{bearer_token: {word}}}"));
        assert_eq!((&*config.labels["a"], &*config.server.bearer_token.unwrap().0), (word, word));
    }
    let config = parsed("cpu: {frequency: 0x10}\nlimits: {memory: 1e9, cpu: False}\nlabels: {a: }");
    assert_eq!((config.cpu.frequency.0, config.limits.memory.0), (16, 1_000_000_000));
    assert_eq!((config.limits.cpu, &*config.labels["a"]), (Share(None), ""));
}

#[test]
fn loose_shapes_equal_the_strict_ones() {
    for (loose, strict) in [
        ("targets: {comms: 'Web Content', pids: 5, pods: ''}", "targets: {comms: [Web Content], pids: [5]}"),
        ("probes: f", "probes: [f]"),
        ("probes: [{function: f, slow: , other: }]", "probes: [f]"),
        ("events: [{match: [[a, b], c], where: }]", "events: [{match: [a, b, c]}]"),
        ("export: {otlp: [], pyroscope: }", "export: {otlp: {}}"),
        ("export: {otlp: {protocol: GRPC, metrics: 0}}", "export: {otlp: {protocol: grpc, metrics: false}}"),
        (
            "x-a: &a {frequency: 5}\nx-b: &b {<<: *a, enabled: no}\ncpu: {<<: [*b, {frequency: 7}], enabled: y}",
            "cpu: {frequency: 5}",
        ),
    ] {
        assert_eq!(parsed(loose), parsed(strict), "{loose}");
    }
}

#[test]
fn the_defaults_that_no_file_shows_are_those_of_the_first_release() {
    let spelt_out = "
probes: [{function: f, mechanism: auto, sample: 1, max_series: 64}]
events: [{match: e, max_series: 256, stacks: false, snapshot: false}]
export: {flush_timeout: 5s}
server: {max_requests: 256, max_request_size: 32KiB, max_profile_duration: 5m, timeout: 20s}";
    assert_eq!(parsed("probes: [f]\nevents: [{match: e}]"), parsed(spelt_out));
}

#[test]
fn an_empty_file_is_the_default() {
    for text in ["", "\n", "# nothing\n", "---\n", "{}"] {
        assert_eq!(parsed(text), Config::default(), "{text:?}");
    }
}

#[test]
fn a_port_after_a_colon_listens_everywhere() {
    assert_eq!(parsed("listen: :9947").listen.to_string(), "0.0.0.0:9947");
    assert_eq!(parsed("listen: '[::1]:9947'").listen.to_string(), "[::1]:9947");
}

#[test]
fn a_class_is_read_in_any_case() {
    assert_eq!(parsed("drops: {classes: {NO_SOCKET: Loss}}").drops.classes["NO_SOCKET"], Class::Loss);
}

#[test]
fn an_error_names_the_file_line_key_and_fix() {
    for (text, place, fix) in [
        ("\ncpu:\n  frequncy: 5", "3: cpu.frequncy", "did you mean frequency?"),
        ("cpu:\nfrequency: 5", "2: frequency", "belongs under cpu"),
        ("cpu:\n  window: 5s", "2: cpu.window", "belongs at the top level"),
        ("cpu:\n  zzz:", "2: cpu.zzz", "the keys here are debug_dirs, debuginfod, dispatch_frames, enabled"),
        ("cpu:\n  frequency: 0", "2: cpu.frequency", "from 1 to 10000"),
        ("targets:\n  pids: [null]", "2: targets.pids[0]", "found nothing"),
        ("limits:\n  series: 10.000", "2: limits.series", "digits only"),
        ("cpu:\n  enabled: maybe", "2: cpu.enabled", "true or false"),
        ("cpu:\n  stack_bytes: 1MiB", "2: cpu.stack_bytes", "from 8KiB to 256KiB"),
        ("cpu:\n  stack_bytes: 9KiB", "2: cpu.stack_bytes", "write 12KiB"),
        ("cpu:\n  frequency:5", "1: cpu", "a space after each colon"),
        ("limits:\n  memory: 64MB", "2: limits.memory", "1000s or in 1024s; write 64MiB"),
        ("limits:\n  memory: 64", "2: limits.memory", "64B is out of range"),
        ("limits:\n  cpu: 0.5", "2: limits.cpu", "could be a fraction"),
        ("window: 10", "1: window", "lacks a unit"),
        ("window: 0s", "1: window", "from 100ms to 10m"),
        ("history: 1M", "1: history", "minutes or months"),
        ("window: 1m\nhistory: 30s", "2: history", "from 1m to 1w"),
        ("listen: 9947", "1: listen", "localhost:9947"),
        ("listen: :99999", "1: listen", "up to 65535"),
        ("labels:\n  a: b\n  k8s.zone: c", "3: labels.k8s.zone", "write k8s_zone"),
        ("labels:\n  a: “b”", "2: labels.a", "typographic quotes"),
        (
            "targets:\n  comms:\n    - a\n    - kube-controller-manager",
            "4: targets.comms[1]",
            "\"kube-controller\"",
        ),
        ("targets:\n  comms: a, b", "2: targets.comms", "[a, b]"),
        ("targets:\n  comms:\n    -a\n    -b", "2: targets.comms", "[a, b]"),
        ("x-a: &a\n  frequency: 0\ncpu:\n  <<: *a", "2: cpu.frequency", "from 1 to"),
        ("probes:\n  - # gone\n  - f\n  - name: g", "4: probes[1].function", "function is missing"),
        ("cpu:\n  <<: 5", "2: cpu.<<", "only keys and values"),
        ("\nnode: {{ name }}", "2: node", "template"),
        ("targets:\n  comms:\n    - !a", "3: targets.comms[0]", "in quotes"),
        ("targets:\n  runtimes: [crio]", "2: targets.runtimes[0]", "did you mean cri-o?"),
        ("drops:\n  classes:\n    NO_SOCKET: los", "3: drops.classes.NO_SOCKET", "did you mean loss?"),
        ("drops:\n  classes:\n    no_socket: loss", "3: drops.classes.no_socket", "NO_SOCKET"),
        ("window: 1s\ncpu:\nwindow: 2s", "3: window", "also on line 1"),
        ("window: 1s\n---\nwindow: 2s", "3", "second document"),
        ("node:\u{a0}a\nwindow: 1s", "2", "no-break space"),
        ("```yaml\nwindow: 1s\n```", "1", "Markdown fence"),
        ("cpu:\n\tfrequency: 5", "2", "spaces"),
    ] {
        let error = refusal(text);
        assert!(error.starts_with(&format!("p.yml:{place}:")) && error.contains(fix), "{text:?}: {error}");
    }
    assert!(refusal(b"window: 1s\nnode: caf\xe9").starts_with("p.yml:2: this is not UTF-8"));
}

#[test]
fn huge_deep_and_exploding_files_are_refused() {
    assert!(refusal("# padding\n".repeat(110_000)).contains("larger than 1 MiB"));
    assert!(Config::load("/dev/zero".as_ref()).unwrap_err().0.contains("larger than 1 MiB"));
    for opener in ["[", "{", "{a: ", "[']',", "- "] {
        let error = refusal(opener.repeat(200_000));
        assert!(error.contains("nested"), "{opener}: {error}");
    }
    assert!(refusal("? ".repeat(200_000)).contains("a key must be a name"));
    let wide = format!("x-a: &a [{}]\nx-b: [{}]", "a,".repeat(5000), "*a,".repeat(5000));
    assert!(refusal(wide).contains("aliases"));
    let chain =
        |link: fn(usize) -> String| (1..60).fold("x-0: &a0 {k: v}\n".to_owned(), |text, n| text + &link(n));
    let doubling = chain(|n| format!("x-{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
    assert!(refusal(doubling).contains("aliases"));
    let merging = chain(|n| format!("x-{n}: &a{n} {{<<: [*a{0}, *a{0}, *a{0}]}}\n", n - 1));
    assert!(refusal(merging).contains("aliases"));
    assert!(refusal(chain(|n| format!("x-{n}: &a{n} [*a{}]\n", n - 1))).contains("nested"));
    assert!(refusal("x-a: &a [*a]").contains("inside its own anchor"));
}

#[test]
fn errors_never_repeat_a_secret() {
    for text in [
        "export: {otlp: {endpoint: 'http://a', headers: 'Authorization: Bearer hunter2'}}",
        "export: {otlp: {endpoint: 'http://a', headers: [hunter2]}}",
        "export: {otlp: {endpoint: 'ftp://me:hunter2@a'}}",
        "export: {password:hunter2}",
        "export:\n  token: \"hunter2",
        "listen: http://me:hunter2@a",
        "server: {bearer_token: *hunter2}",
        "server: {bearer_token: !hunter2 }",
        "server: {bearer_token hunter2}",
        "server: {timeout: hunter2, bearer_token: hunter2}",
        "hunter2",
    ] {
        assert!(!refusal(text).contains("hunter2"), "{}", refusal(text));
    }
    let careless = |_: &Config| Err(Invalid::at("server.bearer_token", "hunter2 is bad"));
    let error = yaml::read("p.yml", b"server: {bearer_token: hunter2}", careless).unwrap_err();
    assert_eq!(error.0, "p.yml:1: server.bearer_token: <hidden> is bad");
}

#[test]
fn durations_are_read_as_prometheus_reads_them() {
    for (text, seconds) in
        [("0", 0.0), ("1h30m", 5400.0), ("2w1d", 1_296_000.0), ("1s500ms", 1.5), ("250µs", 25e-5)]
    {
        assert_eq!(text.parse(), Ok(Span(Duration::from_secs_f64(seconds))), "{text}");
    }
    for text in ["", "s", "-1s", "1m30", "30s1m", "1s1s", "1,5s", "9999999y"] {
        assert!(text.parse::<Span>().is_err(), "{text}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn printed_values_read_back(number in 0..1u64 << 50) {
        let (span, size) = (Span(Duration::from_nanos(number)), Size(number));
        prop_assert_eq!(span.to_string().parse(), Ok(span));
        prop_assert_eq!(size.to_string().parse(), Ok(size));
    }

    #[test]
    fn a_damaged_file_is_read_or_refused_with_its_name(at in 0..CLEAN.len(), junk in r#"[\[\]{}&*!|>'"%:,?#<\n\t a1é-]{1,6}"#) {
        let text = format!("{}{junk}{}", &CLEAN[..at], &CLEAN[at..]);
        if let Err(error) = Config::parse("p.yml", text.as_bytes()) {
            prop_assert!(error.0.starts_with("p.yml:"), "{error}");
        }
    }
}

#[test]
fn the_default_file_equals_the_built_in_default() {
    assert_eq!(parsed(include_str!("../../../config/default.yml")), Config::default());
}
