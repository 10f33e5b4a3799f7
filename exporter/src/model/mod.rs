//! Plain data that the collectors make and the encoders read. No I/O.

mod histogram;
mod labels;
mod metric;
mod profile;
mod stack;
pub mod text;

pub use histogram::{Exemplar, Histogram};
pub use labels::Labels;
pub use metric::{Family, MetricKind, Metrics, Series, Value};
pub use profile::{Latency, Profile, ProfileBuilder, ProfileKind, Sample, Window};
pub use stack::{Frame, Line, Module, ModuleKind, Stack};
