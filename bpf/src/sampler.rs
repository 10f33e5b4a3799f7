//! Takes a stack at each tick of a CPU's clock.

use std::{
    os::fd::{AsRawFd, IntoRawFd, OwnedFd},
    time::Duration,
};

use anyhow::{Context, Result};
use libbpf_rs::{Link, MapCore, MapFlags, skel::OpenSkel};
use perf_event_open_sys::bindings::PERF_COUNT_SW_CPU_CLOCK;

use crate::{Instance, Shared, instance::put_map, perf, shared::first_word, stack_ring::StackRing};

skeleton!("sampler");

/// One copy of the sampling program, with a ring of its own. It can serve several CPUs.
pub struct Sampler(Instance<skel::SamplerSkel<'static>>);

/// The timer of one CPU, not yet started.
pub struct Timer(OwnedFd);

/// The sampling of one CPU. Dropping it stops that.
pub struct Sampling {
    _link: Link,
}

impl Timer {
    /// A timer that will tick once in each `period`.
    pub fn open(cpu: u32, period: Duration) -> Result<Self> {
        let event = perf::open_on_cpu(PERF_COUNT_SW_CPU_CLOCK, cpu, |attributes| {
            attributes.__bindgen_anon_1.sample_period = period.as_nanos() as u64;
            attributes.set_disabled(1);
        });
        event.map(Self).with_context(|| format!("cannot open the clock of CPU {cpu}"))
    }
}

impl Sampler {
    /// Loads the program, which sends to `ring` as `source`.
    pub fn load(shared: &Shared, ring: &StackRing, source: u32) -> Result<Self> {
        let loaded = Instance::load_alone(skel::SamplerSkelBuilder::default(), |open| {
            open.maps.rodata_data.as_deref_mut().context("the sampler has no constants")?.source = source;
            shared.lend_maps(open.open_object_mut(), |name| !name.starts_with("shared_ring"))
        });
        let instance = loaded.context("cannot load the CPU sampler")?;
        put_map(&instance.maps.shared_ring, ring)?;
        Ok(Self(instance))
    }

    /// Starts sampling the timer's CPU.
    pub fn attach(&self, timer: Timer) -> Result<Sampling> {
        let link = self.0.progs.sample.attach_perf_event(timer.0.as_raw_fd())?;
        // The link closes the event.
        let _ = timer.0.into_raw_fd();
        Ok(Sampling { _link: link })
    }

    /// Samples that found the ring full.
    pub fn lost(&self) -> u64 {
        first_word(&self.0.maps.shared_ring_lost)
    }

    /// The ticks seen so far on each CPU, those of idle CPUs and filtered tasks included.
    pub fn ticks(&self) -> Vec<u64> {
        let values =
            self.0.maps.ticks.lookup_percpu(&[0; 4], MapFlags::ANY).ok().flatten().unwrap_or_default();
        values.iter().map(|value| bytemuck::pod_read_unaligned(value)).collect()
    }
}
