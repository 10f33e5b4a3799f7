//! Replays of real runs. Each folder in `recorded/` is the data folder of a suite that stages causes of loss, with
//! the cause of each scene in `scenes.json`. docs/testing.md says how to record them again.

use std::{fs, path::Path, sync::Arc};

use serde::Deserialize;

use super::{tracker::Incidents, *};
use crate::{
    model::{Labels, Limit, Loss, Measure, Observation, ProfileKind, Window},
    record::store::Recording,
};

const ROOM: usize = 64 << 20;
const RUNS: [&str; 2] = ["host", "guest"];

#[derive(Deserialize)]
struct Scene {
    name: String,
    cause: String,
    netns: String,
    mentions: Vec<String>,
}

fn empty_history() -> Arc<History> {
    let history = History::new(Duration::MAX);
    for (route, measure) in [
        (stacks::CPU, Measure::SampledTime),
        (stacks::WAITS, Measure::ElapsedTime),
        (stacks::DROPS, Measure::Count),
    ] {
        history.register(ProfileKind { route, type_id: "", counted: "", measure });
    }
    history
}

fn recorded(run: &str) -> (Vec<Window>, Vec<Scene>) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/explain/recorded").join(run);
    let history = Recording::open(&folder, empty_history()).unwrap().history;
    let (from, until) = history.reach().unwrap();
    let windows = history.scan(from, until, Detail::All).map(Arc::unwrap_or_clone).collect();
    (windows, serde_json::from_slice(&fs::read(folder.join("scenes.json")).unwrap()).unwrap())
}

fn report_of(windows: impl IntoIterator<Item = Window>) -> Report {
    let history = empty_history();
    windows.into_iter().for_each(|window| history.push(window));
    explain(&history, "node-1", history.reach().unwrap(), ROOM)
}

fn named<'a>(scenes: &'a [Scene], name: &str) -> &'a Scene {
    scenes.iter().find(|scene| scene.name == name).expect(name)
}

fn observations(windows: &mut [Window]) -> impl Iterator<Item = &mut Observation> {
    windows.iter_mut().flat_map(|window| &mut window.observations)
}

impl Scene {
    fn first_of<'a>(&self, findings: &'a [Finding]) -> Option<&'a Finding> {
        let own = findings.iter().filter(|finding| finding.victim.netns.as_ref() == Some(&self.netns));
        own.max_by_key(|finding| finding.packets)
    }
}

