//! The owner of one probe's programs and maps.

use std::{
    collections::BTreeMap,
    mem::offset_of,
    ops::Range,
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use libbpf_rs::{Link, MapHandle, ProgramMut, skel::Skel};

use super::{
    Attachment, Departure, Options, Reading, UserSite, attach, calls,
    histogram::{Counts, Rows},
    options::{choose_programs, set_constants},
    recursion_misses,
    returns::MAX_PLACES,
    run_with,
    scope::{HAS_UPROBE_MULTI, Scope},
    sites::{Links, Outside, ProbedFile},
    skel::{
        ProbeSkel, ProbeSkelBuilder,
        types::{cpu_state, net_rx_row, turns},
    },
    span::SpanLinks,
    values::MAX_READINGS,
};
use crate::{Instance, Shared, kernel, mapped::Mapped};

/// A probe's counts, over all CPUs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Calls that passed the filters, timed or not.
    pub calls: u64,
    /// All calls that reached the entry's program.
    pub entries: u64,
    /// Timed calls that have started and are not yet accounted for.
    pub in_progress: u64,
    /// Calls whose return was not seen, and never will be.
    pub unfinished: u64,
    /// Calls that were in progress when the programs were detached.
    pub detached: u64,
    /// Calls that found no room in the table.
    pub table_full: u64,
    /// Calls in the histograms that are timed only up to a jump.
    pub partial: u64,
}

/// One probe's programs and maps. Dropping it detaches and unloads them.
pub struct Timer {
    links: Links,
    span: SpanLinks,
    files: BTreeMap<u64, ProbedFile>,
    pub(super) raise: Option<Link>,
    pub(super) attached: bool,
    pub(super) times_receiving: bool,
    /// See [`Self::sample_one_in`].
    thinning: u32,
    options: Options,
    /// What the kernel has been given, by index.
    pub(super) readings: Vec<Reading>,
    pub(super) return_places_seen: u64,
    swept: u64,
    detached: u64,
    cpus: Mapped,
    /// The size of each CPU's element of it.
    cpu_words: usize,
    pub(super) histograms: Rows,
    pub(super) waits: Option<Rows>,
    pub(super) instance: Instance<ProbeSkel<'static>>,
    /// Keeps the table of calls in progress known, so that the next probe shares it.
    _table: Option<Arc<MapHandle>>,
}

impl Timer {
    /// Loads the programs, without attaching them.
    pub fn load(shared: &Shared, options: Options) -> Result<Self> {
        let mut timer = Self::load_after(None, shared, options)?;
        timer.sample_one_in(1);
        Ok(timer)
    }

