//! The `probes` section.

mod key;
mod point;
mod validate;

use std::{fmt, path::PathBuf, time::Duration};

use schemars::JsonSchema;
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, Visitor, value::MapAccessDeserializer},
};

pub(super) use self::validate::validate;
pub use self::{
    key::{Cast, Join, Key, Operand},
    point::{Point, Usdt},
};
use super::{
    Config, presets,
    value::{Count, Span},
};

/// Each softirq's handler, with its vector. `run_rebalance_domains` was renamed in Linux 6.10.
const SOFTIRQ_HANDLERS: [(&str, u32); 11] = [
    ("tasklet_hi_action", 0),
    ("run_timer_softirq", 1),
    ("net_tx_action", 2),
    ("net_rx_action", 3),
    ("blk_done_softirq", 4),
    ("irq_poll_softirq", 5),
    ("tasklet_action", 6),
    ("run_rebalance_domains", 7),
    ("sched_balance_softirq", 7),
    ("hrtimer_run_softirq", 8),
    ("rcu_core_si", 9),
];

/// A function or a span to time. A name alone is short for `{function: NAME}`.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(remote = "Self", default, deny_unknown_fields)]
#[schemars(rename = "Probe", extend("type" = ["string", "object"]))]
pub struct Probe {
    /// A kernel function, or one of `binary`. C++, Rust and Go functions go by their readable names. `*` and `?`
    /// make it a glob.
    pub function: String,
    /// In place of a function, where a span begins: a function, `kernel:FUNCTION`, a tracepoint such as
    /// `block:block_rq_issue`, or `usdt:PROVIDER:NAME`.
    #[schemars(with = "Option<String>")]
    pub from: Option<Point>,
    /// Where it ends.
    #[schemars(with = "Option<String>")]
    pub to: Option<Point>,
    /// The fields or arguments by which the two points find each other. By default, the thread does.
    #[schemars(with = "Vec<String>")]
    pub key: Vec<Join>,
    /// In place of a function, a USDT site as `PROVIDER:NAME`. One that has a partner, as `query__start` has
    /// `query__done`, is timed up to that; any other is counted.
    #[schemars(with = "Option<String>")]
    pub usdt: Option<Usdt>,
    /// The kernel module that has the function. It may be loaded later.
    pub module: Option<String>,
    /// The program or library that has the function, on the host or in any container.
    pub binary: Option<PathBuf>,
    /// The `probe` label; by default the function.
    pub name: Option<String>,
    pub mechanism: Mechanism,
    /// One call in this many is timed, chosen at random.
    pub sample: Count<1, 1_000_000>,
    /// A slower call keeps its stack.
    pub slow: Option<Span>,
    /// Splits the histogram by `cpu`, `comm`, `pod`, `retval`, or an argument such as `arg0` or `file->f_mode`.
    #[schemars(with = "Vec<String>")]
    pub by: Vec<Key>,
    /// Past this many, the values of `by` fold into one overflow series.
    pub max_series: Count<1, 10_000>,
}

/// How a kernel function is probed. `auto` takes the first of the others that works.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mechanism {
    #[default]
    Auto,
    Fentry,
    Kprobe,
    Tracepoint,
}

impl Mechanism {
    /// As it is written in the config.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Fentry => "fentry",
            Self::Kprobe => "kprobe",
            Self::Tracepoint => "tracepoint",
        }
    }
}

impl Default for Probe {
    fn default() -> Self {
        Self {
            function: String::new(),
            from: None,
            to: None,
            key: Vec::new(),
            usdt: None,
            module: None,
            binary: None,
            name: None,
            mechanism: Mechanism::Auto,
            sample: Count(1),
            slow: None,
            by: Vec::new(),
            max_series: Count(64),
        }
    }
}

impl<'de> Deserialize<'de> for Probe {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct ShortOrLong;

        impl<'de> Visitor<'de> for ShortOrLong {
            type Value = Probe;

            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str("a function's name, or a section with the key `function`")
            }

            fn visit_str<E: de::Error>(self, function: &str) -> Result<Probe, E> {
                Ok(Probe::of(function))
            }

            fn visit_map<M: MapAccess<'de>>(self, keys: M) -> Result<Probe, M::Error> {
                Probe::deserialize(MapAccessDeserializer::new(keys))
            }
        }
        from.deserialize_any(ShortOrLong)
    }
}

impl Probe {
    /// A probe on a kernel function, with every default.
    pub fn of(function: &str) -> Self {
        Self { function: function.to_owned(), ..Self::default() }
    }

