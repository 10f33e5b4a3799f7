//! What each namespace's counters and qdiscs have gained since they were last read.

use std::collections::{BTreeMap, HashMap};

use super::sites::Growth;
use crate::collect::drops::{
    counters::{BACKLOG, COUNTED, Counted, Counters, QDISC},
    location::Victim,
    reading::{NamespaceCounts, NetworkReading, Site},
};

/// One of the kernel's counts of drops.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Counter {
    /// By its place in [`COUNTED`].
    OfNamespace(usize),
    /// By the interface's index.
    Qdisc(u32),
    Backlog,
}

/// A namespace's inode, or 0 for the machine; and a counter of it.
pub type Key = (u64, Counter);

impl Counter {
    /// That which counts a site's drops.
    pub fn of(site: &Site) -> Option<Self> {
        let all =
            (0..COUNTED.len()).map(Self::OfNamespace).chain([Self::Qdisc(site.interface), Self::Backlog]);
        all.into_iter().find(|counter| counter.counted().covers(site))
    }

    pub fn counted(self) -> &'static Counted {
        match self {
            Self::OfNamespace(index) => &COUNTED[index],
            Self::Qdisc(_) => &QDISC,
            Self::Backlog => &BACKLOG,
        }
    }

    /// The same for all qdiscs.
    pub fn kind(self) -> Self {
        if let Self::Qdisc(_) = self { Self::Qdisc(0) } else { self }
    }
}

/// What a reading adds.
#[derive(Default)]
pub struct Gains {
    /// The buffers of each counter that has moved, and whose they were.
    pub moved: BTreeMap<Key, (Victim, u64)>,
    /// The namespaces whose inode was another's at the last reading.
    pub renewed: Vec<u64>,
}

/// By inode.
#[derive(Default)]
pub struct Baselines {
    namespaces: HashMap<u64, Baseline>,
    has_begun: bool,
}

/// The values from which a namespace's counts go on. Where there is none, they go on from the next one read.
#[derive(Default)]
struct Baseline {
    /// That of the sites which last dropped packets in it.
    cookie: Option<u32>,
    counters: Counters,
    qdiscs: Option<HashMap<u32, u32>>,
}

impl Baseline {
    /// For a namespace that was made after the first reading.
    fn zero() -> Self {
        Self { cookie: None, counters: [Some(0); COUNTED.len()], qdiscs: Some(HashMap::new()) }
    }

    /// Whether the namespace has ended, and a new one has its inode.
    fn is_of_another(&self, namespace: &NamespaceCounts, cookie: Option<u32>) -> bool {
        let has_fallen = |(last, now): (&Option<u64>, Option<u64>)| now.is_some() && now < *last;
        self.counters.iter().zip(namespace.counters).any(has_fallen)
            || self.cookie.zip(cookie).is_some_and(|(last, now)| last != now)
    }
}

impl Baselines {
    /// `growths` are in the order in which their sites were added.
    pub fn advance(&mut self, reading: &NetworkReading, growths: &[Growth]) -> Gains {
        let (mut before, mut gains) = (std::mem::take(&mut self.namespaces), Gains::default());
        let grown = growths.iter().filter(|growth| growth.seen.buffers > 0);
        let cookies: HashMap<_, _> =
            grown.map(|growth| (growth.site.inode(), growth.site.netns_cookie)).collect();
        for namespace in &reading.namespaces {
            let (inode, victim) = (namespace.victim.inode, &namespace.victim);
            let cookie = cookies.get(&inode).copied();
            let mut baseline = match before.remove(&inode) {
                Some(known) if !known.is_of_another(namespace, cookie) => known,
                None if !self.has_begun => Baseline::default(),
                _ => {
                    gains.renewed.push(inode);
                    Baseline::zero()
                }
            };
            baseline.cookie = cookie.or(baseline.cookie);
            for (index, (last, now)) in baseline.counters.iter_mut().zip(namespace.counters).enumerate() {
                if let Some(buffers @ 1..) = now.zip(*last).map(|(now, last)| now - last) {
                    gains.moved.insert((inode, Counter::OfNamespace(index)), (victim.clone(), buffers));
                }
                *last = now.or(*last);
            }
            if let Some(qdiscs) = &namespace.qdiscs {
                let last =
                    baseline.qdiscs.replace(qdiscs.iter().map(|qdisc| (qdisc.index, qdisc.drops)).collect());
                for (qdisc, last) in
                    qdiscs.iter().filter_map(|qdisc| Some((qdisc, last.as_ref()?.get(&qdisc.index))))
                {
                    // A count that has fallen is that of a new qdisc.
                    let buffers =
                        qdisc.drops - last.copied().filter(|&last| last <= qdisc.drops).unwrap_or(0);
                    let key = (inode, Counter::Qdisc(qdisc.index));
                    gains
                        .moved
                        .extend((buffers > 0).then(|| (key, (victim.at(&qdisc.interface), buffers.into()))));
                }
            }
            self.namespaces.insert(inode, baseline);
        }
        self.has_begun = true;
        gains
    }

    /// Whether a site is of the namespace that has its inode now.
    pub fn is_current(&self, site: &Site) -> bool {
        self.namespaces
            .get(&site.inode())
            .is_some_and(|own| own.cookie.is_none_or(|cookie| cookie == site.netns_cookie))
    }
}

/// Whether a reading has a counter's value.
pub fn is_in(reading: &NetworkReading, (inode, counter): Key) -> bool {
    let namespace = reading.namespaces.iter().find(|namespace| namespace.victim.inode == inode);
    match counter {
        Counter::OfNamespace(index) => namespace.is_some_and(|namespace| namespace.counters[index].is_some()),
        Counter::Qdisc(_) => namespace.is_some_and(|namespace| namespace.qdiscs.is_some()),
        Counter::Backlog => !reading.softnet.is_empty(),
    }
}