    /// With `former`, all counts but the histograms of calls go on in its map.
    fn load_after(former: Option<&Self>, shared: &Shared, options: Options) -> Result<Self> {
        let table = options.softirq.is_none().then(calls::table).transpose()?;
        let cpus = kernel::possible_cpus();
        let rows =
            options.split.as_ref().map_or(cpus, |split| (split.max_series as usize + 1) * split.shards());
        let is_net_rx = options.can_time_receiving();
        let cpu_bytes = if is_net_rx { size_of::<net_rx_row>() } else { size_of::<cpu_state>() };
        let keeps_durations_by_cpu = is_net_rx && options.split.is_none();
        let instance = Instance::load(ProbeSkelBuilder::default(), shared, |open| {
            open.maps.cpus.set_max_entries(cpus as u32)?;
            open.maps.cpus.set_value_size(cpu_bytes as u32)?;
            if let Some(former) = former {
                open.maps.cpus.reuse_fd(former.instance.maps.cpus.as_fd())?;
            }
            open.maps.histograms.set_max_entries(if keeps_durations_by_cpu { 1 } else { rows as u32 })?;
            if let Some(split) = &options.split {
                open.maps.series.set_max_entries(split.max_keys())?;
                open.maps.free_series.set_max_entries(split.max_series)?;
            }
            let reads_in_files = options.attachment.uses_uprobes();
            open.maps.readings.set_max_entries(if reads_in_files { MAX_READINGS as u32 } else { 2 })?;
            if let Attachment::Uprobe = options.attachment {
                open.maps.return_places.set_max_entries(MAX_PLACES)?;
            }
            if let Some(table) = &table {
                open.maps.shared_calls.reuse_fd(table.as_fd())?;
            }
            choose_programs(open, &options)?;
            set_constants(open, &options)
        })?;
        let by_cpu = |offset| Rows::within(instance.maps.cpus.as_fd(), cpus, cpu_bytes, offset);
        let histograms = if keeps_durations_by_cpu {
            by_cpu(offset_of!(net_rx_row, durations))?
        } else {
            Rows::map(instance.maps.histograms.as_fd(), rows)?
        };
        let mut timer = Self {
            links: Links::default(),
            span: SpanLinks::default(),
            files: BTreeMap::new(),
            readings: Vec::new(),
            return_places_seen: 0,
            raise: None,
            attached: false,
            times_receiving: former.is_some_and(|former| former.times_receiving),
            thinning: former.map_or(1, |former| former.thinning),
            swept: 0,
            detached: 0,
            cpus: Mapped::array(instance.maps.cpus.as_fd(), cpus * cpu_bytes)?,
            cpu_words: cpu_bytes / 8,
            histograms,
            waits: is_net_rx.then(|| by_cpu(offset_of!(net_rx_row, waits))).transpose()?,
            options,
            instance,
            _table: table,
        };
        let series = timer.options.split.as_ref().map_or(0, |split| split.max_series);
        (1..=series).try_for_each(|series| timer.free_series(series))?;
        timer.options.readings.clone().iter().try_for_each(|reading| timer.add_reading(reading).map(drop))?;
        Ok(timer)
    }

    /// Replaces the programs of a split probe by some with room for `max_series`, and empty histograms.
    /// `last_look` sees the old ones once they are detached. After an error, the probe may be detached.
    /// It is not for fentry or kprobes, whose detaching can take any time.
    pub fn resize(
        &mut self,
        shared: &Shared,
        max_series: u32,
        last_look: impl FnOnce(&mut Self),
    ) -> Result<()> {
        let mut options = self.options.clone();
        options.split.iter_mut().for_each(|split| split.max_series = max_series);
        let (mut next, was_attached) = (Self::load_after(Some(self), shared, options)?, self.attached);
        self.detach();
        last_look(self);
        (next.swept, next.detached) = (self.swept, self.detached);
        for (id, ProbedFile { file, sites, scope, .. }) in std::mem::take(&mut self.files) {
            next.add_file(id, file, (sites, self.readings.clone()), scope)?;
        }
        *self = next;
        if was_attached { self.attach() } else { Ok(()) }
    }

    /// What it was loaded with.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Starts counting.
    pub fn attach(&mut self) -> Result<()> {
        // A softirq that was running at the last detach left its start behind.
        self.fields(offset_of!(cpu_state, start)).for_each(|start| start.store(0, Relaxed));
        self.attached = true;
        // It comes first and goes last, so that no run that is counted lacks its wait.
        if self.times_receiving {
            self.attach_raise()?;
        }
        let (programs, links) = (&self.instance.progs, &mut self.links);
        match &self.options.attachment {
            Attachment::Fentry(_) => {
                links.exits.push(programs.probe_fexit.attach_trace()?);
                links.entries.push(programs.probe_fentry.attach_trace()?);
            }
            Attachment::Softirq if self.options.can_time_receiving() => {
                links.exits.push(programs.net_rx_left.attach()?);
                links.entries.push(programs.net_rx_entered.attach()?);
                self.heed_raises();
            }
            Attachment::Softirq => {
                links.exits.push(programs.probe_softirq_end.attach()?);
                links.entries.push(programs.probe_softirq.attach()?);
            }
            Attachment::Kprobe { sites, .. } => {
                for site in sites {
                    links.exits.push(attach::kretprobe(&programs.probe_kretprobe, site)?);
                    links.entries.push(attach::kprobe(&programs.probe_kprobe, site, 0)?);
                }
            }
            Attachment::Span(span) => self.span.attach(span, &self.instance)?,
            Attachment::Uprobe => {}
        }
        self.files.values_mut().try_for_each(|file| file.attach(uprobe_program(&self.instance)))
    }

