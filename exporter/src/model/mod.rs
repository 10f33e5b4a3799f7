//! Plain data that the collectors make and the encoders read. No I/O.

mod clock;
mod counted;
mod finding;
mod frames;
pub mod glob;
mod health;
mod histogram;
mod labels;
mod language;
pub mod lines;
#[cfg(test)]
mod manual_clock;
mod metric;
mod observation;
mod profile;
mod series;
mod socket_watch;
mod stack;
pub mod text;
pub mod time;
mod traced;
pub mod vitals;
mod window;
mod workload;

pub use clock::{Clock, SECOND};
pub use counted::{Counted, CountedTable, Pooled, StackPool, apportion};
pub use finding::{Evidence, Finding, ProfileLink, Report, Victim};
pub use frames::Frames;
pub use health::{Health, Verdict};
pub use histogram::{Exemplar, Histogram};
pub use labels::Labels;
pub use language::Language;
#[cfg(test)]
pub use manual_clock::ManualClock;
pub use metric::{Family, MetricKind, Metrics, Start, Value};
pub use observation::{CpuLoad, Limit, Loss, Observation, Qdisc};
pub use profile::{Measure, Profile, ProfileBuilder, ProfileKind, Sample};
pub use series::SeriesTable;
pub use socket_watch::{Buffer, Queue, Quota, Rival, SocketWatch, ThreadWatch, Times};
pub use stack::{Frame, Line, Module, ModuleKind, Stack};
pub use traced::{Returned, Shown, Traced};
pub use window::{Increase, Latency, Window, WindowPart};
pub use workload::Workload;
