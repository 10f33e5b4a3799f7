//! Metrics of the exporter's own process.

use std::sync::LazyLock;

use prometheus::{Registry, core::Collector, process_collector::ProcessCollector, proto::MetricType};

use crate::{
    host::own_cpu_time,
    model::{Labels, Metrics},
};

/// Lends the names and help texts, which the model keeps for good.
static DESCRIPTIONS: LazyLock<ProcessCollector> = LazyLock::new(ProcessCollector::for_self);

static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
    let registry = Registry::new();
    registry.register(Box::new(ProcessCollector::for_self())).expect("the registry is empty");
    registry
});

/// Adds the standard `process_*` metrics and `pilotlight_build_info`.
pub fn metrics(out: &mut Metrics) {
    let descriptions = DESCRIPTIONS.desc();
    for family in REGISTRY.gather() {
        let Some(known) = descriptions.iter().find(|known| known.fq_name == family.name()) else { continue };
        match (family.get_field_type(), family.get_metric()) {
            // The library's one counter is the CPU time in whole seconds, which takes us minutes to use.
            (MetricType::COUNTER, _) => {
                out.counter(&known.fq_name, &known.help, Labels::new(), own_cpu_time().as_secs_f64())
            }
            (_, [metric]) => {
                out.gauge(&known.fq_name, &known.help, Labels::new(), metric.get_gauge().get_value())
            }
            _ => {}
        }
    }
    let version = Labels::from([("version", env!("CARGO_PKG_VERSION"))]);
    out.gauge("pilotlight_build_info", "Always 1; the labels describe this build.", version, 1.0);
}
