/// How one part of pilotlight runs here: a line of `pilotlight check`.
#[derive(Clone, Debug)]
pub struct Health {
    pub verdict: Verdict,
    /// What was checked, such as `probe net_rx_action`.
    pub subject: String,
    /// How it would run; or what is missing, and the fix.
    pub detail: String,
}

/// The outcome of a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Works,
    /// It runs, with a shortcoming.
    Limited,
    Fails,
}

impl Health {
    /// The health of `subject`.
    pub fn new(verdict: Verdict, subject: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { verdict, subject: subject.into(), detail: detail.into() }
    }
}
