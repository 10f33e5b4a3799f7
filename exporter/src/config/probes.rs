//! The `probes` section.

use std::{fmt, path::PathBuf, str::FromStr, time::Duration};

use pilotlight_bpf::probe::{MAX_ARGUMENTS, MAX_POINTERS};
use schemars::JsonSchema;
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, Visitor, value::MapAccessDeserializer},
};

use super::{
    Config, Invalid, presets,
    value::{Count, Span, within},
};
use crate::model::text::did_you_mean;

const MAX_PROBES: usize = 1000;
const MAX_NAME_BYTES: usize = 1024;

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

/// A function to time. A name alone is short for `{function: NAME}`.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(remote = "Self", default, deny_unknown_fields)]
#[schemars(rename = "Probe", extend("type" = ["string", "object"], "required" = ["function"]))]
pub struct Probe {
    /// A kernel function, or one of `binary`. C++, Rust and Go functions go by their readable names.
    pub function: String,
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
    /// Splits the histogram by `cpu`, `comm`, `pod`, or an argument such as `file->f_mode`.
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

/// What a histogram is split by.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Key {
    Cpu,
    Comm,
    Pod,
    /// An argument's name, then those of the fields that lead from it.
    Argument(Vec<String>),
}

impl Key {
    /// The label that holds its value.
    pub fn label(&self) -> String {
        match self {
            Self::Cpu => "cpu".into(),
            Self::Comm => "comm".into(),
            Self::Pod => "pod".into(),
            Self::Argument(path) => format!("arg_{}", path.join("_")),
        }
    }
}

impl FromStr for Key {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let names = text.trim().trim_start_matches('$').replace("->", ".");
        let path: Vec<String> = names.split('.').map(|name| name.trim().to_owned()).collect();
        let is_name =
            |name: &String| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        match text.trim() {
            "cpu" => Ok(Self::Cpu),
            "comm" => Ok(Self::Comm),
            "pod" => Ok(Self::Pod),
            _ if path.len() > MAX_POINTERS => {
                Err(format!("{text:?} is too long; use at most {MAX_POINTERS} names"))
            }
            _ if path.iter().all(is_name) => Ok(Self::Argument(path)),
            _ => Err(format!(
                "cannot split by {text:?}; write cpu, comm, pod, or an argument such as file->f_mode"
            )),
        }
    }
}

impl TryFrom<String> for Key {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl Default for Probe {
    fn default() -> Self {
        Self {
            function: String::new(),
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
    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.function)
    }

    /// What it times.
    pub fn subject(&self) -> String {
        self.function.clone()
    }

    /// The softirq whose handler the function is, if it is one.
    pub fn softirq(&self) -> Option<u32> {
        let handler = SOFTIRQ_HANDLERS.iter().find(|(function, _)| *function == self.function);
        handler.filter(|_| self.binary.is_none() && self.module.is_none()).map(|(_, vector)| *vector)
    }

    /// Checks what the types cannot. An error's key is relative to the probe.
    pub fn validate(&self) -> Result<(), Invalid> {
        check_name("function", &self.function)?;
        self.name.iter().try_for_each(|name| check_name("name", name))?;
        if let Some(slow) = self.slow {
            within("slow", slow, Span(Duration::from_micros(1))..=Span::seconds(3600))?;
        }
        self.validate_keys()?;
        if self.binary.is_some() { self.validate_user() } else { self.validate_kernel() }
    }

    fn validate_keys(&self) -> Result<(), Invalid> {
        let mut arguments = 0;
        for (index, key) in self.by.iter().enumerate() {
            let fail = |problem: String| Err(Invalid::at(format!("by[{index}]"), problem));
            if self.by[..index].iter().any(|earlier| earlier.label() == key.label()) {
                return fail(format!("the label {} is already in the list; remove one", key.label()));
            }
            let Key::Argument(path) = key else { continue };
            arguments += 1;
            let hint = did_you_mean(&path[0], ["cpu", "comm", "pod"]);
            if self.binary.is_some() {
                return fail(format!("a function of a binary is split only by cpu, comm or pod{hint}"));
            } else if self.softirq().is_some() {
                return fail(format!("a softirq's handler has no argument to split by{hint}"));
            } else if arguments > MAX_ARGUMENTS {
                return fail(format!("too many arguments; keep at most {MAX_ARGUMENTS}"));
            }
        }
        Ok(())
    }

    fn validate_user(&self) -> Result<(), Invalid> {
        let binary = self.binary.clone().unwrap_or_default();
        if self.module.is_some() {
            Err(Invalid::at(
                "module",
                "a function is in a kernel module or in a binary; remove one of the two",
            ))
        } else if self.mechanism != Mechanism::Auto {
            Err(Invalid::at("mechanism", "a function of a binary always takes uprobes; remove the mechanism"))
        } else if !binary.is_absolute() && binary.components().count() != 1 {
            Err(Invalid::at("binary", "write a path that starts with /, or a file's name alone"))
        } else {
            Ok(())
        }
    }

    fn validate_kernel(&self) -> Result<(), Invalid> {
        let is_symbol = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c));
        if !is_symbol(&self.function) {
            let fix = "write its exact name, or set `binary` for a function of a program";
            return Err(Invalid::at("function", format!("{:?} is no kernel function; {fix}", self.function)));
        }
        if self
            .module
            .as_ref()
            .is_some_and(|module| module.is_empty() || !is_symbol(&module.replace('-', "_")))
        {
            return Err(Invalid::at("module", "write the module's name as lsmod prints it"));
        }
        if self.mechanism == Mechanism::Tracepoint && self.softirq().is_none() {
            let handlers = SOFTIRQ_HANDLERS.map(|(function, _)| function).join(", ");
            return Err(Invalid::at("mechanism", format!("tracepoints bracket only {handlers}; write auto")));
        }
        Ok(())
    }
}

fn check_name(key: &str, name: &str) -> Result<(), Invalid> {
    if name.trim().is_empty() {
        Err(Invalid::at(key, format!("the {key} is missing; write it as in `{key}: net_rx_action`")))
    } else if name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        Err(Invalid::at(key, format!("write one line of at most {MAX_NAME_BYTES} bytes")))
    } else {
        Ok(())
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
    presets::merged(all, |probe| probe.name().to_owned())
}

pub(super) fn validate(probes: &[Probe]) -> Result<(), Invalid> {
    if probes.len() > MAX_PROBES {
        return Err(Invalid::at("probes", format!("too many probes; keep at most {MAX_PROBES}")));
    }
    for (index, probe) in probes.iter().enumerate() {
        probe
            .validate()
            .map_err(|invalid| Invalid::at(format!("probes[{index}].{}", invalid.key), invalid.problem))?;
        if let Some(first) = probes[..index].iter().position(|earlier| earlier.name() == probe.name()) {
            let problem = format!(
                "duplicate probe name {:?}, which probes[{first}] has; remove one, or give it another `name`",
                probe.name()
            );
            return Err(Invalid::at(format!("probes[{index}]"), problem));
        }
    }
    Ok(())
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
        assert_eq!((probes[0].name(), probes[0].sample.0, probes[0].slow), ("net_rx_action", 4, None));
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
            ("presets: [tpc]", &["did you mean tcp"]),
        ] {
            let error = Config::parse("test.yml", yaml.as_bytes()).unwrap_err().to_string();
            assert!(expected.iter().all(|part| error.contains(part)), "{yaml}\n{error}");
        }
    }
}
