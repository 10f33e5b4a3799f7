//! The history as a back end would hold it: with the config's `labels` on every sample.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    sync::{Arc, Weak},
    time::SystemTime,
};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::remarks::{Empty, Remarks};
use crate::{
    export::{pprof::ProfileType, selector::Selector},
    model::{Labels, Profile, ProfileKind, Window},
    record::{Detail, History},
};

/// A time range: from, until.
pub type Range = (SystemTime, SystemTime);
/// Why a kind of profile is not being recorded, if it is not.
pub type WhyOff = Arc<dyn Fn(ProfileKind) -> Option<String> + Send + Sync>;

/// The most sets of labels whose verdict a filter remembers, and that are searched for the cause of an empty answer.
const MAX_VERDICTS: usize = 1 << 15;
const MAX_SEARCHED: usize = 1024;

/// Queries on the history, for one request.
pub struct View {
    pub history: Arc<History>,
    /// The config's `labels`. They replace a sample's own label of the same name.
    pub common: Labels,
    /// The memory for stacks that are read from the disk.
    pub room: usize,
    why_off: WhyOff,
    /// What its queries have found that the client should be told.
    pub remarks: Mutex<Remarks>,
}

impl View {
    pub fn new(history: Arc<History>, common: Labels, room: usize, why_off: WhyOff) -> Self {
        Self { history, common, room, why_off, remarks: Mutex::default() }
    }

    /// The same history, for another request.
    pub fn anew(&self, room: usize) -> Self {
        Self::new(self.history.clone(), self.common.clone(), room, self.why_off.clone())
    }

    /// The kind of stacks at `/debug/pprof/ROUTE`.
    pub fn kind_at(&self, route: &str) -> Option<ProfileKind> {
        self.history.kinds().into_iter().find(|kind| kind.route == route)
    }

    pub fn routes(&self) -> Vec<&'static str> {
        self.history.kinds().iter().map(|kind| kind.route).collect()
    }

    pub fn is_common_label(&self, name: &str) -> bool {
        !self.common.get(name).is_empty()
    }

    /// A label's value for a sample, the names that Pyroscope derives from the type included.
    pub fn label<'a>(&'a self, kind: ProfileKind, labels: &'a Labels, name: &str) -> &'a str {
        match name {
            "__profile_type__" => kind.type_id,
            "__name__" => ProfileType::from(kind).name,
            _ => self.value(labels, name),
        }
    }

    /// A label's value in the config, else in `labels`.
    pub fn value<'a>(&'a self, labels: &'a Labels, name: &str) -> &'a str {
        Some(self.common.get(name)).filter(|common| !common.is_empty()).unwrap_or_else(|| labels.get(name))
    }

    /// Whether labels are selected. Samples share theirs, so each set is judged once.
    pub fn filter(&self, kind: ProfileKind, selector: &Selector) -> impl Fn(&Arc<Labels>) -> bool {
        // The weak pointer keeps a set's address from being used again, and not its text.
        let verdicts = RefCell::new(FxHashMap::<_, (bool, Weak<Labels>)>::default());
        move |labels| {
            let mut verdicts = verdicts.borrow_mut();
            if verdicts.len() >= MAX_VERDICTS {
                verdicts.clear();
            }
            let judge = || (selector.matches(|name| self.label(kind, labels, name)), Arc::downgrade(labels));
            verdicts.entry(Arc::as_ptr(labels)).or_insert_with(judge).0
        }
    }

    /// The windows that overlap a range, the oldest first.
    pub fn windows(&self, (from, until): Range, detail: Detail) -> impl Iterator<Item = Arc<Window>> {
        let note_trouble = std::iter::from_fn(move || {
            self.remarks.lock().incomplete = self.history.trouble(from, until);
            None
        });
        self.history.scan(from, until, detail).chain(note_trouble)
    }

    /// The selected stacks of the windows that overlap a range.
    pub fn profile(&self, kind: ProfileKind, range: Range, selector: &Selector) -> Profile {
        let profile = self.history.profile(kind, range, self.room, self.filter(kind, selector));
        self.remarks.lock().incomplete = self.history.trouble(range.0, range.1);
        if profile.samples.is_empty() {
            self.note_empty(kind, range, selector);
        }
        profile
    }

    /// Visits the label sets of the windows that overlap a range. A set may be visited more than once.
    pub fn visit_label_sets(
        &self,
        kinds: &[ProfileKind],
        range: Range,
        mut visit: impl FnMut(ProfileKind, &Arc<Labels>),
    ) {
        let mut seen = FxHashMap::default();
        for window in self.windows(range, Detail::Totals) {
            for profile in window.profiles.iter().filter(|profile| kinds.contains(&profile.kind)) {
                for labels in profile.samples.iter().map(|sample| &sample.labels) {
                    if seen.insert((profile.kind, Arc::as_ptr(labels)), Arc::downgrade(labels)).is_none() {
                        visit(profile.kind, labels);
                    }
                }
            }
            seen.retain(|_, labels| labels.strong_count() > 0 && labels.weak_count() > 0);
        }
    }

    /// Finds out why a range has no selected stacks.
    pub fn note_empty(&self, kind: ProfileKind, range: Range, selector: &Selector) {
        let empty = Empty::unless_kept(&self.history, range).unwrap_or_else(|| {
            let (mut sets, mut is_whole) = (BTreeSet::new(), true);
            self.visit_label_sets(&[kind], range, |_, labels| {
                is_whole &= sets.len() < MAX_SEARCHED;
                sets.extend(is_whole.then(|| labels.clone()));
            });
            self.why_none_of(kind, &sets, selector, is_whole)
        });
        self.remarks.lock().empty = Some(empty);
    }

    /// Why none of these sets is selected. `is_whole` if there are no others.
    pub fn why_none_of(
        &self,
        kind: ProfileKind,
        sets: &BTreeSet<Arc<Labels>>,
        selector: &Selector,
        is_whole: bool,
    ) -> Empty {
        if sets.is_empty() {
            return (self.why_off)(kind)
                .map_or_else(|| Empty::nothing_happened(kind.counted), Empty::switched_off);
        }
        let values = |name: &str| sets.iter().map(|labels| self.label(kind, labels, name)).collect();
        Empty::no_match(kind.counted, selector.unmet(values).filter(|_| is_whole))
    }
}
