//! Shows each Prometheus scraper a new series of a counter as 0 once, which lets `rate()` see its first
//! increase. Every other client gets the true value.

use std::{
    collections::{HashMap, VecDeque},
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    time::{Duration, Instant},
};

use hyper::{HeaderMap, header};
use parking_lot::Mutex;

use crate::model::{Metrics, Start, Value};

/// Prometheus sends it, and so do the agents that scrape as Prometheus does.
const TIMEOUT_HEADER: &str = "x-prometheus-scrape-timeout-seconds";
const MAX_SCRAPERS: usize = 64;
/// A scraper that is new to us may have stored an older series from another address, and would take a 0
/// for a reset. This is twice the longest interval that the alerts allow.
const YOUNG: Duration = Duration::from_secs(120);

/// The other end of one connection.
pub struct Client {
    address: Option<IpAddr>,
    /// Two scrapers that look alike are told apart for as long as they keep their connections.
    shown: Mutex<Option<Shown>>,
}

impl Client {
    pub fn at(address: Option<IpAddr>) -> Self {
        Self { address, shown: Mutex::default() }
    }
}

/// What each scraper has been shown, by a hash of its address and headers.
#[derive(Default)]
pub struct Scrapers {
    known: HashMap<u64, (Instant, Shown)>,
    hasher: RandomState,
}

#[derive(Clone)]
struct Shown {
    /// The series that started by this time have had their 0.
    settled: u64,
    /// Later starts that have been shown as 0, each with until when it stays so.
    held: VecDeque<(u64, Instant)>,
}

impl Scrapers {
    /// If the request is a scraper's, sets to 0 the series that are new to it.
    pub fn hold_at_zero(
        &mut self,
        client: &Client,
        headers: &HeaderMap,
        metrics: &mut Metrics,
        now: Instant,
    ) {
        let (agent, timeout) = (headers.get(header::USER_AGENT), headers.get(TIMEOUT_HEADER));
        if timeout.is_none() && !agent.is_some_and(|agent| agent.as_bytes().starts_with(b"Prometheus/")) {
            return;
        }
        let key = self.hasher.hash_one((client.address, agent, timeout, headers.get(header::ACCEPT)));
        if self.known.len() >= MAX_SCRAPERS && !self.known.contains_key(&key) {
            let idlest = self.known.iter().min_by_key(|(_, (seen, _))| *seen).map(|(&key, _)| key);
            idlest.and_then(|key| self.known.remove(&key));
        }
        let starts = || metrics.families().flat_map(|family| family.starts.values());
        let newest = starts().max_by_key(|start| start.time).copied();
        let (seen, shown) = self.known.entry(key).or_insert_with(|| {
            let old = starts().filter(|start| start.age > YOUNG).map(|start| start.time);
            (now, Shown { settled: old.max().unwrap_or(0), held: VecDeque::new() })
        });
        let settled = client.shown.lock().get_or_insert_with(|| shown.clone()).advance(newest, now);
        shown.advance(newest, now);
        *seen = now;

        for family in metrics.families_mut() {
            for (labels, _) in family.starts.iter().filter(|(_, start)| start.time > settled) {
                family.series.insert(labels.clone(), Value::Number(0.0));
            }
        }
    }
}

impl Shown {
    /// Notes a scrape, and says by when a series must have started to show its true value in it.
    fn advance(&mut self, newest: Option<Start>, now: Instant) -> u64 {
        while let Some(&(time, _)) = self.held.front().filter(|(_, until)| *until <= now) {
            self.settled = time;
            self.held.pop_front();
        }
        let known = self.held.back().map_or(self.settled, |&(time, _)| time);
        self.held.extend(newest.filter(|new| new.time > known).map(|new| (new.time, now + new.zero_for)));
        self.settled
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Labels, SECOND};

    const PROMETHEUS: (&str, &str) = ("user-agent", "Prometheus/3.5.0");

    /// An exporter with one series of losses, which has the value 5.
    struct Exporter {
        scrapers: Scrapers,
        origin: Instant,
        started: u64,
        zero_for: u64,
    }

    impl Exporter {
        fn new(started: u64, zero_for: u64) -> Self {
            Self { scrapers: Scrapers::default(), origin: Instant::now(), started, zero_for }
        }

