//! YAML into validated types.

pub mod cpu;
pub mod drops;
pub mod events;
pub mod export;
pub mod limits;
pub mod probes;
pub mod server;
pub mod targets;
pub mod value;

use std::{collections::BTreeMap, fmt, fs, net::SocketAddr, path::Path};

use schemars::JsonSchema;
use serde::Deserialize;

use self::value::Span;

/// The configuration of `pilotlight serve`.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The address and port of the HTTP server.
    pub listen: SocketAddr,
    /// Stacks are aggregated over windows of this length.
    pub window: Span,
    /// How long windows are kept; `limits.memory` may shorten it.
    pub history: Span,
    /// Labels added to everything that is pushed.
    pub labels: BTreeMap<String, String>,
    /// The node's name. By default `NODE_NAME` from the environment, else the host name.
    pub node: Option<String>,
    pub targets: targets::Targets,
    pub cpu: cpu::Cpu,
    pub drops: drops::Drops,
    /// Whether the built-in `net_rx_action` probe runs.
    pub default_probes: bool,
    /// Probe lists built into the binary.
    pub presets: Vec<String>,
    /// Functions to time.
    pub probes: Vec<probes::Probe>,
    /// Tracepoints to count.
    pub events: Vec<events::Event>,
    pub limits: limits::Limits,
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
            drops: Default::default(),
            default_probes: true,
            presets: Vec::new(),
            probes: Vec::new(),
            events: Vec::new(),
            limits: Default::default(),
            export: Default::default(),
            server: Default::default(),
        }
    }
}

/// A value that has the right type but cannot be used. The loader adds the file and line.
#[derive(Debug)]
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
        let fail = |problem: String| ConfigError(format!("{}: {problem}", path.display()));
        let text = fs::read_to_string(path).map_err(|error| fail(error.to_string()))?;
        let config: Self = serde_yaml::from_str(&text).map_err(|error| fail(error.to_string()))?;
        config.validate().map_err(|invalid| fail(format!("{}: {}", invalid.key, invalid.problem)))?;
        Ok(config)
    }

    fn validate(&self) -> Result<(), Invalid> {
        probes::validate(self)?;
        events::validate(&self.events)?;
        self.export.validate()?;
        self.server.validate()
    }
}
