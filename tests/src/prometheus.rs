//! The system's Prometheus server, scraping one address.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::http::{self, free_address, query_string};
use crate::{Process, Sample, eventually, wait_until};

/// The settings of a [`Prometheus`] that is yet to start.
pub struct PrometheusBuilder {
    job: Value,
    rule_files: Vec<PathBuf>,
    flags: Vec<String>,
}

impl PrometheusBuilder {
    /// Loads a file of rules, evaluated every second.
    pub fn rules(mut self, file: impl AsRef<Path>) -> Self {
        self.rule_files.push(file.as_ref().to_owned());
        self
    }

    /// Adds a command-line flag, such as `--enable-feature=native-histograms`.
    pub fn flag(mut self, flag: &str) -> Self {
        self.flags.push(flag.to_owned());
        self
    }

    /// Sets a key of the scrape job, such as `honor_labels`.
    pub fn job_setting(mut self, key: &str, value: Value) -> Self {
        self.job[key] = value;
        self
    }

    /// Scrapes at this interval, and lets a scrape take as long. In a busy guest, a second is not enough.
    pub fn interval(self, seconds: u32) -> Self {
        let span = json!(format!("{seconds}s"));
        self.job_setting("scrape_interval", span.clone()).job_setting("scrape_timeout", span)
    }

    /// Starts the server and waits for its first successful scrape.
    #[track_caller]
    pub fn start(self) -> Prometheus {
        let directory = TempDir::new().expect("a temporary directory");
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": self.rule_files,
            "scrape_configs": [self.job],
        });
        fs::write(directory.path().join("prometheus.yml"), config.to_string()).expect("its config");
        let address = free_address();
        let mut process = Process::spawn(
            Command::new("prometheus")
                .current_dir(&directory)
                .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"])
                .arg(format!("--web.listen-address={address}"))
                .args(self.flags),
        );
        wait_until("Prometheus to be ready", || {
            assert!(process.is_running(), "Prometheus exited");
            http::get(address, "/-/ready").is_ok_and(|response| response.status == 200)
        });
        let prometheus = Prometheus { address, _process: process, _directory: directory };
        prometheus.wait_for("up == 1");
        prometheus
    }
}

/// A running Prometheus.
pub struct Prometheus {
    /// Where its API listens.
    pub address: SocketAddr,
    _process: Process,
    _directory: TempDir,
}

impl Prometheus {
    /// Begins a server that scrapes `target` every second as the job `pilotlight`.
    pub fn scraping(target: SocketAddr) -> PrometheusBuilder {
        PrometheusBuilder {
            job: json!({"job_name": "pilotlight", "static_configs": [{"targets": [target]}]}),
            rule_files: Vec::new(),
            flags: Vec::new(),
        }
    }

    /// The `data` of an API call, such as `/api/v1/alerts`.
    #[track_caller]
    pub fn api(&self, path: &str) -> Value {
        let response = http::get(self.address, path).expect("Prometheus answers");
        response.ok().json()["data"].take()
    }

    /// The series of an instant query. A native histogram's value is its count.
    #[track_caller]
    pub fn query(&self, expression: &str) -> Vec<Sample> {
        let query = query_string(&[("query", expression)]);
        let data = self.api(&format!("/api/v1/query?{query}"));
        assert_eq!(data["resultType"], "vector", "{expression}");
        let series = data["result"].as_array().expect("a list of series");
        series.iter().map(sample_of).collect()
    }

    /// Polls a query until it has a series that is a number, and returns its answer.
    #[track_caller]
    pub fn wait_for(&self, expression: &str) -> Vec<Sample> {
        eventually(&format!("an answer to {expression}"), || {
            let answer = self.query(expression);
            let answered = answer.iter().any(|sample| !sample.value.is_nan());
            answered.then_some(answer)
        })
    }
}

fn sample_of(series: &Value) -> Sample {
    let mut labels: std::collections::BTreeMap<String, String> =
        serde_json::from_value(series["metric"].clone()).expect("labels");
    let value = series["value"][1].as_str().or(series["histogram"][1]["count"].as_str());
    Sample {
        name: labels.remove("__name__").unwrap_or_default(),
        labels,
        value: value.and_then(|text| text.parse().ok()).expect("a value"),
    }
}