        fn scrape(&mut self, second: u64, client: &Client, (name, value): (&'static str, &str)) -> f64 {
            let [loss, benign] = ["loss", "benign"].map(|class| Labels::from([("class", class)]));
            let mut metrics = Metrics::default();
            metrics.counter("drops_total", "", benign.clone(), 3.0);
            if let Some(age) = second.checked_sub(self.started) {
                let [age, zero_for] = [age, self.zero_for].map(Duration::from_secs);
                metrics.counter("drops_total", "", loss.clone(), 5.0);
                let start = Start { time: self.started * SECOND, age, zero_for };
                metrics.start_at_zero("drops_total", loss.clone(), start);
            }
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            self.scrapers.hold_at_zero(
                client,
                &headers,
                &mut metrics,
                self.origin + Duration::from_secs(second),
            );
            let series = &metrics.family("drops_total").unwrap().series;
            assert_eq!(series[&benign], Value::Number(3.0), "an unmarked series is left alone");
            if let Some(Value::Number(shown)) = series.get(&loss) { *shown } else { f64::NAN }
        }
    }

    fn client(host: u8) -> Client {
        Client::at(Some([10, 0, 0, host].into()))
    }

    #[test]
    fn each_scraper_sees_one_zero_and_other_clients_neither_see_it_nor_use_it_up() {
        let mut exporter = Exporter::new(60, 0);
        assert_eq!(exporter.scrape(60, &client(1), ("user-agent", "curl/8.5.0")), 5.0);
        for (host, header) in [(1, PROMETHEUS), (2, PROMETHEUS), (1, (TIMEOUT_HEADER, "10"))] {
            assert_eq!([61; 3].map(|second| exporter.scrape(second, &client(host), header)), [0.0, 5.0, 5.0]);
        }
    }

    #[test]
    fn two_scrapers_behind_one_address_each_see_it_and_neither_again_after_reconnecting() {
        let (mut exporter, pair) = (Exporter::new(60, 0), [client(1), client(1)]);
        pair.iter().for_each(|one| _ = exporter.scrape(50, one, PROMETHEUS));
        assert_eq!(pair.each_ref().map(|one| exporter.scrape(65, one, PROMETHEUS)), [0.0, 0.0]);
        assert_eq!([&pair[0], &client(1)].map(|one| exporter.scrape(80, one, PROMETHEUS)), [5.0, 5.0]);
    }

    #[test]
    fn an_old_series_is_zero_to_a_scraper_that_was_away_but_not_to_one_that_may_have_moved() {
        let mut exporter = Exporter::new(60, 0);
        exporter.scrape(50, &client(1), PROMETHEUS);
        assert_eq!([1, 2].map(|host| exporter.scrape(600, &client(host), PROMETHEUS)), [0.0, 5.0]);
    }

    #[test]
    fn a_series_stays_zero_for_the_time_asked_and_a_longer_time_does_not_make_it_fall() {
        let mut exporter = Exporter::new(50, 15);
        assert_eq!(
            [60, 74, 75].map(|second| exporter.scrape(second, &client(1), PROMETHEUS)),
            [0.0, 0.0, 5.0]
        );
        exporter.zero_for = 60;
        assert_eq!(exporter.scrape(76, &client(1), PROMETHEUS), 5.0);
    }

    #[test]
    fn a_series_that_was_removed_starts_at_zero_again_even_if_no_scraper_saw_it_go() {
        let mut exporter = Exporter::new(1, 0);
        assert_eq!([1, 2].map(|second| exporter.scrape(second, &client(1), PROMETHEUS)), [0.0, 5.0]);
        exporter.started = 3;
        assert_eq!([3, 4].map(|second| exporter.scrape(second, &client(1), PROMETHEUS)), [0.0, 5.0]);
    }

    #[test]
    fn a_crowd_of_scrapers_displaces_the_idlest() {
        let mut exporter = Exporter::new(1, 0);
        exporter.scrape(1, &client(0), PROMETHEUS);
        for host in 1..=100 {
            exporter.scrape(host.into(), &client(host), PROMETHEUS);
            assert_eq!(exporter.scrape(u64::from(host) + 1, &client(0), PROMETHEUS), 5.0);
        }
        assert_eq!(exporter.scrapers.known.len(), MAX_SCRAPERS);
    }
}
