//! YAML into validated types.

pub mod cpu;
pub mod delays;
pub mod drops;
pub mod events;
pub mod export;
pub mod limits;
pub mod offcpu;
pub mod plan;
pub mod presets;
pub mod probes;
mod schema;
pub mod server;
pub mod storage;
pub mod targets;
#[cfg(test)]
mod tests;
pub mod value;
mod yaml;

use std::{collections::BTreeMap, fmt, fs::File, io::Read, net::SocketAddr, path::Path, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

pub use self::schema::schema;
use self::value::{Listen, Span, within};

/// The configuration of `pilotlight serve`.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "pilotlight", extend("patternProperties" = {"^x-": {}}))]
pub struct Config {
    /// The address and port of the HTTP server.
    #[serde(deserialize_with = "listen")]
    #[schemars(with = "Listen")]
    pub listen: SocketAddr,
    /// Stacks are aggregated over windows of this length.
    pub window: Span,
    /// How long windows are kept in memory; `limits.memory` may shorten it.
    pub history: Span,
    /// Labels added to everything that is pushed.
    pub labels: BTreeMap<String, String>,
    /// The node's name. By default `NODE_NAME` from the environment, else the host name.
    pub node: Option<String>,
    pub targets: targets::Targets,
    pub cpu: cpu::Cpu,
    pub offcpu: offcpu::OffCpu,
    pub delays: delays::Delays,
    pub drops: drops::Drops,
    /// Whether the built-in `net_rx_action` probe runs.
    pub default_probes: bool,
    /// Lists of probes and events that are built into the binary.
    pub presets: Vec<String>,
    /// Functions to time.
    pub probes: Vec<probes::Probe>,
    /// Tracepoints to count.
    pub events: Vec<events::Event>,
    pub limits: limits::Limits,
    pub storage: storage::Storage,
    pub export: export::Export,
    pub server: server::Server,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: ([127, 0, 0, 1], 9947).into(),
            window: Span::seconds(10),
            history: Span::seconds(3600),
            labels: BTreeMap::new(),
            node: None,
            targets: Default::default(),
            cpu: Default::default(),
            offcpu: Default::default(),
            delays: Default::default(),
            drops: Default::default(),
            default_probes: true,
            presets: Vec::new(),
            probes: Vec::new(),
            events: Vec::new(),
            limits: Default::default(),
            storage: Default::default(),
            export: Default::default(),
            server: Default::default(),
        }
    }
}

/// A value that has the right type but cannot be used. The loader adds the file and line.
#[derive(Debug, PartialEq)]
pub struct Invalid {
    /// The key's path from the top of the file, such as `probes[2].sample`.
    pub key: String,
    /// What is wrong, and the fix.
    pub problem: String,
}

impl Invalid {
    /// A problem with the value at `key`.
    pub fn at(key: impl Into<String>, problem: impl Into<String>) -> Self {
        Self { key: key.into(), problem: problem.into() }
    }
}

/// A config that cannot be used. The process exits with 2.
#[derive(Debug)]
pub struct ConfigError(pub String);

impl fmt::Display for ConfigError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for ConfigError {}

impl Config {
    /// Reads and validates a file.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let name = path.display().to_string();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(yaml::MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| {
                ConfigError(format!("{name}: cannot read the config: {error}; check --config"))
            })?;
        Self::parse(&name, &bytes)
    }

    /// Validates the contents of a file; errors call it `name`.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self, ConfigError> {
        yaml::read(name, bytes, Self::validate)
    }

    /// What this config has to limit who is watched and who may look.
    pub fn safeguards(&self) -> Vec<&'static str> {
        let all = [
            ("authentication", !self.server.credentials().is_empty()),
            ("TLS", self.server.tls.is_some()),
            ("the target filter", !self.targets.is_empty()),
        ];
        all.into_iter().filter_map(|(name, is_set)| is_set.then_some(name)).collect()
    }

    /// Checks what the types cannot.
    pub fn validate(&self) -> Result<(), Invalid> {
        within("window", self.window, Span(Duration::from_millis(100))..=Span::seconds(600))?;
        within("history", self.history, self.window..=Span::seconds(7 * 86_400))?;
        self.labels.keys().try_for_each(|name| validate_label(name))?;
        if self.node.as_ref().is_some_and(|node| node.trim().is_empty()) {
            return Err(Invalid::at("node", "the name is empty; fill it in, or remove the key"));
        }
        self.targets.validate()?;
        self.cpu.validate()?;
        self.offcpu.validate()?;
        self.drops.validate()?;
        self.limits.validate()?;
        self.storage.validate()?;
        presets::validate(&self.presets)?;
        probes::validate(&self.probes)?;
        events::validate(&self.events)?;
        self.export.validate()?;
        self.server.validate()
    }
}

fn listen<'de, D: Deserializer<'de>>(from: D) -> Result<SocketAddr, D::Error> {
    Listen::deserialize(from).map(|listen| listen.0)
}

fn validate_label(name: &str) -> Result<(), Invalid> {
    let legal = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    let problem = if name.starts_with("__") {
        "names that start with __ are reserved; choose another".to_owned()
    } else if !legal.starts_with(|c: char| !c.is_ascii_digit()) {
        format!("a label's name starts with a letter or _; write label_{legal}")
    } else if legal != name {
        format!("a label's name holds only letters, digits and _; write {legal}")
    } else {
        return Ok(());
    };
    Err(Invalid::at(format!("labels.{name}"), problem))
}
