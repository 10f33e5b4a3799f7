//! Takes a stack at each tick of a CPU's clock.

use std::{
    os::fd::{AsRawFd, IntoRawFd},
    time::Duration,
};

use anyhow::{Context, Result};
use libbpf_rs::{Link, MapCore, MapFlags, skel::OpenSkel};
use perf_event_open_sys::bindings::PERF_COUNT_SW_CPU_CLOCK;

use crate::{Instance, Shared, perf, stack_ring::StackRing};

skeleton!("sampler");

/// One copy of the sampling program, with a ring of its own. It can serve several CPUs.
pub struct Sampler(Instance<skel::SamplerSkel<'static>>);

/// The sampling of one CPU. Dropping it stops that.
pub struct Clock {
    _link: Link,
}

impl Sampler {
    /// Loads the program. `ring_bytes` is a power of two.
    pub fn load(shared: &Shared, ring_bytes: u32) -> Result<Self> {
        let loaded = Instance::load_alone(skel::SamplerSkelBuilder::default(), |open| {
            shared.lend_maps(open.open_object_mut(), |name| !name.starts_with("shared_ring"))?;
            Ok(open.maps.shared_ring.set_max_entries(ring_bytes)?)
        });
        loaded.map(Self).context("cannot load the CPU sampler")
    }

    /// The reader of its ring. There must be only one.
    pub fn stack_ring(&self) -> Result<StackRing> {
        StackRing::new(&self.0.maps.shared_ring, &self.0.maps.shared_ring_lost)
    }

    /// Starts sampling one CPU.
    pub fn attach(&self, cpu: u32, period: Duration) -> Result<Clock> {
        let event = perf::open_on_cpu(PERF_COUNT_SW_CPU_CLOCK, cpu, |attributes| {
            attributes.__bindgen_anon_1.sample_period = period.as_nanos() as u64;
            attributes.set_disabled(1);
        })
        .with_context(|| format!("cannot open the clock of CPU {cpu}"))?;
        let link = self.0.progs.sample.attach_perf_event(event.as_raw_fd())?;
        // The link closes the event.
        let _ = event.into_raw_fd();
        Ok(Clock { _link: link })
    }

    /// The ticks seen so far on each CPU, those of idle CPUs and filtered tasks included.
    pub fn ticks(&self) -> Vec<u64> {
        let values =
            self.0.maps.ticks.lookup_percpu(&[0; 4], MapFlags::ANY).ok().flatten().unwrap_or_default();
        values.iter().map(|value| bytemuck::pod_read_unaligned(value)).collect()
    }
}