    /// Stops counting, and gives up the calls in progress.
    pub fn detach(&mut self) {
        self.links.entries.clear();
        self.raise = None;
        for file in self.files.values_mut() {
            attach::close_together(file.links.values_mut().map(|links| std::mem::take(&mut links.entries)));
        }
        self.links.exits.clear();
        self.span.detach();
        self.files.values_mut().for_each(ProbedFile::detach);
        self.attached = false;
        self.detached += self.remove_calls(Duration::ZERO, true);
    }

    /// Probes one more file, known from now on as `id`.
    pub fn add_file(
        &mut self,
        id: u64,
        file: OwnedFd,
        (mut sites, readings): (Vec<UserSite>, Vec<Reading>),
        scope: Scope,
    ) -> Result<()> {
        for site in &mut sites {
            site.reading =
                readings.get(site.reading as usize).map_or(Ok(0), |reading| self.index_of(reading))?;
        }
        if sites.iter().any(|site| site.departure == Some(Departure::Loops))
            && let Some(data) = &mut self.instance.maps.bss_data
        {
            data.entry_is_jumped_to = 1;
        }
        let mut file = ProbedFile { links: BTreeMap::new(), file, sites, scope };
        if self.attached {
            file.attach(uprobe_program(&self.instance))?;
        }
        self.files.insert(id, file);
        Ok(())
    }

    /// Changes a file's scope, and hands over the uprobes that lie outside it, since they are slow to drop.
    /// [`Self::fill_scope`] places the new ones.
    pub fn set_scope(&mut self, id: u64, scope: Scope) -> Outside {
        Outside(self.files.get_mut(&id).map_or_else(BTreeMap::new, |file| {
            let (parts, links) = (scope.parts(), std::mem::take(&mut file.links).into_iter());
            let outside: BTreeMap<_, _>;
            (file.links, outside) = links.partition(|(part, _)| parts.contains(part));
            file.scope = scope;
            outside
        }))
    }

    /// Places the uprobes that a file's scope lacks. With `strands_calls`, it first gives up those in progress.
    pub fn fill_scope(&mut self, id: u64, strands_calls: bool) -> Result<()> {
        if strands_calls {
            self.detached += self.remove_calls(Duration::ZERO, true);
        }
        let file = self.files.get_mut(&id).filter(|_| self.attached);
        file.map_or(Ok(()), |file| file.attach(uprobe_program(&self.instance)))
    }

    /// Takes the uprobes out of a file, and closes it.
    pub fn remove_file(&mut self, id: u64) {
        self.files.remove(&id).iter_mut().for_each(ProbedFile::detach);
    }

    /// Times one in `factor` of the calls that it would have timed.
    pub fn sample_one_in(&mut self, factor: u32) {
        self.thinning = factor;
        self.set_periods();
    }

    pub(super) fn set_periods(&self) {
        let samples = [
            (offset_of!(cpu_state, timing), self.options.sample),
            (offset_of!(cpu_state, receiving), self.times_receiving.into()),
        ];
        for state in self.cpus.words().chunks_exact(self.cpu_words) {
            let field = |offset: usize| &state[offset / 8];
            let calls = field(offset_of!(cpu_state, calls)).load(Relaxed);
            for (turns, sample) in samples {
                let period = u64::from(sample) * u64::from(self.thinning);
                if field(turns + offset_of!(turns, period)).swap(period, Relaxed) != period {
                    field(turns + offset_of!(turns, next)).store(calls + period / 2, Relaxed);
                }
            }
        }
    }

