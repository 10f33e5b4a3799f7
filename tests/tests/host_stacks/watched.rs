//! An exporter whose only target is a shell that runs what a test tells it to.

use std::{
    process::Command,
    time::{SystemTime, UNIX_EPOCH},
};

use pilotlight_tests::{Exporter, Folded, PATIENCE, Process, eventually_within, unique_name};

pub const HISTORY: &str = "/debug/pprof/profile?since=10m";

pub struct Watched {
    pub shell: Process,
    pub exporter: Exporter,
}

pub fn unix_now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

impl Watched {
    /// Windows are short, so that tests need not wait for them.
    pub fn start(config: &str) -> Self {
        let shell =
            Process::spawn(Command::new("sh").args(["-c", r#"while read -r line; do eval "$line"; done"#]));
        let exporter =
            Exporter::start_with(&format!("window: 500ms\n{config}"), &["--pid", &shell.pid().to_string()]);
        Self { shell, exporter }
    }

    /// Runs a line of shell to its end.
    pub fn run(&mut self, script: &str) {
        let mark = unique_name("done") + ".";
        self.shell.send_line(script);
        self.shell.send_line(&format!("echo {mark}"));
        self.shell.wait_for_stdout(&mark);
    }

    pub fn lost(&self, source: &str, reason: &str) -> f64 {
        self.exporter.metrics().value("pilotlight_lost_total", &[("source", source), ("reason", reason)])
    }

    pub fn wait_for_the_window_to_close(&self) {
        self.exporter.await_windows(unix_now());
    }

    /// The history once the shell is idle. It must hold every sample that was counted.
    pub fn settled(&self) -> Folded {
        self.wait_for_the_window_to_close();
        self.exporter.get("/-/ready").ok();
        eventually_within(PATIENCE, "the counted samples to be in the history", || {
            let profile = self.exporter.folded(HISTORY);
            let (kept, counted) =
                (profile.total(), self.exporter.metrics().sum("pilotlight_cpu_samples_total", &[]));
            (kept as f64 == counted).then_some(profile).ok_or(format!("{kept} of {counted}"))
        })
    }
}