#[test]
fn each_scene_gets_its_cause_with_its_evidence_and_every_cause_but_ec2s_has_a_scene() {
    let mut unstaged: Vec<_> = causes::ALL.iter().map(|cause| cause.name).collect();
    for (windows, scenes) in RUNS.map(recorded) {
        let findings = report_of(windows).findings;
        assert!(findings.is_sorted_by_key(|finding| Reverse(finding.packets)));
        for scene in scenes {
            let json = serde_json::to_string(scene.first_of(&findings).expect(&scene.name)).unwrap();
            let texts = scene.mentions.iter().cloned().chain([format!(r#""cause":"{}""#, scene.cause)]);
            texts.for_each(|text| assert!(json.contains(&text), "{}: no {text} in {json}", scene.name));
            unstaged.retain(|cause| *cause != scene.cause);
        }
    }
    assert_eq!(unstaged, ["nic_allowance"]);
}

#[test]
fn a_loss_that_is_seen_only_in_part_has_its_cause_or_none_but_never_another() {
    for (windows, scenes) in RUNS.map(recorded) {
        let whole = report_of(windows.clone()).findings;
        let all: Vec<_> = windows.iter().flat_map(|window| &window.observations).map(|own| own.end).collect();
        let stretches =
            (1..=3).flat_map(|readings| all.windows(readings)).map(|ends| ends[0]..=ends[ends.len() - 1]);
        for stretch in stretches {
            let near = windows.iter().filter(|window| {
                window.start < *stretch.end() + HINDSIGHT && window.end + HINDSIGHT > *stretch.start()
            });
            let findings = report_of(near.cloned().map(|mut window| {
                window.observations.retain(|own| stretch.contains(&own.end));
                window
            }))
            .findings;
            for right in scenes.iter().filter_map(|scene| scene.first_of(&whole)) {
                for finding in findings.iter().filter(|own| own.is_of_same_loss(right)) {
                    assert!(
                        [&*right.cause, Finding::UNKNOWN].contains(&&*finding.cause),
                        "{}: {finding:#?}",
                        right.summary
                    );
                }
            }
        }
    }
}

#[test]
fn without_looks_at_its_socket_a_readers_loss_is_unknown_and_still_shown() {
    let (mut windows, scenes) = recorded("host");
    observations(&mut windows).for_each(|own| own.sockets.clear());
    let findings = report_of(windows).findings;
    for scene in
        scenes.iter().filter(|scene| scene.cause.starts_with("reader_") || scene.cause.ends_with("_small"))
    {
        let finding = scene.first_of(&findings).unwrap();
        assert!(
            finding.cause == Finding::UNKNOWN && finding.victim.comm.is_some() && finding.packets > 0,
            "{finding:#?}"
        );
    }
}

#[test]
fn incidents_that_are_made_window_by_window_are_the_findings_and_outlive_their_windows() {
    let ((windows, scenes), history, mut incidents) =
        (recorded("host"), empty_history(), Incidents::default());
    let whole = report_of(windows.clone());
    for (index, window) in windows.iter().enumerate() {
        history.push(window.clone());
        incidents.follow(window, &history, ROOM, index + 1 == windows.len());
    }
    while history.shrink(false) {}
    let later = explain(&history, "node-1", (whole.from, whole.until), ROOM).findings;
    let mut metrics = crate::model::Metrics::default();
    history.metrics(&mut metrics);
    for scene in &scenes {
        let told =
            |findings| scene.first_of(findings).map(|own| (&own.id, &own.cause, own.packets, own.until));
        assert_eq!(told(&later), told(&whole.findings), "{}", scene.name);
        let count = &metrics.family("pilotlight_incidents_total").unwrap().series
            [&Labels::from([("cause", &scene.cause)])];
        let found = whole.findings.iter().filter(|own| own.cause == scene.cause).count();
        assert_eq!(count, &crate::model::Value::Number(found as f64), "{}", scene.cause);
    }
}

/// No EC2 instance was at hand, so this loss is made up from the ENA driver's names.
#[test]
fn an_allowance_is_told_with_the_nics_own_counter() {
    let at = |second| SystemTime::UNIX_EPOCH + Duration::from_secs(second);
    let labels = Arc::new(Labels::from([
        ("reason", "NIC_ALLOWANCE_LINKLOCAL"),
        ("netns", "host"),
        ("interface", "ens5"),
    ]));
    let limit =
        Some(Limit::Nic { driver: "ena".into(), counter: "linklocal_allowance_exceeded".into(), ring: None });
    let losses = vec![Loss { labels, packets: 1200, limit }];
    let observations =
        vec![Observation { start: at(60), end: at(70), losses, sockets: Vec::new(), cpus: Vec::new() }];
    let [finding] = &report_of([Window { observations, ..Window::empty(at(60), at(70)) }]).findings[..]
    else {
        panic!()
    };
    assert!(
        finding
            .summary
            .starts_with("ens5 lost 1,200 packets from 00:01:00 to 00:01:10 UTC. The instance was over")
    );
    assert!(
        finding.cause == "nic_allowance"
            && finding.evidence[0].text.contains("linklocal_allowance_exceeded")
            && finding.fix.contains("DNS")
    );
}

#[test]
fn an_incident_that_goes_on_for_minutes_has_its_count_and_its_end_at_every_window() {
    let (history, mut incidents) = (empty_history(), Incidents::default());
    let labels = Arc::new(Labels::from([("reason", "CONNTRACK_FULL"), ("netns", "host")]));
    for index in 1..=30 {
        let [start, end] =
            [index, index + 1].map(|own| SystemTime::UNIX_EPOCH + Duration::from_secs(600 + own * 10));
        let losses = vec![Loss { labels: labels.clone(), packets: 100, limit: None }];
        let observations = vec![Observation { start, end, losses, sockets: Vec::new(), cpus: Vec::new() }];
        let window = Window { observations, ..Window::empty(start, end) };
        history.push(window.clone());
        incidents.follow(&window, &history, ROOM, false);
        let all = history.incidents(|list| list.all());
        assert_eq!(Vec::from_iter(all.iter().map(|own| (own.packets, own.until))), [(index * 100, end)]);
    }
}

#[test]
fn two_sockets_on_one_port_each_have_their_cause_told() {
    let (mut windows, scenes) = recorded("host");
    let [blocked, busy] = ["thread_locked_out", "thread_busy"].map(|name| named(&scenes, name));
    for observation in observations(&mut windows) {
        let losses = observation.losses.iter_mut().map(|own| &mut own.labels);
        let all = losses.chain(observation.sockets.iter_mut().map(|own| &mut own.labels));
        all.filter(|labels| labels.get("netns") == busy.netns)
            .for_each(|labels| Arc::make_mut(labels).set("netns", &*blocked.netns));
    }
    let findings = report_of(windows).findings;
    let finding = blocked.first_of(&findings).unwrap();
    assert!(
        finding.cause == "reader_busy" && finding.why.ends_with("the cause was reader_blocked."),
        "{finding:#?}"
    );
    assert!(
        finding
            .evidence
            .iter()
            .any(|own| own.text.contains("Another socket") && own.text.contains("append_to_journal"))
    );
}

#[test]
fn a_loss_that_went_on_after_its_socket_was_watched_says_so() {
    let (mut windows, scenes) = recorded("host");
    let scene = named(&scenes, "veth_mtu");
    let is_its = |labels: &Labels| labels.get("comm") == "dnsmasq" && labels.get("netns") == scenes[0].netns;
    let all = || windows.iter().flat_map(|window| &window.observations);
    let loss = all().flat_map(|own| &own.losses).find(|own| is_its(&own.labels)).unwrap().clone();
    let end =
        all().rfind(|own| own.losses.iter().any(|loss| loss.labels.get("netns") == scene.netns)).unwrap().end;
    let began = all().find(|own| own.losses.iter().any(|loss| is_its(&loss.labels))).unwrap().end;
    for own in observations(&mut windows).filter(|own| (began..end).contains(&own.end)) {
        own.add_loss(loss.clone());
    }
    let findings = report_of(windows).findings;
    assert!(scenes[0].first_of(&findings).unwrap().why.contains("It was last watched at"));
}

#[test]
fn a_few_stray_packets_are_counted_but_are_no_finding() {
    let [start, end] = [60, 70].map(|second| SystemTime::UNIX_EPOCH + Duration::from_secs(second));
    let losses =
        vec![Loss { labels: Arc::new(Labels::from([("reason", "IP_INNOROUTES")])), packets: 3, limit: None }];
    let observations = vec![Observation { start, end, losses, sockets: Vec::new(), cpus: Vec::new() }];
    let Report { findings, notes, .. } = report_of([Window { observations, ..Window::empty(start, end) }]);
    assert!(findings.is_empty() && notes.len() == 1 && notes[0].contains("3 packets in all"), "{notes:?}");
}

#[test]
fn a_table_or_queue_that_has_drained_by_the_last_reading_was_still_full() {
    let (windows, scenes) = recorded("guest");
    for scene in ["rate_limit", "neighbours", "udp_mem"].map(|name| named(&scenes, name)) {
        let mut windows = windows.clone();
        let losses = observations(&mut windows).flat_map(|own| &mut own.losses);
        let last = losses
            .filter(|own| own.labels.get("netns") == scene.netns && own.limit.is_some())
            .last()
            .unwrap();
        last.packets *= 1000;
        match last.limit.as_mut().unwrap() {
            Limit::Qdisc(qdisc) => qdisc.queued_packets = 0,
            Limit::Neighbours { entries, .. } => *entries = 0,
            Limit::SocketMemory { pages, slack, .. } => (*pages, *slack) = (0, 0),
            other => panic!("{other:?}"),
        }
        assert_eq!(scene.first_of(&report_of(windows).findings).unwrap().cause, scene.cause);
    }
}

#[test]
fn a_reader_that_spends_its_quota_is_not_starved_however_long_it_also_queues() {
    let (mut windows, scenes) = recorded("host");
    for socket in observations(&mut windows).flat_map(|own| &mut own.sockets) {
        socket.queue.throttled = 0;
        socket
            .threads
            .iter_mut()
            .for_each(|own| own.times.runqueue += std::mem::take(&mut own.times.throttled));
    }
    let findings = report_of(windows).findings;
    let finding = named(&scenes, "dnsmasq_throttled").first_of(&findings).unwrap();
    assert_eq!(finding.cause, Finding::UNKNOWN);
    assert!(
        finding.evidence.iter().any(|own| own.text.contains("CPU quota of 0.05 cores ran out")),
        "{finding:#?}"
    );
}

#[test]
fn a_rate_limit_whose_queue_is_far_from_its_limit_is_not_called_full() {
    let (mut windows, scenes) = recorded("host");
    for loss in observations(&mut windows).flat_map(|own| &mut own.losses) {
        if let Some(Limit::Qdisc(qdisc)) = &mut loss.limit {
            qdisc.limit_bytes = Some(1_000_000);
        }
    }
    let scene = named(&scenes, "rate_limit");
    assert_eq!(scene.first_of(&report_of(windows).findings).unwrap().cause, Finding::UNKNOWN);
}

#[test]
fn a_qdisc_that_was_never_read_is_not_called_full() {
    let (mut windows, scenes) = recorded("host");
    observations(&mut windows).flat_map(|own| &mut own.losses).for_each(|loss| loss.limit = None);
    let findings = report_of(windows).findings;
    let finding = named(&scenes, "rate_limit").first_of(&findings).unwrap();
    assert!(finding.cause == Finding::UNKNOWN && finding.why.contains("could not be read"), "{finding:#?}");
}
