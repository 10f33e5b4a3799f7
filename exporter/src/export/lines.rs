//! The result of `lines`, as text, JSON and Graphviz.

use std::fmt::Write;

use crate::model::lines::{Line, Refusal, Report, UNTIMED};

impl Line {
    fn name(&self) -> String {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => format!("{}:{line}", file.rsplit('/').next().unwrap_or(file)),
            _ => self.place.clone(),
        }
    }

    fn description(&self) -> String {
        match &self.source {
            Some(source) if self.callees.iter().any(|callee| callee.ends_with(UNTIMED)) => {
                format!("{source} {UNTIMED}")
            }
            Some(source) => source.clone(),
            None if self.callees.is_empty() => String::new(),
            None => format!("calls {}", self.callees.join(", ")),
        }
    }
}

impl Report {
    fn name(&self, id: Option<u32>) -> String {
        self.lines.iter().find(|line| Some(line.id) == id).map_or("return".into(), Line::name)
    }

    fn titles(&self) -> [&'static str; 2] {
        if self.lines.iter().any(|line| line.line.is_some()) { ["LINE", "SOURCE"] } else { ["BLOCK", "CODE"] }
    }

    fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if self.calls > 0 {
            let (cost, share) = (duration(self.probe_cost_ns), self.cpu_share * 100.0);
            notes.push(format!("A probe cost about {cost}, which is taken off the times."));
            notes.push(format!("The probes took at most {share:.1}% of any CPU."));
        }
        if self.limited {
            notes.push(
                "To keep within --cpu-per-core, only the calls of a part of the time were counted.".into(),
            );
        }
        if self.unfinished > 0 {
            notes.push(format!("Calls that were not seen to return: {}.", self.unfinished));
        }
        if self.lost > 0 {
            notes.push(format!("Calls and edges for which there was no room: {}.", self.lost));
        }
        notes.extend(self.refused.iter().map(|Refusal { place, cause, moved_to }| match moved_to {
            Some(other) => format!("No probe at {place} ({cause}); it is at {other}."),
            None => format!("No probe at {place} ({cause}); its time goes to what ran before it."),
        }));
        notes
    }
}

fn duration(nanoseconds: u64) -> String {
    match nanoseconds as f64 {
        time if time < 1e3 => format!("{time} ns"),
        time if time < 1e6 => format!("{:.1} us", time / 1e3),
        time if time < 1e9 => format!("{:.2} ms", time / 1e6),
        time => format!("{:.2} s", time / 1e9),
    }
}

/// Rows as columns, of which the first `figures` are set to the right.
pub fn aligned(rows: &[Vec<String>], figures: usize) -> String {
    let width = |column| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell: &String| cell.chars().count()).max()
    };
    let widths: Vec<usize> = (0..).map_while(width).collect();
    let cell = |(column, (text, &width)): (usize, (&String, &usize))| {
        if column < figures { format!("{text:>width$}  ") } else { format!("{text:<width$}  ") }
    };
    let line = |row: &Vec<String>| row.iter().zip(&widths).enumerate().map(cell).collect::<String>();
    rows.iter().map(|row| format!("{}\n", line(row).trim_end())).collect()
}

/// The report for a terminal.
pub fn text(report: &Report) -> String {
    let mut out =
        format!("{}: {} call{}\n", report.function, report.calls, if report.calls == 1 { "" } else { "s" });
    if !report.lines.is_empty() {
        let total = report.lines.iter().map(Line::total_ns).sum::<u64>().max(1) as f64;
        let [place, code] = report.titles();
        let mut rows =
            vec![["COUNT", "AVERAGE", "MAXIMUM", "SHARE", "", place, code].map(String::from).to_vec()];
        rows.extend(report.lines.iter().map(|line| {
            let share = format!("{:.1}%", line.total_ns() as f64 * 100.0 / total);
            let mark = if line.costliest { ">" } else { "" }.to_owned();
            let (average, maximum) = (duration(line.avg_ns), duration(line.max_ns));
            vec![line.count.to_string(), average, maximum, share, mark, line.name(), line.description()]
        }));
        let mut flow = vec![vec![place.to_owned(), "FOLLOWED BY".into()]];
        flow.extend(report.lines.iter().map(|line| {
            let edges = report.edges.iter().filter(|edge| edge.from == line.id);
            let next: Vec<_> =
                edges.map(|edge| format!("{} ({})", report.name(edge.to), edge.count)).collect();
            vec![line.name(), next.join(", ")]
        }));
        let _ = write!(out, "\n{}\n{}\n", aligned(&rows, 4), aligned(&flow, 0));
    }
    out.extend(report.notes().iter().map(|note| format!("{note}\n")));
    out
}

/// The lines that can be probed, for a terminal.
pub fn listing(report: &Report) -> String {
    let [place, code] = report.titles();
    let mut rows = vec![[place, "OFFSET", code].map(String::from).to_vec()];
    rows.extend(report.lines.iter().map(|line| vec![line.name(), line.place.clone(), line.description()]));
    if report.lines.iter().all(|line| line.line.is_none()) {
        rows.iter_mut().for_each(|row| drop(row.remove(1)));
    }
    aligned(&rows, 0)
}

/// The report as one JSON object.
pub fn json(report: &Report) -> String {
    serde_json::to_string(report).unwrap_or_default() + "\n"
}

/// The control-flow graph for Graphviz.
pub fn dot(report: &Report) -> String {
    let escape = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
    let function = escape(&report.function);
    let mut out =
        format!("digraph lines {{\n  label=\"{function}: {} calls\";\n  labelloc=t;\n", report.calls);
    out += "  node [shape=box, fontname=monospace];\n  return [shape=oval];\n";
    for line in &report.lines {
        let times = format!("{} x {}, at most {}", line.count, duration(line.avg_ns), duration(line.max_ns));
        let rows = [line.name(), line.description().trim().to_owned(), times];
        let label: String =
            rows.iter().filter(|row| !row.is_empty()).map(|row| escape(row) + "\\l").collect();
        let style = if line.costliest { ", style=\"filled,bold\", fillcolor=\"#ffd9b3\"" } else { "" };
        let _ = writeln!(out, "  n{} [label=\"{label}\"{style}];", line.id);
    }
    for edge in &report.edges {
        let to = edge.to.map_or("return".into(), |id| format!("n{id}"));
        let _ = writeln!(out, "  n{} -> {to} [label=\" {}\"];", edge.from, edge.count);
    }
    out + "}\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tail_call_is_marked_beside_its_source() {
        let line = |callee: &str| Line {
            source: Some("return f();".into()),
            callees: vec![callee.into()],
            ..Line::default()
        };
        assert_eq!(line("f (tail call, not timed)").description(), "return f(); (tail call, not timed)");
        assert_eq!(line("f").description(), "return f();");
    }
}
