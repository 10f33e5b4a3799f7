//! The JSON that `pilotlight lines` prints.

use std::fmt;

use serde_json::Value;

pub struct Report(pub Value);

pub fn number(object: &Value, key: &str) -> u64 {
    object[key].as_u64().unwrap_or_else(|| panic!("no {key} in {object}"))
}

pub fn calls(line: &Value, function: &str) -> bool {
    line["callees"].as_array().unwrap().iter().any(|callee| callee.as_str().unwrap().contains(function))
}

impl Report {
    pub fn calls(&self) -> u64 {
        number(&self.0, "calls")
    }

    pub fn lines(&self) -> &[Value] {
        self.0["lines"].as_array().unwrap()
    }

    pub fn edges(&self) -> &[Value] {
        self.0["edges"].as_array().unwrap()
    }

    /// The line or block that calls a function.
    #[track_caller]
    pub fn calling(&self, function: &str) -> &Value {
        let found = self.lines().iter().find(|line| calls(line, function));
        found.unwrap_or_else(|| panic!("nothing calls {function}: {self}"))
    }

    pub fn costliest(&self) -> &Value {
        self.lines().iter().find(|line| line["costliest"] == true).unwrap()
    }

    /// The counts of the edges that leave a line, in ascending order.
    pub fn ways_out(&self, line: &Value) -> Vec<u64> {
        let edges = self.edges().iter().filter(|edge| edge["from"] == line["id"]);
        let mut counts: Vec<_> = edges.map(|edge| number(edge, "count")).collect();
        counts.sort_unstable();
        counts
    }

    /// Every call enters one line and returns, and each line is left as often as it is entered.
    #[track_caller]
    pub fn assert_balanced(&self) {
        let into = |id: &Value| -> u64 {
            self.edges().iter().filter(|edge| edge["to"] == *id).map(|edge| number(edge, "count")).sum()
        };
        let mut entered_by_calls = Vec::new();
        for line in self.lines() {
            let count = number(line, "count");
            assert_eq!(self.ways_out(line).iter().sum::<u64>(), count, "out of {line}: {self}");
            entered_by_calls.extend(Some(count as i64 - into(&line["id"]) as i64).filter(|&rest| rest != 0));
        }
        assert_eq!(entered_by_calls, [self.calls() as i64], "{self}");
        assert_eq!(into(&Value::Null), self.calls(), "{self}");
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}