    /// The `probe` label.
    pub fn name(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.subject())
    }

    /// What it times.
    pub fn subject(&self) -> String {
        match (self.span(), &self.usdt) {
            (Some((from, to)), _) => format!("{from}..{to}"),
            (None, Some(site)) => format!("usdt:{site}"),
            (None, None) => self.function.clone(),
        }
    }

    /// Where it begins and ends, if it is a span.
    pub fn span(&self) -> Option<(&Point, &Point)> {
        self.from.as_ref().zip(self.to.as_ref())
    }

    /// The points of a span, each with its key in the config.
    fn points(&self) -> impl Iterator<Item = (&'static str, &Point)> {
        [("from", &self.from), ("to", &self.to)]
            .into_iter()
            .filter_map(|(key, point)| Some((key, point.as_ref()?)))
    }

    /// Whether a point lies in its `binary`.
    pub fn is_user_point(&self, point: &Point) -> bool {
        self.binary.is_some() && matches!(point, Point::Function(_) | Point::Usdt(_))
    }

    /// Whether any of it lies in the kernel.
    pub fn is_in_kernel(&self) -> bool {
        self.binary.is_none() || self.points().any(|(_, point)| !self.is_user_point(point))
    }

    /// The kernel functions that it names, each with its key in the config.
    pub fn kernel_functions(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let of_points = self.points().filter_map(|(key, point)| match point {
            Point::Function(name) | Point::Kernel(name) if !self.is_user_point(point) => {
                Some((key, name.as_str()))
            }
            _ => None,
        });
        of_points.chain(
            (self.binary.is_none() && !self.function.is_empty())
                .then_some(("function", self.function.as_str())),
        )
    }

    /// The arguments, results and fields among the keys of `by`.
    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.by.iter().filter_map(|key| if let Key::Value(operand) = key { Some(operand) } else { None })
    }

    /// The softirq whose handler the function is, if it is one.
    pub fn softirq(&self) -> Option<u32> {
        let handler = SOFTIRQ_HANDLERS.iter().find(|(function, _)| *function == self.function);
        handler.filter(|_| self.binary.is_none() && self.module.is_none()).map(|(_, vector)| *vector)
    }
}

/// The probes that run: the default, then the presets, then `probes`. A later one replaces an
/// earlier one of the same name.
pub fn effective(config: &Config) -> Vec<Probe> {
    // Detaching fentry waits for every task to leave the kernel, which one may never do.
    let (mechanism, slow) = (Mechanism::Tracepoint, Some(Span(Duration::from_millis(1))));
    let default = Probe { mechanism, slow, ..Probe::of("net_rx_action") };
    let of_presets = presets::chosen(config).flat_map(|preset| &preset.probes);
    let all = config.default_probes.then_some(&default).into_iter().chain(of_presets).chain(&config.probes);
    presets::merged(all, Probe::name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn probes_of(yaml: &str) -> Vec<Probe> {
        effective(&Config::parse("test.yml", yaml.as_bytes()).unwrap())
    }

    #[test]
    fn the_short_form_is_the_long_form_with_defaults() {
        assert_eq!(probes_of("probes: [vfs_read]"), probes_of("probes: [{function: vfs_read, sample: '1'}]"));
    }

    #[test]
    fn lists_add_to_the_default_and_an_entry_of_the_same_name_replaces() {
        let probes = probes_of("presets: [tcp, receive]\nprobes: [{function: net_rx_action, sample: 4}]");
        assert_eq!(
            (probes[0].name().as_str(), probes[0].sample.0, probes[0].slow),
            ("net_rx_action", 4, None)
        );
        assert_eq!(probes.iter().filter(|probe| probe.name() == "tcp_v4_rcv").count(), 1);
        assert_eq!(probes_of("")[0].slow, Some(Span(Duration::from_millis(1))));
        assert_eq!(probes_of("default_probes: false"), []);
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_its_fix() {
        for (yaml, expected) in [
            ("probes:\n- f\n- g\n- function: f", &[":4", "duplicate", "`name`"][..]),
            ("probes:\n- function: f\n  sampel: 2", &[":3", "did you mean sample"]),
            ("probes:\n- function: f\n  sample: 0", &[":3", "probes[0].sample", "from 1"]),
            ("probes:\n- function: f\n  slow: 0s", &[":3", "out of range"]),
            ("probes:\n- name: f", &[":2", "function is missing"]),
            ("probes:\n- function: f\n  mechanism: tracepoint", &[":3", "net_rx_action"]),
            ("probes:\n- {function: f, binary: /f, by: [com]}", &["by[0]", "did you mean comm"]),
            ("probes:\n- {function: f, by: ['a->']}", &["file->f_mode"]),
            ("probes:\n- {function: f, binary: ./f}", &["starts with /"]),
            ("probes:\n- shop::total", &["`binary`"]),
            ("probes:\n- {from: 'a:b'}", &["probes[0].from", "both"]),
            ("probes:\n- {function: f, from: 'a:b', to: 'a:c'}", &["keep one"]),
            ("probes:\n- {from: 'usdt:a:b', to: 'usdt:a:c'}", &["`binary`"]),
            ("probes:\n- {usdt: 'a:b', binary: f, by: [retval]}", &["by[0]", "only a function has a result"]),
            ("probes:\n- {function: f, key: [dev]}", &["probes[0].key", "only a span"]),
            ("probes:\n- {function: f, by: ['arg0:int']}", &["no type", "s8 to s64"]),
            ("presets: [tpc]", &["did you mean tcp"]),
        ] {
            let error = Config::parse("test.yml", yaml.as_bytes()).unwrap_err().to_string();
            assert!(expected.iter().all(|part| error.contains(part)), "{yaml}\n{error}");
        }
    }
}
