//! The history as a back end would hold it: with the config's `labels` on every sample.

use std::{cell::RefCell, ptr, sync::Arc, time::SystemTime};

use rustc_hash::FxHashMap;

use crate::{
    export::{pprof::ProfileType, selector::Selector},
    model::{Labels, Profile, ProfileKind, Sample},
    record::History,
};

/// A time range: from, until.
pub type Range = (SystemTime, SystemTime);

/// Queries on the history.
pub struct View {
    pub history: Arc<History>,
    /// The config's `labels`. They replace a sample's own label of the same name.
    pub common: Labels,
}

impl View {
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

    /// Whether a sample is selected. Samples share their labels, so each set is judged once; the
    /// samples must therefore outlive the filter's use.
    pub fn filter(&self, kind: ProfileKind, selector: &Selector) -> impl Fn(&Sample) -> bool {
        let keep = self.label_filter(kind, selector);
        move |sample| keep(&sample.labels)
    }

    /// The selected stacks of the windows that overlap a range.
    pub fn profile(&self, kind: ProfileKind, (from, until): Range, selector: &Selector) -> Profile {
        self.history.profile(kind, from, until, self.label_filter(kind, selector))
    }

    /// The distinct label sets of the windows that overlap a range.
    pub fn label_sets(&self, kind: ProfileKind, (from, until): Range) -> Vec<Arc<Labels>> {
        let windows = self.history.windows(from, until);
        let samples =
            windows.iter().filter_map(|window| window.profile(kind)).flat_map(|profile| &profile.samples);
        let distinct: FxHashMap<_, _> =
            samples.map(|sample| (Arc::as_ptr(&sample.labels), &sample.labels)).collect();
        distinct.into_values().cloned().collect()
    }

    fn label_filter(&self, kind: ProfileKind, selector: &Selector) -> impl Fn(&Labels) -> bool {
        let verdicts = RefCell::new(FxHashMap::default());
        move |labels| {
            let judge = || selector.matches(|name| self.label(kind, labels, name));
            *verdicts.borrow_mut().entry(ptr::from_ref(labels)).or_insert_with(judge)
        }
    }
}