    /// Gives up the calls whose thread has ended or whose return the kernel will not report. If
    /// this probe crowds the table, it also gives up those older than `crowded_age`. The last sweep does not wait
    /// for the return of calls that jumped before their return had a uprobe.
    pub fn sweep(&mut self, crowded_age: Duration, is_last: bool) {
        let crowds = self.counters().in_progress > u64::from(calls::CAPACITY / 2);
        self.swept += self.remove_calls(if crowds { crowded_age } else { Duration::MAX }, is_last);
    }

    /// The counts so far.
    pub fn counters(&self) -> Counters {
        let sum = |offset| self.fields(offset).map(|field| field.load(Relaxed)).sum::<u64>();
        let unfinished = sum(offset_of!(cpu_state, stale)) + self.swept;
        let ended = sum(offset_of!(cpu_state, returned)) + unfinished + self.detached;
        let calls = sum(offset_of!(cpu_state, calls));
        Counters {
            calls,
            entries: calls + sum(offset_of!(cpu_state, passed)),
            in_progress: sum(offset_of!(cpu_state, entered)).saturating_sub(ended),
            unfinished,
            detached: self.detached,
            table_full: sum(offset_of!(cpu_state, table_full)),
            partial: sum(offset_of!(cpu_state, partial)),
        }
    }

    /// For each CPU, the uprobes or points met; for a kernel function, the entries.
    pub fn traps_by_cpu(&self) -> Vec<u64> {
        let values = |offset| self.fields(offset).map(|field| field.load(Relaxed));
        if let Attachment::Uprobe | Attachment::Span(_) = self.options.attachment {
            return values(offset_of!(cpu_state, traps)).collect();
        }
        let both = values(offset_of!(cpu_state, calls)).zip(values(offset_of!(cpu_state, passed)));
        both.map(|(calls, passed)| calls + passed).collect()
    }

    /// The entries that were skipped because a probe was already running on that CPU.
    pub fn recursion_misses(&self) -> u64 {
        let all = &self.instance.progs;
        let programs = [
            &all.probe_fentry,
            &all.probe_kprobe,
            &all.span_from,
            &all.span_to,
            &all.span_kprobe,
            &all.span_tracepoint,
        ];
        let nested = self.fields(offset_of!(cpu_state, nested)).map(|field| field.load(Relaxed));
        programs.into_iter().filter(|program| program.autoload()).map(recursion_misses).chain(nested).sum()
    }

    /// The kernel memory of its own maps.
    pub fn map_bytes(&self) -> u64 {
        crate::map_bytes(self.instance.object())
    }

    /// The durations in one series.
    pub fn histogram(&self, series: u32) -> Counts {
        self.histograms.sum(self.rows_of(series))
    }

    pub(super) fn rows_of(&self, series: u32) -> Range<usize> {
        match &self.options.split {
            Some(split) => series as usize * split.shards()..(series as usize + 1) * split.shards(),
            None => 0..self.cpus.words().len() / self.cpu_words,
        }
    }

    pub(super) fn fields(&self, offset: usize) -> impl Iterator<Item = &AtomicU64> {
        self.cpus.words().iter().skip(offset / 8).step_by(self.cpu_words)
    }

    fn remove_calls(&self, max_age: Duration, is_last: bool) -> u64 {
        if self.counters().in_progress == 0 {
            return 0;
        }
        let nanoseconds = max_age.as_nanos().min(i64::MAX as u128) as u64;
        run_with(&self.instance.progs.sweep_calls, &mut [nanoseconds, is_last.into()]).map_or(0, u64::from)
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // The table outlives this probe.
        self.detach();
    }
}

fn uprobe_program<'a>(skeleton: &'a ProbeSkel<'static>) -> &'a ProgramMut<'static> {
    if *HAS_UPROBE_MULTI { &skeleton.progs.probe_uprobes } else { &skeleton.progs.probe_uprobe }
}
