use std::sync::mpsc::channel;

use anyhow::ensure;

use super::*;
use crate::{
    config::{Config, plan::Plan},
    host::Host,
    model::{Labels, Value},
};

/// Counts one for each reading, and shows the node of its settings. A commit waits to be let through.
struct Counting {
    node: String,
    readings: u32,
    in_windows: u32,
    gate: Receiver<()>,
    at_gate: mpsc::Sender<()>,
}

impl Collector for Counting {
    const NAME: &str = "counting";
    type Change = String;

    fn new(_: Arc<Context>) -> Self {
        unreachable!("the tests have no kernel")
    }

    fn prepare(&self, settings: &Arc<Settings>) -> Result<String> {
        ensure!(settings.node != "bad", "refused");
        Ok(settings.node.clone())
    }

    fn commit(&mut self, node: String) {
        self.at_gate.send(()).unwrap();
        self.gate.recv().unwrap();
        self.node = node;
    }

    fn refresh(&mut self) {
        self.readings += 1;
    }

    fn metrics(&self, out: &mut Metrics) {
        out.counter("readings_total", "", Labels::from([("node", &self.node)]), self.readings.into());
    }

    fn status(&self, _: &mut Status) {}

    fn close_window(&mut self, part: &mut WindowPart) {
        part.add_increase("readings_total", Labels::new(), (self.readings - self.in_windows).into());
        self.in_windows = self.readings;
    }

    fn check(_: &Arc<Context>, _: &Arc<Settings>) -> Vec<Health> {
        Vec::new()
    }
}

fn start() -> (Arc<Running>, mpsc::Sender<()>, Receiver<()>) {
    let ((open, gate), (at_gate, arrived)) = (channel(), channel());
    let new = move || Counting { node: "old".into(), readings: 0, in_windows: 0, gate, at_gate };
    (Arc::new(Running::spawn(Host::own().clock, new).unwrap()), open, arrived)
}

fn settings(node: &str) -> Arc<Settings> {
    let config = Config::default();
    Arc::new(Settings { plan: Plan::of(&config), config, node: node.into(), one_shot: false })
}

fn scrape(running: &Arc<Running>) -> (String, Value) {
    let mut metrics = Metrics::default();
    Running::metrics(std::slice::from_ref(running), &mut metrics);
    let (labels, value) = metrics.family("readings_total").unwrap().series.iter().next().unwrap();
    (labels.get("node").to_owned(), value.clone())
}

fn close_window(running: &Running) -> f64 {
    let end = running.clock.now();
    running.announce_end();
    running.contribute(end).into_sums().1.iter().map(|increase| increase.amount).sum()
}

#[test]
fn a_change_that_is_refused_or_abandoned_leaves_no_trace() {
    let (running, open, _arrived) = start();
    assert_eq!(running.prepare(&settings("bad")).err().unwrap().to_string(), "refused");
    drop(running.prepare(&settings("abandoned")).unwrap());
    assert_eq!(scrape(&running), ("old".into(), Value::Number(1.0)));
    open.send(()).unwrap();
    running.prepare(&settings("new")).unwrap().commit();
    assert_eq!(scrape(&running), ("new".into(), Value::Number(2.0)));
}

#[test]
fn a_collector_that_hangs_holds_up_no_reader_and_its_counts_reach_a_later_window() {
    let (running, open, arrived) = start();
    scrape(&running);
    let prepared = running.prepare(&settings("new")).unwrap();
    let committing = std::thread::spawn(move || prepared.commit());
    arrived.recv().unwrap();
    (0..100).for_each(|_| assert_eq!(scrape(&running), ("old".into(), Value::Number(1.0))));
    assert_eq!(close_window(&running), 0.0);

    open.send(()).unwrap();
    committing.join().unwrap();
    // Its answer comes after those to the two requests that waited.
    drop(running.prepare(&settings("new")));
    assert_eq!(close_window(&running), 4.0);
}
